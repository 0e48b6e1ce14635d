# One class per object: after NMS, boxes of different classes suppress each other too.
version: 1
steps:
  - nms: {iou: auto, stock: true}
  - inter_class_nms: {iou: 0.7}
