"""Running a model with a recipe on images and videos without labels, for `check`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import numpy as np

from yolo_postopt.checks.drift.config import DRIFT
from yolo_postopt.checks.drift.observations import Observation, ObservedSource, compute_min_scores
from yolo_postopt.evaluation.image_statistics import get_pixel_side
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, Plan, compile_recipe
from yolo_postopt.integrations.ultralytics.data.frames import Frame, FrameSource
from yolo_postopt.integrations.ultralytics.model import loading
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner
from yolo_postopt.integrations.ultralytics.probes.features import require_feature
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.utils.files import PathLike
from yolo_postopt.utils.logging import create_progress_bar


@dataclass(frozen=True, kw_only=True)
class ImageObserver:
    """A model with a recipe, which reduces one image at a time to an `Observation`. Create it with `load`.

    Attributes:
        plan: The recipe, compiled with lower thresholds than its own.
        score_thresholds: The recipe's own class table of thresholds.
        names: The model's class names.
        channel_count: The number of channels of the model's input.
        pixel_side: The longer side at which pixels are measured; None if they cannot be.
    """

    runner: MultiViewRunner
    plan: Plan
    score_thresholds: np.ndarray
    names: Sequence[str]
    channel_count: int
    pixel_side: int | None

    @classmethod
    def load(cls, model: Any, recipe: Recipe, arguments: Mapping[str, Any]) -> Self:
        """Set up `model`, a path or an Ultralytics model, as predict does for `recipe` and `arguments`."""
        model_arguments = dict(arguments)
        selection = model_arguments.pop("classes", None)
        model = loading.load_model(model, arguments.get("task"))
        require_feature("predict", model.task)
        adapter, adapted_recipe = loading.load_adapter_for_recipe(model, recipe, model_arguments)
        spec = adapter.create_model_spec(adapted_recipe)
        names = spec.names or ()
        classes = None if selection is None else tuple(ClassMap(names).resolve_selection(selection))
        score_thresholds = compile_recipe(adapted_recipe, spec, Mode.PREDICT).score_thresholds
        plan = compile_recipe(
            adapted_recipe,
            spec,
            Mode.PREDICT,
            conf=compute_min_scores(score_thresholds),
            classes=classes,
            max_det=arguments.get("max_det"),
        )
        return cls(
            runner=MultiViewRunner.from_views(adapter, adapted_recipe.resolve_views()),
            plan=plan,
            score_thresholds=score_thresholds,
            names=names,
            channel_count=adapter.channels,
            pixel_side=get_pixel_side(recipe),
        )

    def observe_frame(self, frame: Frame) -> Observation:
        return Observation.from_pixels(
            frame.pixels,
            file=str(frame.file),
            frame=frame.number,
            detections=self.runner.detect([frame.pixels], self.plan),
            pixel_side=self.pixel_side,
        )


def observe_source(source: PathLike, *, model: Any, recipe: Recipe, arguments: Mapping[str, Any]) -> ObservedSource:
    """Run `recipe` on `source` as predict does. A source with too many images is sampled evenly.

    Args:
        source: A directory, a glob pattern, an image or a video.
        model: A path or an Ultralytics model.
        recipe: The recipe to run.
        arguments: The arguments that are forwarded to Ultralytics.

    Raises:
        PostoptError: If `source` is invalid, or the recipe does not fit the model.
    """
    frame_source = FrameSource.open(source, DRIFT.max_images)
    observer = ImageObserver.load(model, recipe, arguments)
    frames = islice(frame_source.generate_frames(observer.channel_count), DRIFT.max_images)
    frame_count = math.ceil(frame_source.total_count / frame_source.stride)
    with create_progress_bar("Checking", frames, frame_count) as progress_bar:
        observations = list(map(observer.observe_frame, progress_bar))
    return ObservedSource(
        observations=observations,
        names=observer.names,
        score_thresholds=observer.score_thresholds,
        total_count=frame_source.total_count,
        stride=frame_source.stride,
        unreadable_files=frame_source.unreadable_files,
    )
