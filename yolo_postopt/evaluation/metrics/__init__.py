"""Metrics of matched detections: average precision, counts at thresholds, and tests of proportions."""
