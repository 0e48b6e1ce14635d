# Six forward passes, fused. A box that only some views detect gets a lower score.
version: 1
views:
  - {}
  - {flip: lr}
  - {scale: 0.83}
  - {scale: 0.83, flip: lr}
  - {scale: 1.2}
  - {scale: 1.2, flip: lr}
steps:
  - wbf: {iou: 0.7, score: source_mean}
  - nms: {iou: 0.7}
