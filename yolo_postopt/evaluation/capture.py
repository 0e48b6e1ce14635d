"""A capture: the candidates and the ground truth of a split, on which any recipe can be replayed."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from yolo_postopt.evaluation.protocols.tasks import BoxProtocol
from yolo_postopt.inference.plan import Mode, Plan, compile_recipe
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import ModelSpec

# The mean of the precision envelope at 101 recalls, as in pycocotools, or the trapezoidal rule over them.
ApIntegration = Literal["mean", "trapezoid"]
BASELINE_VIEW_INDICES = (0,)  # view 0 of a study's capture is the main model, as Ultralytics' predict runs it


@dataclass(frozen=True, kw_only=True)
class Capture:
    """Candidates and ground truth in pixels of the original images.

    Attributes:
        ground_truth: Has `boxes` and `classes`, and optionally `is_ignored` for objects that need not be detected.
        files: One name per image.
        classes: The class ids that are evaluated, as `classes=` selects them in predict; None for all.
        groups: `(image_count,)` ids that related images share; None if all images are independent.
        label_fingerprint: The fingerprint of the label files from which a cached `ground_truth` was read.
        memory_maps: The memory maps that hold the arrays of a capture that was loaded from disk.
    """

    candidates: Candidates
    ground_truth: Detections
    model_spec: ModelSpec
    files: tuple[str, ...]
    protocol: BoxProtocol = field(default_factory=BoxProtocol)
    ap_integration: ApIntegration = "mean"
    classes: tuple[int, ...] | None = None
    groups: np.ndarray | None = None
    label_fingerprint: str = ""
    memory_maps: Sequence[mmap.mmap] = field(default=(), repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.files)

    @property
    def names(self) -> tuple[str, ...]:
        assert self.model_spec.names is not None
        return self.model_spec.names

    @cached_property
    def ignored_ground_truth(self) -> Detections | None:
        """The objects that need not be detected, or None if there are none."""
        is_ignored = self.ground_truth.fields.get("is_ignored")
        if is_ignored is None or not is_ignored.any():
            return None
        return self.ground_truth.filter(is_ignored)

    @cached_property
    def counted_ground_truth(self) -> Detections:
        """The objects that a detector must find."""
        if self.ignored_ground_truth is None:
            return self.ground_truth
        return self.ground_truth.filter(~self.ground_truth.is_ignored)

    def get_group_ids(self) -> np.ndarray:
        """Return each image's group, numbered from 0 without gaps."""
        if self.groups is None:
            return np.arange(len(self))
        return np.unique(self.groups, return_inverse=True)[1]

    def count_groups(self) -> int:
        return int(self.get_group_ids().max()) + 1

    def count_background_images(self) -> int:
        return int(np.count_nonzero(np.diff(self.counted_ground_truth.offsets) == 0))

    def compile(self, recipe: RecipeConfig, mode: Mode) -> Plan:
        """Return the plan of `recipe` for this capture's model and classes."""
        return compile_recipe(recipe, self.model_spec, mode, classes=self.classes)

    def replace_match_iou(self, match_iou: float | None) -> "Capture":
        """Return the capture with `match_iou` as the minimum overlap of a true positive. None keeps the current one."""
        if match_iou is None:
            return self
        return replace(self, protocol=replace(self.protocol, match_iou=match_iou))

    def clip(self, detections: Detections) -> Detections:
        """Return `detections` clipped to their images, if the model clips its final boxes before they are scored."""
        return detections.clip(self.candidates.image_sizes) if self.model_spec.clips_boxes else detections

    def select_images(self, images: np.ndarray) -> "Capture":
        """Return an in-memory copy of the images with these indices."""
        candidates = self.candidates.select_images(images)
        # Release the mapped pages, or a pass over all images would leave the whole capture resident.
        if hasattr(mmap, "MADV_DONTNEED"):
            for memory_map in self.memory_maps:
                memory_map.madvise(mmap.MADV_DONTNEED)
        return replace(
            self,
            candidates=candidates,
            ground_truth=self.ground_truth.select_images(images),
            files=tuple(self.files[image] for image in images),
            groups=None if self.groups is None else self.groups[images],
            memory_maps=(),
        )

    def select_views(self, view_indices: Sequence[int]) -> "Capture":
        """Return the capture with only these views, which are renumbered in the order given."""
        return replace(self, candidates=self.candidates.select_views(view_indices), memory_maps=())

    @staticmethod
    def concatenate(captures: Sequence["Capture"]) -> "Capture":
        """Return the images of all `captures` of one model as one capture, without groups."""
        states = [capture.protocol.to_arrays(capture.candidates.detections) for capture in captures]
        arrays = {name: np.concatenate([state[name] for state in states]) for name in states[0]}
        candidates = Candidates.concatenate([capture.candidates for capture in captures])
        candidates.detections = renumber_rows(candidates.detections, 0)
        return replace(
            captures[0],
            candidates=candidates,
            ground_truth=Detections.concatenate([capture.ground_truth for capture in captures]),
            files=tuple(file for capture in captures for file in capture.files),
            protocol=captures[0].protocol.from_arrays(arrays),
            groups=None,
            memory_maps=(),
        )


def renumber_rows(candidates: Detections, first_row: int) -> Detections:
    """Return `candidates` with the fields that hold row numbers counting up from `first_row`."""
    row_fields = [name for name in ("index", "protocol_row") if name in candidates.fields]
    rows = np.arange(first_row, first_row + len(candidates))
    return candidates.replace(**dict.fromkeys(row_fields, rows))
