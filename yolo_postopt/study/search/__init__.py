"""The Optuna search: its spaces of steps and views, its sampling and its storage."""
