# Six forward passes. The coordinates and scores of one object's boxes are averaged, weighted by score.
version: 1
input: {floor: 0.001}
views:
  - {}
  - {flip: lr}
  - {scale: 0.83}
  - {scale: 0.83, flip: lr}
  - {scale: 1.2}
  - {scale: 1.2, flip: lr}
steps:
  - wbf: {iou: 0.5, score: weighted}
  - nms: {iou: 0.45}
