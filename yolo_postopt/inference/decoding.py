"""From the network's raw output to candidates in the original image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from yolo_postopt.inference.tiling import MIN_MERGED_SCORE
from yolo_postopt.ops.boxes import merge_truncated_boxes, sort_by_score
from yolo_postopt.structures.candidates import CandidateFilter, Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import OutputSpec
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.jit import kernel, min2

MAX_CANDIDATE_COUNT = 30_000  # per forward pass, as in Ultralytics
# The fields that refer to the forward outputs, and lose their meaning with them.
OUTPUT_FIELDS = ("anchor", "pass_index", "mask_boxes")
_XYWH_TO_XYXY = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]], np.float32)


@dataclass(slots=True, kw_only=True)
class ForwardOutput:
    """One forward pass over one image or tile. The attributes from `values` on are set when the pass has run.

    Attributes:
        image: The image's index in its batch.
        view_index: The view's index in the recipe.
        spec: The layout of the network's output.
        transform: The transform from the image to the network's input.
        values: The contiguous float32 output, laid out as `spec` says.
        prototypes: For a segment model, the mask prototypes, as a tensor on the model's device.
        kept_anchors: The original index of each column of `values`, if low-confidence anchors were dropped.
    """

    image: int
    view_index: int
    spec: OutputSpec
    transform: ImageTransform
    values: np.ndarray = None  # type: ignore[assignment]
    prototypes: Any = None
    kept_anchors: np.ndarray | None = None


def decode_outputs(
    outputs: Sequence[ForwardOutput], candidate_filter: CandidateFilter, *, keeps_input_boxes: bool = False
) -> Candidates:
    """Return the finite candidates of all passes, as far as they meet the filter's `min_score` and `multi_label`.

    `outputs` are ordered by image and then by view, with the whole image before its tiles. Besides the fields of
    any candidates, each box has its `anchor` in its pass. For a segment model, it has that pass's `pass_index` and, as
    `mask_boxes`, its box before any step. `keeps_input_boxes` adds `input_boxes`, the box in the network's own pixels.
    """
    per_pass = [_decode_output(output, candidate_filter, keeps_input_boxes) for output in outputs]
    if outputs[0].spec.task == "segment":
        for pass_index, detections in enumerate(per_pass):
            detections.fields.update(pass_index=np.full(len(detections), pass_index), mask_boxes=detections.boxes)
    if len(outputs) == 1:
        detections = per_pass[0]
        first_outputs = outputs
    else:
        detections, first_outputs = _merge_passes(per_pass, outputs)
    detections = sort_by_score(detections)
    detections.index = np.arange(len(detections))
    image_sizes = np.array([output.transform.image_region[2:] for output in first_outputs], np.float32)
    candidates = Candidates(
        detections, image_sizes, view_count=outputs[-1].view_index + 1, nms_free_views=_list_nms_free_views(outputs)
    )
    if candidate_filter.is_applied_by_decoding:
        candidates.applied_filter = candidate_filter
    return candidates


def _list_nms_free_views(outputs: Sequence[ForwardOutput]) -> tuple[int, ...]:
    """Return the indices of the views that have no duplicate boxes.

    A tiled view is never among them: its passes repeat each other's boxes, whatever the network.
    """
    view_indices = {output.view_index for output in outputs if output.spec.is_nms_free}
    if not view_indices:
        return ()
    for previous, output in pairwise(outputs):
        if output.image == previous.image and output.view_index == previous.view_index:
            view_indices.discard(output.view_index)
    return tuple(sorted(view_indices))


def _merge_passes(
    per_pass: Sequence[Detections], outputs: Sequence[ForwardOutput]
) -> tuple[Detections, list[ForwardOutput]]:
    """Return the boxes of all passes as one unsorted batch by image, and each image's first pass."""
    counts = list(map(len, per_pass))
    pass_offsets = list(accumulate(counts, initial=0))
    detections = Detections.concatenate(per_pass)
    first_pass_by_image: dict[int, int] = {}
    views = groupby(range(len(outputs)), lambda index: (outputs[index].image, outputs[index].view_index))
    for (image, _), pass_indices in views:
        first_pass, *tile_passes = pass_indices
        first_pass_by_image.setdefault(image, first_pass)
        if tile_passes:
            passes = slice(first_pass, tile_passes[-1] + 1)
            _merge_tiles(detections, pass_offsets[first_pass], outputs[passes], counts[passes])
    first_passes = first_pass_by_image.values()
    image_starts = [pass_offsets[index] for index in first_passes]
    detections.offsets = np.array([*image_starts, pass_offsets[-1]])
    return detections, [outputs[index] for index in first_passes]


def _merge_tiles(detections: Detections, start: int, outputs: Sequence[ForwardOutput], counts: Sequence[int]) -> None:
    """Extend, in place, the truncated boxes of one tiled view, whose rows begin at `start`."""
    crops = np.array([output.transform.image_region for output in outputs], np.float32).repeat(counts, axis=0)
    rows = np.flatnonzero(detections.scores[start : start + len(crops)] > np.float32(MIN_MERGED_SCORE))
    confident = detections.take(rows + start, np.array([0, len(rows)]))
    image_size = outputs[0].transform.image_region[2:]
    detections.boxes[rows + start] = merge_truncated_boxes(confident, crops[rows], image_size)


def _decode_output(output: ForwardOutput, candidate_filter: CandidateFilter, keeps_input_boxes: bool) -> Detections:
    """Return the candidates of one pass, unsorted."""
    values = output.values
    spec = output.spec
    if spec.is_nms_free:
        selection = _filter_nms_free_rows(output, candidate_filter.min_score)
    elif len(values) < 4 + spec.class_count:
        raise PostoptError(f"output of shape {values.shape} cannot hold boxes and {spec.class_count} classes")
    else:
        converts_to_xyxy = spec.task != "obb"
        selection = _filter_anchors(
            values, spec.class_count, candidate_filter.min_score, candidate_filter.multi_label, converts_to_xyxy
        )
    boxes, scores, classes, is_top_class, anchors = selection
    if spec.task == "obb":
        angles = np.nan_to_num(spec.get_extras(values, anchors)[:, -1], posinf=0, neginf=0)
        boxes = np.column_stack([boxes, angles])
    detections = Detections(
        np.array([0, len(scores)]),
        boxes=output.transform.map_boxes_to_image(boxes),
        scores=scores,
        classes=classes,
        is_top_class=is_top_class,
        anchor=anchors,
        view_index=np.array([output.view_index]).repeat(len(scores)),
    )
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
    """Return the keypoints of these anchors in the original image."""
    spec = output.spec
    assert spec.keypoint_shape is not None
    extras = spec.get_extras(output.values, anchors)
    keypoints = np.array(extras, order="C").reshape(len(anchors), *spec.keypoint_shape)
    keypoints[..., :2] = output.transform.map_points_to_image(keypoints[..., :2])
    if output.transform.flip:
        return keypoints.take(get_flip_permutation(spec), axis=1)
    return keypoints


def get_flip_permutation(spec: OutputSpec) -> tuple[int, ...]:
    """Return `spec.flip_idx`, or raise `PostoptError` unless it is a permutation of the keypoints."""
    assert spec.keypoint_shape is not None
    if spec.flip_idx is None or sorted(spec.flip_idx) != list(range(spec.keypoint_shape[0])):
        raise PostoptError(
            f"a flipped view must know which of the {spec.keypoint_shape[0]} keypoints swap sides: "
            "copy flip_idx from the data's YAML into the recipe's input"
        )
    return spec.flip_idx


def _filter_nms_free_rows(output: ForwardOutput, min_score: float) -> tuple[np.ndarray, ...]:
    """Return the boxes, scores, classes, `is_top_class` and row indices of the finite rows above `min_score`."""
    values = output.values
    is_selected = (values[:, 4] > np.float32(min_score)) & np.isfinite(values).all(axis=1)
    rows = is_selected.nonzero()[0]
    boxes = values[rows, :4]
    if output.spec.is_normalized:
        height, width = output.transform.input_shape
        boxes = (boxes * np.array((width, height, width, height), np.float32)) @ _XYWH_TO_XYXY
    scores = values[rows, 4]
    classes = values[rows, 5].astype(np.int64)
    is_top_class = np.ones(len(rows), np.bool_)
    return boxes, scores, classes, is_top_class, rows


@kernel
def _filter_anchors(
    values: np.ndarray, class_count: int, min_score: float, multi_label: bool, converts_to_xyxy: bool
) -> tuple[np.ndarray, ...]:
    """Return the boxes, scores, classes, `is_top_class` and anchors of a raw output's finite boxes above `min_score`.

    Classes are read in groups of four. A first pass, which has no branches so that it is vectorized, finds the groups
    that exceed `min_score` at each anchor. A second pass reads only those groups.
    """
    anchor_count = values.shape[1]
    group_count = (class_count + 3) // 4
    last_row = 3 + class_count
    threshold = np.float32(min_score)
    zero = np.float32(0)

    top_scores = np.empty(anchor_count, np.float32)
    group_bits = np.empty(anchor_count, np.uint32)  # bit `g % 32` is set if group `g` exceeds the threshold
    for anchor in range(anchor_count):
        top_scores[anchor] = 0
        group_bits[anchor] = 0
    capacity = 0
    for group in range(group_count):
        first = values[4 * group + 4]
        second = values[min2(4 * group + 5, last_row)]
        third = values[min2(4 * group + 6, last_row)]
        fourth = values[min2(4 * group + 7, last_row)]
        bit = np.uint32(1 << (group & 31))
        hit_count = np.int32(0)
        for anchor in range(np.uint64(anchor_count)):
            top = first[anchor] if first[anchor] > zero else zero
            top = second[anchor] if second[anchor] > top else top
            top = third[anchor] if third[anchor] > top else top
            top = fourth[anchor] if fourth[anchor] > top else top
            top_scores[anchor] = top if top > top_scores[anchor] else top_scores[anchor]
            group_bits[anchor] |= bit if top > threshold else np.uint32(0)
            hit_count = np.int32(hit_count + np.int32(top > threshold))
        capacity += int(hit_count) * (4 if multi_label else 1)

    boxes = np.empty((capacity, 4), np.float32)
    scores = np.empty(capacity, np.float32)
    classes = np.empty(capacity, np.int64)
    anchors = np.empty(capacity, np.int64)
    is_top_class = np.empty(capacity, np.bool_)
    count = 0
    for anchor in range(anchor_count):
        if not group_bits[anchor]:
            continue
        top_score = top_scores[anchor]
        x = values[0, anchor]
        y = values[1, anchor]
        width = values[2, anchor]
        height = values[3, anchor]
        if not math.isfinite(x + y + width + height + top_score):
            continue
        dx = width * np.float32(0.5)
        dy = height * np.float32(0.5)
        box = (x - dx, y - dy, x + dx, y + dy) if converts_to_xyxy else (x, y, width, height)
        has_top_class = False
        for group in range(group_count):
            if not group_bits[anchor] >> (group & 31) & 1:
                continue
            for class_id in range(4 * group, min2(4 * group + 4, class_count)):
                score = values[4 + class_id, anchor]
                is_top = score == top_score and not has_top_class
                if is_top or (multi_label and score > threshold):
                    boxes[count, 0], boxes[count, 1], boxes[count, 2], boxes[count, 3] = box
                    scores[count] = score
                    classes[count] = class_id
                    anchors[count] = anchor
                    is_top_class[count] = is_top
                    has_top_class = has_top_class or is_top
                    count += 1
    return boxes[:count], scores[:count], classes[:count], is_top_class[:count], anchors[:count]
