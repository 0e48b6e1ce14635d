"""The interface through which a study obtains its captures. `sources/` implements it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.recipe.views import View
from yolo_postopt.structures.model_spec import InputSpec


class SplitRole(Enum):
    """What a study uses a split for."""

    TUNING = auto()
    HOLDOUT = auto()


@dataclass(frozen=True, kw_only=True)
class InferenceConfig:
    """What determines a capture. A candidate's `view_index` is an index into `views`."""

    views: tuple[View, ...]
    split: SplitRole = SplitRole.TUNING


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """A main model and any further ensemble members, on a labeled split.

    Attributes:
        template: A recipe without steps that records the main model's input, class names and `max_det`.
        input_spec: The input of the main model.
        member_paths: The weights of the further members.
        has_masks: Whether masks are scored, not boxes.
        can_flip: Whether the output for a flipped image can be mapped back.
        baseline_has_max_det: Whether Ultralytics' own post-processing would also use `template.max_det`.
        max_object_count: The largest number of labels in one image.
    """

    template: Recipe
    input_spec: InputSpec
    member_paths: Sequence[Path]
    has_masks: bool
    can_flip: bool
    baseline_has_max_det: bool
    max_object_count: int


@dataclass(frozen=True, kw_only=True)
class ResultFilesDescription:
    """Files with the results of any detectors on the same images. `template` records the class names and `max_det`."""

    template: Recipe
    file_count: int


class CaptureProvider(Protocol):
    """Describes a detector with its labeled data, and captures it as a study requests. It makes no decision."""

    def describe_detector(self) -> ModelDescription | ResultFilesDescription:
        """Return the facts from which a study derives the views that it can try."""

    def count_training_images(self) -> int:
        """Return how many images of the tuning split the detector was trained on, as far as that is known."""

    def validate_config(self, config: InferenceConfig) -> None:
        """Raise `PostoptError` if `config` cannot run. This reads no image."""

    def load_capture(self, config: InferenceConfig) -> Capture:
        """Return the capture of `config`. A holdout has only the images that neither study nor training has seen."""

    def measure_forward_milliseconds(self, config: InferenceConfig) -> dict[int, float]:
        """Return by view index the time of the view's forward passes for one image."""
