# The pretrained refiner: it needs no labels. It reports boxes only in images where stock NMS does.
version: 1
steps:
  - nms: {iou: 0.95}
  - refine: {prior: 2}
conf: 0.26
image_conf: 0.25
