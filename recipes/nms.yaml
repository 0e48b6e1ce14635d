# Ultralytics' default post-processing: the same boxes and the same mAP.
version: 1
steps:
  - nms: {iou: auto, stock: true}
