"""Reference implementations of the kernels. Those of `ops` return (index, scores, boxes) by descending score."""

import math

import numpy as np


def compute_overlap(a, b, overlap="iou"):
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    if intersection == 0:
        return 0.0
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    return np.float32(intersection / (min(areas) if overlap == "ios" else sum(areas) - intersection))


def _sort_by_score(scores):
    return sorted(range(len(scores)), key=lambda row: -scores[row])


def _suppress_greedily(boxes, scores, suppresses, order=None):
    kept = []
    for row in order or _sort_by_score(scores):
        if not any(suppresses(kept_row, row) for kept_row in kept):
            kept.append(row)
    kept = [row for row in _sort_by_score(scores) if row in kept]
    return kept, scores[kept], boxes[kept]


def nms(boxes, scores, classes, iou=0.7, overlap="iou"):
    iou_threshold = np.float32(iou)
    return _suppress_greedily(
        boxes,
        scores,
        lambda a, b: classes[a] == classes[b] and compute_overlap(boxes[a], boxes[b], overlap) > iou_threshold,
    )


def diou_nms(boxes, scores, classes, iou=0.7, alpha=1.0, power=2.0, norm="enclosing"):
    def suppresses(kept, other):
        a = boxes[kept].astype(float)
        b = boxes[other].astype(float)
        if classes[kept] != classes[other] or not compute_overlap(a, b):
            return False
        distance = math.dist((a[:2] + a[2:]) / 2, (b[:2] + b[2:]) / 2)
        corners = (a[:2], a[2:]) if norm == "kept" else (np.minimum(a, b)[:2], np.maximum(a, b)[2:])
        return compute_overlap(a, b) - alpha * (distance / math.dist(*corners)) ** power > np.float32(iou)

    return _suppress_greedily(boxes, scores, suppresses)


def inter_class_nms(boxes, scores, classes, iou=0.7, groups=None, priority=(), priority_floor=0.25, winner_floor=0):
    def suppresses(a, b):
        is_eligible = groups is None or any(classes[a] in group and classes[b] in group for group in groups)
        is_eligible = is_eligible and scores[a] >= winner_floor
        return classes[a] != classes[b] and is_eligible and compute_overlap(boxes[a], boxes[b]) > np.float32(iou)

    def get_priority_rank(row):
        has_priority = classes[row] in priority and scores[row] >= priority_floor
        return priority.index(classes[row]) if has_priority else len(priority)

    return _suppress_greedily(boxes, scores, suppresses, sorted(_sort_by_score(scores), key=get_priority_rank))


def soft_nms(boxes, scores, classes, decay="gaussian", sigma=0.5, iou=0.3, floor=0.001):
    remaining = {row: float(scores[row]) for row in _sort_by_score(scores)}
    kept = {}
    while True:
        remaining = {row: score for row, score in remaining.items() if score >= floor}
        if not remaining:
            break
        best = max(remaining, key=remaining.get)
        kept[best] = remaining.pop(best)
        for row in remaining:
            box_iou = compute_overlap(boxes[best], boxes[row]) if classes[row] == classes[best] else 0.0
            linear = 1 - box_iou if box_iou > np.float32(iou) else 1
            remaining[row] *= math.exp(-(box_iou**2) / sigma) if decay == "gaussian" else linear
    return list(kept), np.array(list(kept.values())), boxes[list(kept)]


def wbf(boxes, scores, classes, iou=0.55):
    """Fuse the boxes of one view, and score each cluster by Σs²/Σs."""
    clusters = []

    def fuse_boxes(rows):
        return np.average(boxes[rows], axis=0, weights=scores[rows].astype(float)).astype(np.float32)

    for row in _sort_by_score(scores):
        class_clusters = [rows for rows in clusters if classes[rows[0]] == classes[row]]
        best = max(class_clusters, key=lambda rows: compute_overlap(fuse_boxes(rows), boxes[row]), default=None)
        if best and compute_overlap(fuse_boxes(best), boxes[row]) > np.float32(iou):
            best.append(row)
        else:
            clusters.append([row])
    fused_scores = np.array([np.average(scores[rows], weights=scores[rows].astype(float)) for rows in clusters])
    order = _sort_by_score(fused_scores)
    return [clusters[i][0] for i in order], fused_scores[order], np.array([fuse_boxes(clusters[i]) for i in order])


def vote_boxes(kept, boxes, scores, classes, iou):
    moved = []
    for row in kept:
        neighbors = [
            j for j in range(len(boxes)) if classes[j] == classes[row] and compute_overlap(boxes[row], boxes[j]) > iou
        ]
        moved.append(np.average(boxes[neighbors], axis=0, weights=scores[neighbors]))
    return np.array(moved)


def compute_rescoring_features(kept, boxes, scores, classes, size):
    """Return per kept box the features of `rescore` by name, for one view and boxes that no step has moved."""
    rows = []
    for rank, row in enumerate(kept):
        score = float(scores[row])
        smoothing = scores[row] / 10
        overlaps = np.array([compute_overlap(boxes[row], box) for box in boxes])
        class_overlaps = np.where(classes == classes[row], overlaps, 0)
        support = {level: smoothing + scores[class_overlaps > level / 100].sum() for level in (50, 70, 85)}
        higher_ranked = kept[:rank]
        crowding = max([0.2, *class_overlaps[higher_ranked]])
        rivals = [scores[j] for j in higher_ranked if classes[j] != classes[row] and overlaps[j] > 0.5]
        sides = boxes[row, 2:] - boxes[row, :2]
        width, height = np.log((sides / size).clip(1e-3, 1) / 0.2)
        logit = math.log(score / (1 - score))
        rows.append(
            {
                "bias": 1,
                "score": logit,
                "sure": max(logit, 0),
                "sources": 0,
                "steadiness": 1,
                **{f"support_{level}": math.log(value / score) for level, value in support.items()},
                "agreement": (smoothing / 2 + (scores * class_overlaps)[class_overlaps > 0.5].sum()) / support[50],
                "crowding": crowding - 0.2,
                "crowding_50": max(crowding - 0.5, 0),
                "crowding_70": max(crowding - 0.7, 0),
                "shadow": max([0, *(class_overlaps[j] * scores[j] for j in higher_ranked if class_overlaps[j] > 0.2)]),
                "rival": math.log(max([score, *rivals]) / score),
                "width": width,
                "height": height,
                "aspect": abs(math.log(sides[0] / sides[1])),
                "width_squared": width**2,
                "height_squared": height**2,
                "width_height": width * height,
            }
        )
    return rows


def compute_average_precision(is_true_positive, ground_truth_count, integration):
    """AP of one class by descending score: `mean` as in pycocotools, `trapezoid` as in Ultralytics 8.4.190."""
    true_positives = np.cumsum(is_true_positive)
    recall_points = np.linspace(0, 1, 101)
    recalls = true_positives / ground_truth_count
    precisions = true_positives / np.arange(1, len(true_positives) + 1)
    if integration == "mean":
        return np.mean([precisions[recalls >= point].max(initial=0) for point in recall_points])
    envelope = np.maximum.accumulate([1, *precisions, 0, 0][::-1])[::-1]
    samples = np.interp(recall_points, [0, *recalls, recalls[-1], 1], envelope)
    return np.mean((samples[1:] + samples[:-1]) / 2)


def measure_neighborhoods(kept, raw, view_weights):
    """Return per kept box the values of `Neighborhood` by name."""
    weights = view_weights[raw.view_index]
    results = []
    votes = raw.scores * weights
    for row, box in enumerate(kept.boxes.astype(float)):
        sides = box[2:] - box[:2]
        members = np.flatnonzero(raw.classes == kept.classes[row])
        closeness = np.array([max(compute_overlap(box, other) - 0.3, 0) / 0.7 for other in raw.boxes[members]])
        squares = (votes * raw.scores)[members]
        log_sides = np.log(raw.boxes[members, 2:] - raw.boxes[members, :2])
        values = {
            "log_width": math.log(sides[0]),
            "log_height": math.log(sides[1]),
            "candidate_score": raw.scores[kept.index[row]],
            "class_max": raw.scores[members].max(),
            "class_sum": votes[members].sum(),
            "class_weight": squares.sum(),
            "class_log_width": squares @ log_sides[:, 0],
            "class_log_height": squares @ log_sides[:, 1],
            "image_max": raw.scores.max(),
            "concentration": sum(view_weights**2),
            "count_4": weights[members] @ closeness**4,
        }
        for power in (1, 2, 4, 8):
            values[f"support_{power}"] = votes[members] @ closeness**power
            values[f"offset_{power}"] = (
                votes[members] * closeness**power @ (raw.boxes[members] - box) / [*sides, *sides]
            )
        for power in (1, 4):
            values_by_member = raw.scores[members] * closeness**power
            best = [
                values_by_member[raw.view_index[members] == view_index].max(initial=0)
                for view_index in range(len(view_weights))
            ]
            values[f"agreement_{power}"] = (view_weights @ best + 1e-4) / (max(best) + 1e-4)
        better = [other for other in range(row) if kept.classes[other] == kept.classes[row]]
        scores = kept.scores[better]
        others = kept.boxes[better]
        ious = np.array([compute_overlap(box, other) for other in others])
        intersections = (np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])).clip(0).prod(axis=1)
        values |= {
            "rank": len(better),
            "max_iou": max(ious, default=0),
            "overlap_score_2": max(scores * ious**2, default=0),
            "overlap_score_4": max(scores * ious**4, default=0),
            "overlap_score_sum": sum(scores * ious**2),
            "inside": max(scores * (intersections / sides.prod()) ** 2, default=0),
            "outside": max(scores * (intersections / (others[:, 2:] - others[:, :2]).prod(axis=1)) ** 2, default=0),
        }
        results.append(values)
    return results
