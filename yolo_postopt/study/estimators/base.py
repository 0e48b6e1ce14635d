"""The interface of an estimator. It is independent of folds: `cross_fit` decides what it is fitted and applied on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.replay import Chunk
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.support import ClassSupport
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.steps.base import Step
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import IMAGE_FRAME, SizeFrame

ESTIMATOR_TYPES: dict[type[Step], type["Estimator"]] = {}


@dataclass(frozen=True, kw_only=True)
class FitContext:
    """The tuning data that an estimator is fitted to.

    Attributes:
        baseline_detections: What Ultralytics' predict reports for the images of `capture`.
        image_weights: Each image's weight as evidence, which is lower in a group of related images.
    """

    capture: Capture
    support: ClassSupport
    baseline_detections: Detections
    image_weights: np.ndarray
    size_frame: SizeFrame = IMAGE_FRAME


def sample_rows(detections: Detections, images: np.ndarray, is_required: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Subsample the low-confidence boxes. Return whether each box is an example, and the probability of that."""
    rates = (detections.scores / STATISTICS.subsampling_score).clip(STATISTICS.min_sampling_rate, 1)
    rates = np.where(is_required, 1, rates)
    # A low-discrepancy sequence over rank and image, so that the sample does not depend on the chunks.
    ranks = np.arange(len(detections)) - detections.offsets[detections.get_image_indices()]
    draws = (ranks * 0.6180339887 + images * 0.7548776662) % 1
    return draws < rates, rates


def assign_class_rows(own_classes: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's row in a table that has one row for each of `own_classes`, and a last row for all others."""
    rows = np.full(class_count, len(own_classes))
    rows[own_classes] = np.arange(len(own_classes))
    return rows


@dataclass(frozen=True, kw_only=True)
class EstimatorTags:
    """The properties of a learned step that change how a study searches for and selects a trial.

    Attributes:
        defers_fit: The step is useful unfitted. The search scores it so, and only the finalists fit it.
        has_gain_prior: The step is known to gain `STATISTICS.pretrained_gain` on other data sets, so the selection
            credits a trial that contains it.
        ranks_duplicates: The step learns to rank the duplicates of each class, so a per-class `iou` adds nothing.
        corrects_boxes: The step learns to correct coordinates, so an optional step that moves boxes adds nothing.
    """

    defers_fit: bool = False
    has_gain_prior: bool = False
    ranks_duplicates: bool = False
    corrects_boxes: bool = False


class Estimator(ABC):
    """Fits the `fitted_fields` of `step_type`. The types of features, training sets and models are its own."""

    step_type: ClassVar[type[Step]]
    tags: ClassVar[EstimatorTags] = EstimatorTags()

    def __init_subclass__(cls) -> None:
        ESTIMATOR_TYPES[cls.step_type] = cls

    def __init__(self, context: FitContext) -> None:
        self.context = context

    @abstractmethod
    def compute_features(self, detections: Detections, candidates: Candidates, view_weights: np.ndarray) -> Any:
        """Return the features of the step's input for one chunk of images."""

    @abstractmethod
    def create_training_set(self, detections: Detections, features: Any, chunk: Chunk) -> Any:
        """Return the training examples of `chunk`."""

    @abstractmethod
    def fit(
        self, step: Any, training_sets: Sequence[Any], partitions: np.ndarray, subsets: np.ndarray, *, exact: bool
    ) -> Any:
        """Return a sequence of models, one per subset of the images.

        Args:
            step: The step, without its fitted fields.
            training_sets: The training set of each chunk.
            partitions: Each image's partition.
            subsets: `(model_count, partition_count)` flags for the partitions to fit on. The first has all.
            exact: If false, the models need only be accurate enough to rank trials.
        """

    @abstractmethod
    def predict(
        self, step: Any, detections: Detections, features: Any, models: Any, model_indices: np.ndarray
    ) -> Detections:
        """Return the step's output, with the model that `model_indices` selects for each image."""

    @abstractmethod
    def export_fields(self, model: Any, out_of_fold_matches: Matches) -> dict[str, Any]:
        """Return the step's `fitted_fields` for `model`."""


def get_step_tags(step_type: type[Step]) -> EstimatorTags:
    """Return the tags of the estimator of `step_type`. For a step without an estimator, every tag is false."""
    return ESTIMATOR_TYPES.get(step_type, Estimator).tags


def get_recipe_tags(recipe: RecipeConfig) -> EstimatorTags:
    """Return tags of which each is true if it is true for any step of `recipe`."""
    step_tags = [get_step_tags(type(step)) for step in recipe.steps]
    return EstimatorTags(
        defers_fit=any(tags.defers_fit for tags in step_tags),
        has_gain_prior=any(tags.has_gain_prior for tags in step_tags),
        ranks_duplicates=any(tags.ranks_duplicates for tags in step_tags),
        corrects_boxes=any(tags.corrects_boxes for tags in step_tags),
    )
