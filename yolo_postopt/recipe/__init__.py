"""The recipe as data: its schema, its file format and the presets."""
