"""Compilation of a recipe into a plan: every decision about how to run it, made once, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from yolo_postopt.inference.tiling import MIN_MERGED_SCORE
from yolo_postopt.ops.trust import MAX_UNRAISED_SCORE, TrustTables
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.steps.base import CompileContext, Step
from yolo_postopt.structures.class_map import ClassMap, build_class_table
from yolo_postopt.structures.model_spec import DEFAULT_CONF, DEFAULT_IOU, ModelSpec
from yolo_postopt.utils.errors import PostoptError


class Mode(Enum):
    """What a plan's output is for."""

    PREDICT = auto()  # the detections above the recipe's thresholds
    INSPECT = auto()  # as PREDICT, but low-confidence boxes are not dropped early, so that they can be traced
    PREDICT_CURVE = auto()  # as PREDICT, down to the minimum score
    VAL = auto()  # the input of mAP: down to the minimum score, with val's defaults for classes per anchor and IoU


class CandidateFilter(NamedTuple):
    """Which candidates enter the steps.

    Attributes:
        min_score: Only scores above it.
        multi_label: If false, only the top class of each anchor.
        excluded_views: The sources of weight 0.
        classes: Only these class ids. Set for class-agnostic steps, where an excluded class must not suppress others.
        merges_classes: Whether the steps see all boxes as one class.
        max_count: Only this many per image, by descending score.
    """

    min_score: float
    multi_label: bool
    excluded_views: tuple[int, ...] = ()
    classes: tuple[int, ...] | None = None
    merges_classes: bool = False
    max_count: int | None = None

    @property
    def is_applied_by_decoding(self) -> bool:
        """Whether it has only `min_score` and `multi_label`, so that `select_candidates` has nothing left to do."""
        return self == CandidateFilter(self.min_score, self.multi_label)


class PlanStep(NamedTuple):
    """A step, the result of its `compile`, and the score up to which its input is dropped, if any."""

    step: Step
    compiled: Any
    min_input_score: float | None = None


class UntunedClasses(NamedTuple):
    """Classes that skip the plan's steps, and get these `steps` on the candidates of `source`.

    Plans with the same `key` give them the same output.
    """

    class_ids: tuple[int, ...]
    view_index: int
    steps: tuple[PlanStep, ...]
    key: str


@dataclass(frozen=True, eq=False)
class Plan:
    """What `run_plan` does, in order of the attributes.

    Attributes:
        min_image_score: The boxes of an image whose best candidate does not score above it are *withheld*; 0 for none.
        flags_withheld: Whether those boxes are output with the field `is_withheld`, for mAP or for a tracker.
        score_thresholds: A class table.
    """

    candidate_filter: CandidateFilter
    view_weights: np.ndarray
    steps: tuple[PlanStep, ...]
    untuned_classes: UntunedClasses | None
    trust: TrustTables | None
    classes: tuple[int, ...] | None
    max_det: int
    min_image_score: float
    flags_withheld: bool
    score_thresholds: np.ndarray
    clips_boxes: bool


@lru_cache(maxsize=32)
def compile_recipe(
    recipe: RecipeConfig,
    model_spec: ModelSpec,
    mode: Mode,
    *,
    conf: float | tuple[float, ...] | None = None,
    classes: tuple[int, ...] | None = None,
    max_det: int | None = None,
) -> Plan:
    """Compile `recipe` for a model.

    Args:
        recipe: The recipe.
        model_spec: The model's classes and defaults.
        mode: What the output is for.
        conf: One threshold in place of those that `mode` implies, which also limits the recipe's `image_conf`. Or a
            class table of them, for a caller that applies the recipe's own thresholds later.
        classes: The class ids to output; None for all.
        max_det: The maximum number of detections per image, in place of the recipe's.

    Raises:
        PostoptError: If the recipe does not match the model's classes, or its weights do not match its views.
    """
    config, class_map = recipe.input_config, _create_class_map(recipe, model_spec.names)
    view_weights = _normalize_weights(recipe)
    # A tuned recipe keeps the value that it was measured with, whichever release of Ultralytics runs it.
    default_predict_iou = DEFAULT_IOU if recipe.is_tuned else model_spec.predict_iou
    predict_iou = default_predict_iou if config.predict_iou is None else config.predict_iou
    uses_val_defaults = mode is Mode.VAL and config.multi_label is None
    default_iou = DEFAULT_IOU if uses_val_defaults else predict_iou
    context = CompileContext(class_map, view_weights, default_iou, config.get_size_frame())

    trust = recipe.trust.compile(class_map, recipe.fallback.conf, context.size_frame) if recipe.trust else None

    untuned_ids = tuple(sorted(map(class_map.get_id, recipe.untuned_classes)))
    min_output_score = 0.0
    if conf is None and mode in (Mode.VAL, Mode.PREDICT_CURVE):
        min_score = model_spec.min_score if config.floor is None else config.floor
        thresholds = np.array([min(min_score, model_spec.min_score)], np.float32)
    else:
        thresholds = _build_thresholds(recipe, class_map, untuned_ids) if conf is None else np.array(conf, "f", ndmin=1)
        min_threshold = float(thresholds.min())
        min_score = min(model_spec.min_score, min_threshold) if config.floor is None else config.floor
        if mode is not Mode.INSPECT:
            min_output_score = min_threshold
        if trust:
            min_output_score = min(min_output_score, MAX_UNRAISED_SCORE)
    steps, untuned_classes = _compile_steps(recipe.steps, context, min_output_score), None
    min_score = _raise_min_score(recipe, min_score, steps)
    if untuned_ids:
        untuned_steps = recipe.fallback.steps
        compiled_steps = _compile_steps(untuned_steps, replace(context, default_iou=predict_iou), min_output_score)
        key = repr((untuned_steps, predict_iou, min_output_score, view_weights.tolist()))
        untuned_classes = UntunedClasses(untuned_ids, _find_least_augmented_view(recipe), compiled_steps, key)

    # A step that compares boxes with the candidates is class-agnostic only if these are one class too.
    single_cls = config.single_cls or any(step.is_agnostic and step.reads_candidates for step in recipe.steps)
    is_agnostic = single_cls or any(step.is_agnostic for step in recipe.steps)
    candidate_filter = CandidateFilter(
        min_score,
        multi_label=uses_val_defaults or bool(config.multi_label),
        excluded_views=tuple((view_weights == 0).nonzero()[0].tolist()),
        classes=classes if is_agnostic else None,
        merges_classes=single_cls,
        max_count=config.max_candidates,
    )
    max_det = max_det or recipe.max_det or model_spec.max_det
    has_one_conf = isinstance(conf, float | int)
    return Plan(
        candidate_filter=candidate_filter,
        view_weights=view_weights,
        trust=trust,
        steps=steps,
        untuned_classes=untuned_classes,
        classes=classes,
        max_det=max_det,
        min_image_score=min(recipe.image_conf or 0.0, min_threshold if has_one_conf else 1.0),
        flags_withheld=not has_one_conf and (conf is not None or mode in (Mode.VAL, Mode.PREDICT_CURVE)),
        score_thresholds=thresholds,
        clips_boxes=model_spec.clips_boxes,
    )


def _create_class_map(recipe: RecipeConfig, names: tuple[str, ...] | None) -> ClassMap:
    if recipe.names is None or names is None or recipe.names == names:
        return ClassMap(recipe.names if names is None else names)
    difference = f"it has {len(recipe.names)}, the model has {len(names)}"
    for class_id, (expected, actual) in enumerate(zip(recipe.names, names, strict=False)):
        if expected != actual:
            difference = f"its class {class_id} is '{expected}', the model's is '{actual}'"
            break
    raise PostoptError(f"this recipe was tuned for other classes: {difference}")


def _normalize_weights(recipe: RecipeConfig) -> np.ndarray:
    weights = np.array([view.weight for view in recipe.views] or [1.0])
    if not weights.any():
        raise PostoptError("at least one view needs a weight above 0")
    return weights / weights.sum()


def _find_least_augmented_view(recipe: RecipeConfig) -> int:
    """Return the index of the view that is closest to Ultralytics' single forward pass."""
    distances = [
        (not view.weight, bool(view.model), len(view.model_dump(exclude_defaults=True, exclude={"weight"})))
        for view in recipe.views
    ]
    return distances.index(min(distances)) if distances else 0


def _build_thresholds(recipe: RecipeConfig, class_map: ClassMap, untuned_ids: Sequence[int]) -> np.ndarray:
    by_id = dict.fromkeys(untuned_ids, recipe.fallback.conf)
    by_id |= {class_map.get_id(key): threshold for key, threshold in recipe.class_conf.items()}
    return build_class_table(by_id, DEFAULT_CONF if recipe.conf is None else recipe.conf)


def _compile_steps(steps: Sequence[Step], context: CompileContext, min_output_score: float) -> tuple[PlanStep, ...]:
    """Give each step the score up to which its input cannot affect the output; None where that does not increase."""
    min_scores = [min_output_score]
    for step in reversed(steps):
        min_scores.insert(0, step.get_min_input_score(min_scores[0]))
    return tuple(
        PlanStep(step, step.compile(context), score if score > previous else None)
        for step, previous, score in zip(steps, [0.0, *min_scores], min_scores, strict=False)
    )


def _raise_min_score(recipe: RecipeConfig, min_score: float, steps: Sequence[PlanStep]) -> float:
    """Return `min_score`, raised to the first step's minimum input score where that changes no output."""
    first = steps[0].min_input_score if steps else None
    reads_whole_image = recipe.trust or (recipe.image_conf and len(recipe.views) > 1)
    if first is None or reads_whole_image or any(step.reads_candidates for step in recipe.steps):
        return min_score
    return max(min_score, min(first, MIN_MERGED_SCORE) if any(view.tile for view in recipe.views) else first)
