"""Scoring detections against ground truth, with the same metrics as Ultralytics and pycocotools."""
