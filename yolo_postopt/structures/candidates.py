"""The input of a recipe's steps."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from yolo_postopt.structures.detections import Detections


class CandidateFilter(NamedTuple):
    """The conditions that a candidate must meet to enter the steps.

    Attributes:
        min_score: The score that a candidate must exceed.
        multi_label: If false, only the top class of each anchor is kept.
        excluded_views: The indices of the views of weight 0, whose candidates are dropped.
        classes: The class ids to keep; None for all. It is set for class-agnostic steps, where an excluded class must
            not suppress others.
        merges_classes: Whether the steps see all boxes as one class.
        max_count: The maximum number of candidates per image, by descending score; None for no limit.
    """

    min_score: float
    multi_label: bool
    excluded_views: tuple[int, ...] = ()
    classes: tuple[int, ...] | None = None
    merges_classes: bool = False
    max_count: int | None = None

    @property
    def is_applied_by_decoding(self) -> bool:
        """Whether it sets only `min_score` and `multi_label`, the two conditions that decoding applies."""
        return self == CandidateFilter(self.min_score, self.multi_label)


@dataclass(eq=False, slots=True)
class Candidates:
    """The network's boxes before any step, in pixels of the original images, with per-image metadata.

    Attributes:
        detections: The boxes. Their `index` is their own row number, so the output of a step points back here. They
            also have the fields `view_index`, the index of the view or prediction file, and `is_top_class`, whether
            the row has the highest-scoring class of its anchor.
        image_sizes: `(image_count, 2)` float32 widths and heights.
        view_count: The number of views, including those without any box.
        nms_free_views: The indices of the views whose duplicates the network has already suppressed.
        applied_filter: A filter that has been applied to `detections` in full, and need not be applied again. Copies
            and selections do not inherit it.
        cache: Memoized values that are derived from these candidates, and that the trials of a study share. A module
            reads only the entries that it has written.
    """

    detections: Detections
    image_sizes: np.ndarray
    _: KW_ONLY
    view_count: int = 1
    nms_free_views: tuple[int, ...] = ()
    applied_filter: CandidateFilter | None = field(default=None, init=False, repr=False)
    cache: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_detections(cls, detections: Detections, image_sizes: np.ndarray) -> "Candidates":
        """Return any detector's boxes as the candidates of one view."""
        count = len(detections)
        detections = detections.replace(
            index=np.arange(count), view_index=np.zeros(count, np.int64), is_top_class=np.ones(count, np.bool_)
        )
        return cls(detections, image_sizes)

    def replace_detections(self, detections: Detections) -> "Candidates":
        """Return other candidates for the same images, with `index` renumbered and an empty cache."""
        detections = detections.replace(index=np.arange(len(detections)))
        return Candidates(detections, self.image_sizes, view_count=self.view_count, nms_free_views=self.nms_free_views)

    def filter(self, mask: np.ndarray) -> "Candidates":
        """Return the rows where the boolean `mask` is true; the same object if that is all of them."""
        detections = self.detections.filter(mask)
        return self if detections is self.detections else self.replace_detections(detections)

    def select_images(self, images: np.ndarray) -> "Candidates":
        """Return the candidates of the images with these indices."""
        result = self.replace_detections(self.detections.select_images(images))
        result.image_sizes = self.image_sizes[images]
        return result

    def select_views(self, view_indices: Sequence[int]) -> "Candidates":
        """Return the candidates of these views, which are renumbered in the order given."""
        if list(view_indices) == list(range(self.view_count)):
            return self
        new_indices = np.full(self.view_count, -1)
        new_indices[list(view_indices)] = np.arange(len(view_indices))
        detections = self.detections.replace(view_index=new_indices[self.detections.view_index])
        result = self.replace_detections(detections.filter(detections.view_index >= 0))
        result.view_count = len(view_indices)
        result.nms_free_views = tuple(
            index for index, view_index in enumerate(view_indices) if view_index in self.nms_free_views
        )
        return result

    @staticmethod
    def concatenate(batches: Sequence["Candidates"]) -> "Candidates":
        """Return the images of all `batches` as one batch."""
        result = batches[0].replace_detections(Detections.concatenate([batch.detections for batch in batches]))
        result.image_sizes = np.concatenate([batch.image_sizes for batch in batches])
        return result
