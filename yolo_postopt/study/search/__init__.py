"""The Optuna search: the views that it captures, its trials, their sampling and their storage."""
