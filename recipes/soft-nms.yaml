# Gaussian Soft-NMS: overlapping boxes are kept with lower scores. For crowded scenes, where NMS removes true positives.
version: 1
steps:
  - soft_nms: {decay: gaussian, sigma: 0.5}
