# Weighted boxes fusion: overlapping boxes are averaged instead of suppressed; the result has their maximum score.
version: 1
steps:
  - wbf: {iou: 0.7, score: source_mean}
