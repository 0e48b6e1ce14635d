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
from yolo_postopt.structures.candidates import CandidateFilter
from yolo_postopt.structures.class_map import ClassMap, build_class_table
from yolo_postopt.structures.model_spec import DEFAULT_CONF, DEFAULT_IOU, ModelSpec
from yolo_postopt.utils.errors import PostoptError


class Mode(Enum):
    """What a plan's output is for."""

    PREDICT = auto()  # the detections above the recipe's thresholds
    INSPECT = auto()  # the same detections, with no low-confidence box dropped early, so that each can be traced
    PREDICT_CURVE = auto()  # the detections down to the minimum score, with predict's defaults
    VAL = auto()  # the input of mAP: down to the minimum score, with val's defaults for classes per anchor and IoU


_CURVE_MODES = (Mode.VAL, Mode.PREDICT_CURVE)  # their output is the whole precision-recall curve


class PlanStep(NamedTuple):
    """A step, the result of its `compile`, and the score up to which its input is dropped, if any."""

    step: Step
    compiled: Any
    min_input_score: float | None = None


class UntunedClasses(NamedTuple):
    """The classes that skip the plan's steps, and the fallback that they get instead.

    Attributes:
        class_ids: The classes, in ascending order.
        view_index: The one view whose candidates they use.
        steps: The steps of the fallback.
        key: A cache key. Plans with the same key give these classes the same output.
    """

    class_ids: tuple[int, ...]
    view_index: int
    steps: tuple[PlanStep, ...]
    key: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """A compiled recipe. `run_plan` applies the attributes in this order.

    Attributes:
        candidate_filter: Which candidates enter the steps.
        view_weights: `(view_count,)`, summing to 1.
        steps: The steps of the tuned classes.
        untuned_classes: The other classes and their steps, if there are any.
        trust: The compiled key `trust`, if the recipe has it.
        classes: The class ids to output; None for all.
        max_det: The maximum number of detections per image.
        min_image_score: The boxes of an image whose best candidate does not score above it are *withheld*; 0 for none.
        flags_withheld: Whether those boxes are output with the field `is_withheld`, for mAP or for a tracker.
        score_thresholds: The class table of the scores that a detection must exceed.
        clips_boxes: Whether the detections are clipped to the image.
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


class _ScoreLimits(NamedTuple):
    """The scores that a box must exceed at each end of a plan.

    Attributes:
        min_candidate_score: The limit for a candidate to enter the steps.
        min_output_score: The score up to which an output of the steps is never reported, so that it may be dropped.
        thresholds: The class table of limits for the final detections.
    """

    min_candidate_score: float
    min_output_score: float
    thresholds: np.ndarray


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
    class_map = _create_class_map(recipe, model_spec.names)
    view_weights = _normalize_weights(recipe)
    predict_iou = _get_predict_iou(recipe, model_spec)
    uses_val_defaults = mode is Mode.VAL and recipe.input_config.multi_label is None
    context = CompileContext(
        class_map=class_map,
        view_weights=view_weights,
        default_iou=DEFAULT_IOU if uses_val_defaults else predict_iou,
        size_frame=recipe.input_config.get_size_frame(),
    )
    trust = None
    if recipe.trust:
        trust = recipe.trust.compile(class_map, recipe.fallback.conf, context.size_frame)

    untuned_ids = tuple(sorted(map(class_map.get_id, recipe.untuned_classes)))
    if conf is not None:
        limits = _compute_threshold_limits(recipe, model_spec, mode, np.array(conf, np.float32, ndmin=1))
    elif mode in _CURVE_MODES:
        limits = _compute_curve_limits(recipe, model_spec)
    else:
        limits = _compute_threshold_limits(recipe, model_spec, mode, _build_thresholds(recipe, class_map, untuned_ids))

    steps = _compile_steps(recipe.steps, context, limits.min_output_score)
    untuned_classes = None
    if untuned_ids:
        fallback_context = replace(context, default_iou=predict_iou)
        untuned_classes = _compile_untuned_classes(recipe, untuned_ids, fallback_context, limits.min_output_score)

    min_image_score = recipe.image_conf or 0.0
    if isinstance(conf, float | int):
        min_image_score = min(min_image_score, float(limits.thresholds.min()))
        flags_withheld = False
    else:
        flags_withheld = conf is not None or mode in _CURVE_MODES

    candidate_filter = _create_candidate_filter(
        recipe,
        min_score=_tighten_min_score(recipe, limits.min_candidate_score, steps),
        multi_label=uses_val_defaults or bool(recipe.input_config.multi_label),
        view_weights=view_weights,
        classes=classes,
    )
    return Plan(
        candidate_filter=candidate_filter,
        view_weights=view_weights,
        steps=steps,
        untuned_classes=untuned_classes,
        trust=trust,
        classes=classes,
        max_det=max_det or recipe.max_det or model_spec.max_det,
        min_image_score=min_image_score,
        flags_withheld=flags_withheld,
        score_thresholds=limits.thresholds,
        clips_boxes=model_spec.clips_boxes,
    )


def _create_class_map(recipe: RecipeConfig, names: tuple[str, ...] | None) -> ClassMap:
    """Return the classes that the model's `names` and the recipe agree on, or raise `PostoptError`."""
    if names is None:
        return ClassMap(recipe.names)
    if recipe.names is None or recipe.names == names:
        return ClassMap(names)
    raise PostoptError(f"this recipe was tuned for other classes: {_describe_class_difference(recipe.names, names)}")


def _describe_class_difference(recipe_names: Sequence[str], model_names: Sequence[str]) -> str:
    for class_id, (expected, actual) in enumerate(zip(recipe_names, model_names, strict=False)):
        if expected != actual:
            return f"its class {class_id} is '{expected}', the model's is '{actual}'"
    return f"it has {len(recipe_names)}, the model has {len(model_names)}"


def _get_predict_iou(recipe: RecipeConfig, model_spec: ModelSpec) -> float:
    """Return the IoU threshold that `iou: auto` stands for in predict."""
    if recipe.input_config.predict_iou is not None:
        return recipe.input_config.predict_iou
    # A tuned recipe keeps the value that it was measured with, whichever release of Ultralytics runs it.
    return DEFAULT_IOU if recipe.is_tuned else model_spec.predict_iou


def _normalize_weights(recipe: RecipeConfig) -> np.ndarray:
    weights = np.array([view.weight for view in recipe.views] or [1.0])
    if not weights.any():
        raise PostoptError("at least one view needs a weight above 0")
    return weights / weights.sum()


def _find_least_augmented_view(recipe: RecipeConfig) -> int:
    """Return the index of the view that is closest to Ultralytics' single forward pass."""
    distances = []
    for view in recipe.views:
        augmentations = view.model_dump(exclude_defaults=True, exclude={"weight"})
        distances.append((not view.weight, bool(view.model), len(augmentations)))
    return distances.index(min(distances)) if distances else 0


def _build_thresholds(recipe: RecipeConfig, class_map: ClassMap, untuned_ids: Sequence[int]) -> np.ndarray:
    """Return the class table of the recipe's own confidence thresholds."""
    by_id = dict.fromkeys(untuned_ids, recipe.fallback.conf)
    by_id |= {class_map.get_id(key): threshold for key, threshold in recipe.class_conf.items()}
    return build_class_table(by_id, DEFAULT_CONF if recipe.conf is None else recipe.conf)


def _compute_curve_limits(recipe: RecipeConfig, model_spec: ModelSpec) -> _ScoreLimits:
    """Return the limits of a plan that outputs the whole precision-recall curve."""
    floor = recipe.input_config.floor
    min_score = model_spec.min_score if floor is None else floor
    thresholds = np.array([min(min_score, model_spec.min_score)], np.float32)
    return _ScoreLimits(min_candidate_score=min_score, min_output_score=0.0, thresholds=thresholds)


def _compute_threshold_limits(
    recipe: RecipeConfig, model_spec: ModelSpec, mode: Mode, thresholds: np.ndarray
) -> _ScoreLimits:
    """Return the limits of a plan that outputs the detections above the class table `thresholds`."""
    floor = recipe.input_config.floor
    min_threshold = float(thresholds.min())
    min_score = min(model_spec.min_score, min_threshold) if floor is None else floor
    min_output_score = 0.0 if mode is Mode.INSPECT else min_threshold
    if recipe.trust:
        min_output_score = min(min_output_score, MAX_UNRAISED_SCORE)
    return _ScoreLimits(min_candidate_score=min_score, min_output_score=min_output_score, thresholds=thresholds)


def _compile_steps(steps: Sequence[Step], context: CompileContext, min_output_score: float) -> tuple[PlanStep, ...]:
    """Compile each step, with the score up to which its input cannot affect any output above `min_output_score`.

    That score is None for a step where it is no higher than for the step before.
    """
    min_input_scores: list[float] = []
    score = min_output_score
    for step in reversed(steps):
        score = step.get_min_input_score(score)
        min_input_scores.insert(0, score)

    plan_steps = []
    previous_score = 0.0
    for step, score in zip(steps, min_input_scores, strict=True):
        plan_steps.append(PlanStep(step, step.compile(context), score if score > previous_score else None))
        previous_score = score
    return tuple(plan_steps)


def _compile_untuned_classes(
    recipe: RecipeConfig, class_ids: tuple[int, ...], context: CompileContext, min_output_score: float
) -> UntunedClasses:
    steps = recipe.fallback.steps
    return UntunedClasses(
        class_ids=class_ids,
        view_index=_find_least_augmented_view(recipe),
        steps=_compile_steps(steps, context, min_output_score),
        key=repr((steps, context.default_iou, min_output_score, context.view_weights.tolist())),
    )


def _tighten_min_score(recipe: RecipeConfig, min_score: float, steps: Sequence[PlanStep]) -> float:
    """Return `min_score`, increased to the first step's minimum input score where that changes no output."""
    min_input_score = steps[0].min_input_score if steps else None
    reads_whole_image = recipe.trust or (recipe.image_conf and len(recipe.views) > 1)
    if min_input_score is None or reads_whole_image or any(step.reads_candidates for step in recipe.steps):
        return min_score
    if any(view.tile for view in recipe.views):
        min_input_score = min(min_input_score, MIN_MERGED_SCORE)
    return max(min_score, min_input_score)


def _create_candidate_filter(
    recipe: RecipeConfig,
    *,
    min_score: float,
    multi_label: bool,
    view_weights: np.ndarray,
    classes: tuple[int, ...] | None,
) -> CandidateFilter:
    config = recipe.input_config
    # A step that compares boxes with the candidates is class-agnostic only if these are one class too.
    merges_classes = config.single_cls or any(step.is_agnostic and step.reads_candidates for step in recipe.steps)
    is_agnostic = merges_classes or any(step.is_agnostic for step in recipe.steps)
    return CandidateFilter(
        min_score=min_score,
        multi_label=multi_label,
        excluded_views=tuple(np.flatnonzero(view_weights == 0).tolist()),
        classes=classes if is_agnostic else None,
        merges_classes=merges_classes,
        max_count=config.max_candidates,
    )
