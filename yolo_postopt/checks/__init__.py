"""Tests of finished recipes: acceptance with labels, comparison with other recipes, and drift without labels."""
