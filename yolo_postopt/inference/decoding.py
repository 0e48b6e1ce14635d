"""From the network's raw output to candidates in the original image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from yolo_postopt.inference.plan import CandidateFilter
from yolo_postopt.inference.tiling import MIN_MERGED_SCORE, merge_truncated_boxes
from yolo_postopt.ops.numba.sorting import argsort_descending
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import OutputSpec
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.jit import kernel, min2

MAX_CANDIDATE_COUNT = 30_000  # per forward pass, as in Ultralytics
# The fields that refer to the forward outputs, and lose their meaning with them.
OUTPUT_FIELDS = ("anchor", "pass_index", "mask_boxes")
_XYWH_TO_XYXY = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32)


@dataclass(slots=True)
class ForwardOutput:
    """One forward pass over one image or tile. The attributes from `values` on are set when the pass has run.

    Attributes:
        image: The image's index in its batch.
        source: The view's index in the recipe.
        values: The contiguous float32 output, laid out as `spec` says.
        prototypes: For a segment model, the mask prototypes, as a tensor on the model's device.
        kept_anchors: The original index of each column of `values`, if low-confidence anchors were dropped.
        detections: The image's final detections, in place of the three above, if the plan has run on the device.
    """

    image: int
    view_index: int
    spec: OutputSpec
    transform: ImageTransform
    values: np.ndarray = None  # type: ignore[assignment]
    prototypes: Any = None
    kept_anchors: np.ndarray | None = None
    detections: Detections | None = None


def decode_outputs(
    outputs: Sequence[ForwardOutput], candidate_filter: CandidateFilter, *, keeps_input_boxes: bool = False
) -> Candidates:
    """Return the finite candidates of all passes, as far as they meet the filter's `min_score` and `multi_label`.

    `outputs` are ordered by image and then by source, with the whole image before its tiles. Besides the fields of
    any candidates, each box has its `anchor` in its pass. For a segment model, it has that pass's `pass_index` and, as
    `mask_boxes`, its box before any step. `keeps_input_boxes` adds `input_boxes`, the box in the network's own pixels.
    """
    per_pass = [_decode_output(output, candidate_filter, keeps_input_boxes) for output in outputs]
    for pass_index, detections in enumerate(per_pass if outputs[0].spec.task == "segment" else ()):
        detections.fields.update(pass_index=np.full(len(detections), pass_index), mask_boxes=detections.boxes)
    detections, first_outputs = (per_pass[0], outputs) if len(outputs) == 1 else _merge_passes(per_pass, outputs)
    detections = detections.take(argsort_descending(detections.scores, detections.offsets), detections.offsets)
    detections.index = np.arange(len(detections))
    image_sizes = np.array([output.transform.image_region[2:] for output in first_outputs], np.float32)
    candidates = Candidates(detections, image_sizes, outputs[-1].view_index + 1, _list_nms_free_views(outputs))
    if candidate_filter.is_applied_by_decoding:
        candidates.cache[candidate_filter] = None
    return candidates


def _list_nms_free_views(outputs: Sequence[ForwardOutput]) -> tuple[int, ...]:
    """The passes of a tiled view repeat each other's boxes, whatever the network."""
    if not (view_indices := {output.view_index for output in outputs if output.spec.is_nms_free}):
        return ()
    tiled = {
        new.view_index for old, new in pairwise(outputs) if (old.image, old.view_index) == (new.image, new.view_index)
    }
    return tuple(sorted(view_indices - tiled))


def unpack_rows(rows: np.ndarray, spec: OutputSpec, transform: ImageTransform) -> Detections:
    """Return a graph's output for one image as clipped detections in the original image, without masks."""
    rows = rows[: np.count_nonzero(rows[:, 4])]
    boxes = transform.map_boxes_to_image(rows[:, [0, 1, 2, 3, 6]] if spec.task == "obb" else rows[:, :4])
    scores, classes = rows[:, 4].copy(), rows[:, 5].astype(np.int64)
    detections = Detections(np.array([0, len(rows)]), boxes=boxes, scores=scores, classes=classes)
    if spec.keypoint_shape is not None:
        keypoints = rows[:, 6:].reshape(len(rows), *spec.keypoint_shape)
        detections.keypoints = np.dstack([transform.map_points_to_image(keypoints[..., :2]), keypoints[..., 2:]])
    return detections.clip(np.array([transform.image_region[2:]], np.float32))


def _merge_passes(
    per_pass: Sequence[Detections], outputs: Sequence[ForwardOutput]
) -> tuple[Detections, list[ForwardOutput]]:
    """Return the boxes of all passes as one unsorted batch by image, and each image's first pass."""
    counts = list(map(len, per_pass))
    detections, bounds = Detections.concatenate(per_pass), list(accumulate(counts, initial=0))
    first_passes: dict[int, int] = {}
    views = groupby(range(len(outputs)), lambda index: (outputs[index].image, outputs[index].view_index))
    for (image, _), (first, *tiles) in views:
        first_passes.setdefault(image, first)
        if tiles:
            passes = slice(first, tiles[-1] + 1)
            _merge_tiles(detections, bounds[first], outputs[passes], counts[passes])
    detections.offsets = np.array([bounds[first] for first in (*first_passes.values(), -1)])
    return detections, [outputs[first] for first in first_passes.values()]


def _merge_tiles(detections: Detections, start: int, outputs: Sequence[ForwardOutput], counts: Sequence[int]) -> None:
    """Extend, in place, the truncated boxes of one tiled view, whose rows begin at `start`."""
    crops = np.array([output.transform.image_region for output in outputs], np.float32).repeat(counts, axis=0)
    rows = np.flatnonzero(detections.scores[start : start + len(crops)] > np.float32(MIN_MERGED_SCORE))
    confident = detections.take(rows + start, np.array([0, len(rows)]))
    detections.boxes[rows + start] = merge_truncated_boxes(
        confident, crops[rows], outputs[0].transform.image_region[2:]
    )


def _decode_output(output: ForwardOutput, candidate_filter: CandidateFilter, keeps_input_boxes: bool) -> Detections:
    """Return the candidates of one pass, unsorted."""
    values, spec, min_score = output.values, output.spec, candidate_filter.min_score
    if spec.is_nms_free:
        anchors = ((values[:, 4] > np.float32(min_score)) & np.isfinite(values).all(axis=1)).nonzero()[0]
        boxes, scores, classes = values[anchors, :4], values[anchors, 4], values[anchors, 5].astype(np.int64)
        is_top_class = np.ones(len(anchors), np.bool_)
        if spec.is_normalized:
            boxes = (boxes * np.array(output.transform.input_shape[::-1] * 2, np.float32)) @ _XYWH_TO_XYXY
    elif len(values) < 4 + spec.class_count:
        raise PostoptError(f"output of shape {values.shape} cannot hold boxes and {spec.class_count} classes")
    else:
        boxes, scores, classes, is_top_class, anchors = _filter_anchors(
            values, spec.class_count, min_score, candidate_filter.multi_label, spec.task != "obb"
        )
    if spec.task == "obb":
        boxes = np.column_stack([boxes, np.nan_to_num(spec.get_extras(values, anchors)[:, -1], posinf=0, neginf=0)])
    detections = Detections(
        np.array([0, len(scores)]), boxes=output.transform.map_boxes_to_image(boxes), scores=scores, classes=classes,
        is_top_class=is_top_class, anchor=anchors, view_index=np.array([output.view_index]).repeat(len(scores)),
    )  # fmt: skip
    if keeps_input_boxes:
        detections.fields["input_boxes"] = boxes
    if spec.task == "pose":
        detections.keypoints = _decode_keypoints(output, anchors)
    if spec.class_id_map is not None:
        detections.classes = np.array(spec.class_id_map)[classes]
        detections = detections.filter(detections.classes >= 0)
    if len(detections) > MAX_CANDIDATE_COUNT:
        rows = np.argsort(-detections.scores, kind="stable")[:MAX_CANDIDATE_COUNT]
        detections = detections.take(rows, np.array([0, MAX_CANDIDATE_COUNT]))
    return detections


def _decode_keypoints(output: ForwardOutput, anchors: np.ndarray) -> np.ndarray:
    spec = output.spec
    assert spec.keypoint_shape is not None
    keypoints = np.array(spec.get_extras(output.values, anchors), order="C").reshape(len(anchors), *spec.keypoint_shape)
    keypoints[..., :2] = output.transform.map_points_to_image(keypoints[..., :2])
    return keypoints.take(get_flip_permutation(spec), axis=1) if output.transform.flip else keypoints


def get_flip_permutation(spec: OutputSpec) -> tuple[int, ...]:
    """Return `spec.flip_idx`, or raise `PostoptError` unless it is a permutation of the keypoints."""
    assert spec.keypoint_shape is not None
    if spec.flip_idx is None or sorted(spec.flip_idx) != list(range(spec.keypoint_shape[0])):
        raise PostoptError(
            f"a flipped view must know which of the {spec.keypoint_shape[0]} keypoints swap sides: "
            "copy flip_idx from the data's YAML into the recipe's input"
        )
    return spec.flip_idx


@kernel
def _filter_anchors(
    values: np.ndarray, class_count: int, min_score: float, multi_label: bool, converts_to_xyxy: bool
) -> tuple[np.ndarray, ...]:
    anchor_count, threshold, last_row = values.shape[1], np.float32(min_score), 3 + class_count
    # Classes are read in groups of four. Bit `g % 32` is set for an anchor at which group `g` exceeds the threshold.
    top_scores, group_bits = np.empty(anchor_count, np.float32), np.empty(anchor_count, np.uint32)
    group_count, capacity, zero = (class_count + 3) // 4, 0, np.float32(0)
    for anchor in range(anchor_count):
        top_scores[anchor], group_bits[anchor] = 0, 0
    for group in range(group_count):
        a, b = values[4 * group + 4], values[min2(4 * group + 5, last_row)]
        c, d = values[min2(4 * group + 6, last_row)], values[min2(4 * group + 7, last_row)]
        bit, hit_count = np.uint32(1 << (group & 31)), np.int32(0)
        for anchor in range(np.uint64(anchor_count)):
            top = a[anchor] if a[anchor] > zero else zero
            top = b[anchor] if b[anchor] > top else top
            top = c[anchor] if c[anchor] > top else top
            top = d[anchor] if d[anchor] > top else top
            top_scores[anchor] = top if top > top_scores[anchor] else top_scores[anchor]
            group_bits[anchor] |= bit if top > threshold else np.uint32(0)
            hit_count = np.int32(hit_count + np.int32(top > threshold))
        capacity += int(hit_count) * (4 if multi_label else 1)
    boxes, scores = np.empty((capacity, 4), np.float32), np.empty(capacity, np.float32)
    classes, anchors = np.empty(capacity, np.int64), np.empty(capacity, np.int64)
    is_top_class, count = np.empty(capacity, np.bool_), 0
    for anchor in range(anchor_count):
        top_score, has_top_class = top_scores[anchor], False
        if not group_bits[anchor]:
            continue
        x, y, width, height = values[0, anchor], values[1, anchor], values[2, anchor], values[3, anchor]
        if not math.isfinite(x + y + width + height + top_score):
            continue
        dx, dy = width * np.float32(0.5), height * np.float32(0.5)
        box = (x - dx, y - dy, x + dx, y + dy) if converts_to_xyxy else (x, y, width, height)
        for group in range(group_count):
            if not group_bits[anchor] >> (group & 31) & 1:
                continue
            for class_id in range(4 * group, min2(4 * group + 4, class_count)):
                score = values[4 + class_id, anchor]
                is_top = score == top_score and not has_top_class
                if is_top or (multi_label and score > threshold):
                    boxes[count, 0], boxes[count, 1], boxes[count, 2], boxes[count, 3] = box
                    scores[count], classes[count], anchors[count], is_top_class[count] = score, class_id, anchor, is_top
                    has_top_class, count = has_top_class or is_top, count + 1
    return boxes[:count], scores[:count], classes[:count], is_top_class[:count], anchors[:count]
