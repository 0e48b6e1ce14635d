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
        self.spec, self._anchor_counts = spec, list(anchor_counts)

    def forward(self, images: Tensor, raw_output: Tensor) -> Tensor:
        """Return `(batch, max_det, 6 + extras)` as Ultralytics' `nms=True` does. Only the shape of `images` is read."""
        detections: Any = run_plan(self.spec.plan, self._decode(raw_output.float()))
        max_det = self.spec.plan.max_det
        detections = detections.sort(max_det) if self.spec.is_static else detections
        if self.spec.pads_input:
            sides = map(_measure_side, (images[0, 0, :, 0], images[0, 0, 0]), self.spec.input_spec.imgsz)
            margins = torch.stack(compute_margins(self.spec, *sides))
            detections = _shift_detections(detections, -margins.type_as(detections.boxes))
        scores = self.spec.convert_scores(detections.scores)
        columns = [detections.boxes[:, :, :4], torch.stack([scores, detections.classes.float()], 2)]
        if detections.is_rotated:
            columns.append(detections.boxes[:, :, 4:])
        columns += [
            flatten_rows(detections.fields[name]) for name in ("keypoints", "coefficients") if name in detections.fields
        ]
        rows = torch.where(detections.is_valid.unsqueeze(2), torch.cat(columns, 2), 0.0)
        zero_rows = rows[:, :1].abs() * to_tensor(np.zeros((max_det, 1)), rows)
        return torch.cat([rows, zero_rows], 1)[:, :max_det]

    def _decode(self, raw_output: Tensor) -> PaddedCandidates:
        spec, options, views = self.spec, self.spec.plan.candidate_filter, []
        is_nms_free, has_one_view = spec.output_spec.is_nms_free, len(spec.transforms) == 1
        outputs = [raw_output] if has_one_view else raw_output.split(self._anchor_counts, spec.output_spec.anchor_axis)
        for (view_index, transform), values in zip(spec.transforms.items(), outputs, strict=True):
            view = decode_view(values, spec.output_spec, transform, options, is_static=spec.is_static)
            views.append(view.replace(view_index=view.classes * 0 + view_index))
        detections: Any = views[0] if has_one_view else PaddedDetections.merge(views).sort(options.max_count)
        view_count = len(spec.plan.view_weights)
        candidates = PaddedCandidates(detections, np.empty((0, 2)), view_count, tuple(range(view_count * is_nms_free)))
        candidates = candidates.replace_detections(detections)
        if options.is_applied_by_decoding:
            candidates.cache[options] = None
        return candidates


def _measure_side(pixels: Tensor, max_length: int) -> Tensor:
    """Return the length of a line of pixels. A graph has no assertion, but every runtime fails to add unequal shapes.

    That rejects an input above `max_length`, which the padding would crop silently.
    """
    zeros = pixels.float() * 0
    return (to_tensor(np.ones(max_length), zeros)[: zeros.shape[0]] + zeros).sum().long()


def _shift_detections(detections: PaddedDetections, offset: Tensor) -> PaddedDetections:
    boxes, keypoints = detections.boxes, detections.keypoints
    rest = boxes[:, :, 2:] if detections.is_rotated else boxes[:, :, 2:] + offset
    detections = detections.replace(boxes=torch.cat([boxes[:, :, :2] + offset, rest], 2))
    if keypoints is not None:
        detections.keypoints = torch.cat([keypoints[..., :2] + offset, keypoints[..., 2:]], 3)
    return detections
