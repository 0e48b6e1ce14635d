"""A plan as a graph around a network: its views before, its steps after, and their joining in each file format."""
