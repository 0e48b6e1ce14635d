"""How detections are matched to ground truth: overlap measures, and the rules of each task and of COCO."""
