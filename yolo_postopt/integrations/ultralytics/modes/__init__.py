"""Validators, predictors, trackers and trainers that run a recipe."""
