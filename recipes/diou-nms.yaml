# NMS on IoU minus a center-distance penalty, so boxes with distant centers are kept. For adjacent objects.
version: 1
steps:
  - diou_nms: {iou: 0.7}
