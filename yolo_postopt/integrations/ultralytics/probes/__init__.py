"""Probes: short runs of a tiny network that show whether a feature works with the installed Ultralytics."""
