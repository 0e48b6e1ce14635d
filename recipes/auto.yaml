# The pretrained refiner: it needs no labels. Its scores are probabilities, and `conf` suits them.
version: 1
steps:
  - nms: {iou: 0.95}
  - refine: {prior: 1}
conf: 0.3
