# Linear Soft-NMS: a box that overlaps a higher-scoring one by more than iou has its score multiplied by 1 - IoU.
version: 1
steps:
  - soft_nms: {decay: linear, iou: 0.3}
