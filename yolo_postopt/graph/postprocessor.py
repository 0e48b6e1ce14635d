"""The part of a graph after the network."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_postopt.graph.decoding import decode_view
from yolo_postopt.graph.spec import GraphSpec
from yolo_postopt.graph.views import compute_margins
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.ops.torch import PaddedCandidates, PaddedDetections
from yolo_postopt.ops.torch.padded import flatten_rows
from yolo_postopt.ops.torch.tensors import to_tensor


class GraphPostprocessor(torch.nn.Module):
    """Runs the plan on the result of `run_views`, in which the views have these `anchor_counts`."""

    def __init__(self, spec: GraphSpec, anchor_counts: Sequence[int]) -> None:
        super().__init__()
        self.spec = spec
        self._anchor_counts = list(anchor_counts)

    def forward(self, images: Tensor, raw_output: Tensor) -> Tensor:
        """Return `(batch, max_det, 6 + extras)` as Ultralytics' `nms=True` does. Only the shape of `images` is read."""
        spec = self.spec
        detections: Any = run_plan(spec.plan, self._decode_candidates(raw_output.float()))
        if spec.is_static:
            detections = detections.sort(spec.plan.max_det)
        if spec.pads_input:
            margins = _measure_margins(spec, images)
            detections = _shift_detections(detections, -margins.type_as(detections.boxes))
        return _pack_rows(spec, detections)

    def _decode_candidates(self, raw_output: Tensor) -> PaddedCandidates:
        candidate_filter = self.spec.plan.candidate_filter
        detections: Any = self._decode_views(raw_output)
        view_count = len(self.spec.plan.view_weights)
        nms_free_views = tuple(range(view_count)) if self.spec.output_spec.is_nms_free else ()
        unknown_sizes = np.empty((0, 2))
        candidates = PaddedCandidates(detections, unknown_sizes, view_count=view_count, nms_free_views=nms_free_views)
        candidates = candidates.replace_detections(detections)  # adds the field `index`
        if candidate_filter.is_applied_by_decoding:
            candidates.applied_filter = candidate_filter
        return candidates

    def _decode_views(self, raw_output: Tensor) -> PaddedDetections:
        """Return the boxes of all views in the graph's input, by descending score."""
        spec = self.spec
        candidate_filter = spec.plan.candidate_filter
        has_one_view = len(spec.transforms) == 1
        outputs = [raw_output] if has_one_view else raw_output.split(self._anchor_counts, spec.output_spec.anchor_axis)
        views = []
        for (view_index, transform), values in zip(spec.transforms.items(), outputs, strict=True):
            view = decode_view(values, spec.output_spec, transform, candidate_filter, is_static=spec.is_static)
            views.append(view.replace(view_index=view.classes * 0 + view_index))
        if has_one_view:
            return views[0]
        return PaddedDetections.merge(views).sort(candidate_filter.max_count)


def _pack_rows(spec: GraphSpec, detections: PaddedDetections) -> Tensor:
    """Return `max_det` rows per image: the box, score, class and extra values of each detection, and then zeros."""
    scores = spec.convert_scores(detections.scores)
    columns = [detections.boxes[:, :, :4], torch.stack([scores, detections.classes.float()], 2)]
    if detections.is_rotated:
        columns.append(detections.boxes[:, :, 4:])
    for name in ("keypoints", "coefficients"):
        if name in detections.fields:
            columns.append(flatten_rows(detections.fields[name]))
    rows = torch.where(detections.is_valid.unsqueeze(2), torch.cat(columns, 2), 0.0)
    max_det = spec.plan.max_det
    zero_rows = rows[:, :1].abs() * to_tensor(np.zeros((max_det, 1)), rows)
    return torch.cat([rows, zero_rows], 1)[:, :max_det]


def _measure_margins(spec: GraphSpec, images: Tensor) -> Tensor:
    """Return the left and top padding that `run_views` has added to `images`."""
    max_height, max_width = spec.input_spec.imgsz
    first_column = images[0, 0, :, 0]
    first_row = images[0, 0, 0]
    height = _measure_side(first_column, max_height)
    width = _measure_side(first_row, max_width)
    return torch.stack(compute_margins(spec, height, width))


def _measure_side(pixels: Tensor, max_length: int) -> Tensor:
    """Return the length of a line of pixels, and make the graph fail if it is above `max_length`.

    The padding would crop such an input silently. A graph has no assertion, but every runtime fails to add tensors of
    unequal shapes.
    """
    zeros = pixels.float() * 0
    ones = to_tensor(np.ones(max_length), zeros)[: zeros.shape[0]]
    return (ones + zeros).sum().long()


def _shift_detections(detections: PaddedDetections, offset: Tensor) -> PaddedDetections:
    """Return the boxes and keypoints translated by the `xy` vector `offset`."""
    boxes = detections.boxes
    last_columns = boxes[:, :, 2:]  # the size and the angle of an oriented box, else the second corner
    if not detections.is_rotated:
        last_columns = last_columns + offset
    detections = detections.replace(boxes=torch.cat([boxes[:, :, :2] + offset, last_columns], 2))
    keypoints = detections.keypoints
    if keypoints is not None:
        detections.keypoints = torch.cat([keypoints[..., :2] + offset, keypoints[..., 2:]], 3)
    return detections
