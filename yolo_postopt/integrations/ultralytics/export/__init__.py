"""Ultralytics' exporter with a recipe, and the check of what it writes."""
