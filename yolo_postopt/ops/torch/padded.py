"""`Detections` and `Candidates` as padded tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from yolo_postopt.ops.boxes import merge_by_score, replace_scores
from yolo_postopt.ops.dispatch import implements
from yolo_postopt.ops.torch.tensors import count_rows, find_top_rows, gather_vectors, rank_rows
from yolo_postopt.structures.candidates import Candidates

PADDING_SCORE = -1.0


class PaddedDetections:
    """The fields of `Detections` as `(batch, rows, ...)` tensors. A row with a negative score is padding.

    The other rows of an image are in order of descending score. Padding must be finite, since it is multiplied by 0.

    Attributes:
        is_static: Whether no shape may depend on a value. If not, rows that only pad are dropped.
    """

    __slots__ = ("__dict__", "is_static")

    keypoints: Tensor | None = None

    def __init__(self, is_static: bool, **fields: Tensor) -> None:
        self.is_static = is_static
        self.__dict__ = fields

    def __getattr__(self, field_name: str) -> Any:
        raise AttributeError(field_name)  # declares the fields to type checkers

    @property
    def fields(self) -> dict[str, Tensor]:
        return self.__dict__

    @property
    def is_rotated(self) -> bool:
        return bool(self.boxes.shape[2] == 5)

    @property
    def is_valid(self) -> Tensor:
        """Whether each row is a box."""
        return self.scores >= 0

    def replace(self, **fields: Tensor) -> "PaddedDetections":
        return PaddedDetections(self.is_static, **self.__dict__ | fields)

    def drop(self, *field_names: str) -> "PaddedDetections":
        fields = {name: field for name, field in self.__dict__.items() if name not in field_names}
        return PaddedDetections(self.is_static, **fields)

    def take(self, rows: Tensor) -> "PaddedDetections":
        """Return these `(batch, count)` rows."""

        def gather_field(field: Tensor) -> Tensor:
            if field.ndim == 2:
                return field.gather(1, rows)
            vectors = gather_vectors(flatten_rows(field), rows)
            return vectors if field.ndim == 3 else restore_keypoint_shape(vectors, field)

        return PaddedDetections(self.is_static, **{name: gather_field(field) for name, field in self.__dict__.items()})

    def sort(self, max_count: int | None = None) -> "PaddedDetections":
        """Return the `max_count` highest-scoring boxes of each image, followed by any padding."""
        return self.take(select_top_rows(self.scores, self.is_static, max_count))

    def select_top(self, max_count: int) -> "PaddedDetections":
        return self.sort(max_count)

    def mask(self, mask: Tensor) -> "PaddedDetections":
        """Return the same rows, as padding where `mask` is false."""
        return self.replace(scores=torch.where(mask, self.scores, PADDING_SCORE))

    def filter(self, mask: Tensor) -> "PaddedDetections":
        """Return the boxes where `mask` is true. Unless `is_static`, rows that only pad are dropped."""
        masked = self.mask(mask)
        return masked if self.is_static else masked.sort()

    def filter_by_score(self, min_score: float) -> "PaddedDetections":
        return self.filter(self.scores > min_score)

    def replace_scores(self, scores: Tensor) -> "PaddedDetections":
        """Return the same boxes with new `scores`, sorted again."""
        return self.replace(scores=scores).mask(self.is_valid).sort()

    @staticmethod
    def merge(parts: Sequence["PaddedDetections"]) -> "PaddedDetections":
        """Return the rows of all `parts`, unsorted, with the fields that all have."""
        names = [name for name in parts[0].fields if all(name in part.fields for part in parts)]
        fields = {name: torch.cat([part.fields[name] for part in parts], 1) for name in names}
        return PaddedDetections(parts[0].is_static, **fields)


class PaddedCandidates(Candidates):
    """Candidates in pixels of the network's input. The images' own sizes are not known."""

    def replace_detections(self, detections: Any) -> "PaddedCandidates":
        return replace(self, detections=detections.replace(index=rank_rows(detections.scores).long() - 1))


def select_top_rows(scores: Tensor, is_static: bool, max_count: int | None) -> Tensor:
    """Return the rows of each image's `max_count` highest scores; unless `is_static`, as few as hold all boxes."""
    if is_static:
        row_count = int(scores.shape[1])
        count = min(row_count, max_count or row_count)
    else:
        box_count = count_rows(scores >= 0)
        count = box_count if max_count is None else box_count.clamp(max=max_count)
    return find_top_rows(scores, count, torch.onnx.is_in_onnx_export())[1]


def flatten_rows(field: Tensor) -> Tensor:
    """Return `(batch, rows, values)`. Unlike `flatten`, this leaves no shape computation in a static graph."""
    return field if field.ndim == 3 else field.reshape(field.shape[0], -1, int(field.shape[2] * field.shape[3]))


def restore_keypoint_shape(flat_keypoints: Tensor, like: Tensor) -> Tensor:
    """Return `(batch, rows, values)` with the last two dimensions of `like`."""
    return flat_keypoints.reshape(flat_keypoints.shape[0], -1, int(like.shape[2]), int(like.shape[3]))


@implements(replace_scores)
def _replace_scores(detections: PaddedDetections, scores: Tensor) -> PaddedDetections:
    return detections.replace_scores(scores)


@implements(merge_by_score)
def _merge_by_score(first: PaddedDetections, second: PaddedDetections) -> PaddedDetections:
    # Both come from disjoint rows of the same candidates, so a static result needs no more rows than either has.
    max_count = max(int(part.scores.shape[1]) for part in (first, second)) if first.is_static else None
    return PaddedDetections.merge([first, second]).sort(max_count)
