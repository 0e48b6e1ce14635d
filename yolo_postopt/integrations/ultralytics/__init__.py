"""Ultralytics. Only `versions`, `settings` and `checkpoints` can be imported without loading it."""
