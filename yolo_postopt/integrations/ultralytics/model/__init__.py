"""A loaded Ultralytics model: its description, its forward passes and its weights."""
