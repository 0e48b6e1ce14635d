# A yolo-postopt recipe. Use it with: yolo predict model=MODEL source=SOURCE postprocess=THIS_FILE
version: 1

# How images are resized and padded, and how the network's output is read. Thresholds depend on these.
input: {imgsz: 192, channels: 3, multi_label: true, nms_free: false, predict_iou: 0.5, pad: 0}

# These run in order on the candidate boxes of each image.
steps:
  # Remove a box if a higher-scoring box of its class overlaps it by more than iou.
  - nms:
      iou: {default: 0.75, melon: 0.85}
      overlap: iou
  # Move each box to the score-weighted mean of the candidates that overlap it by more than iou.
  - vote: {iou: 0.775, score: keep, floor: 0.01}
  # Replace each score with the fitted probability that the box is a true positive. Do not edit.
  - rescore:
      coefficients:
        support_50: 0.1457
        support_70: 0.3538
        support_85: -0.0521
        agreement: -1.2253
        bias: 2.1602
        score: 1.3402
        sure: 0.139
        steadiness: -0.802
        crowding: 0.3392
        crowding_50: -10.4796
        crowding_70: 2.2819
        shadow: -4.9471
        rival: -0.3862
      class_coefficients:
        melon: {bias: -0.6784, crowding: 0.1537, width: -0.7762, height: -1.0923, aspect: 0.3384, width_squared: 0.1589, height_squared: 0.0249, width_height: -1.0621}
        pumpkin: {bias: 0.3976, crowding: -0.1394, width: -0.306, height: -0.7258, aspect: 0.1061, width_squared: 0.1589, height_squared: 0.0249, width_height: -1.0621}
        apple: {bias: 0.2888, crowding: 0.0417, width: -0.6748, height: -1.01, aspect: 0.1615, width_squared: 0.1589, height_squared: 0.0249, width_height: -1.0621}
      size_ranges:
        melon:
          width: [-1.152, 0.097]
          height: [-1.217, 0.096]
          aspect: [0.007, 0.999]
          scale: [-0.777, -0.103]
        pumpkin:
          width: [-0.865, 0.207]
          height: [-0.785, 0.209]
          aspect: [0.0, 0.714]
          scale: [-0.526, 0.015]
        apple:
          width: [-1.303, -0.208]
          height: [-1.28, -0.231]
          aspect: [0.004, 0.702]
          scale: [-0.969, -0.406]
      max_lift: 10.0
  # Where boxes of two classes overlap by more than iou, remove the lower one, or scale it by demote.
  - inter_class_nms: {iou: 0.8, demote: 0.6, winner_floor: 0.01}

# After the steps, a box is reported if its score is above this threshold.
conf: 0.452

# Thresholds that replace conf for single classes. Lower finds more objects and more false positives.
class_conf: {melon: 0.4739, pumpkin: 0.4155, apple: 0.5136}

# The classes of the model that the recipe was tuned for. A model with other classes is rejected.
names: [melon, pumpkin, apple]
