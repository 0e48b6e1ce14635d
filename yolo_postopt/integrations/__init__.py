"""The only importers of Ultralytics, MLflow and Ray."""
