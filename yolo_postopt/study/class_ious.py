"""Giving single classes their own IoU threshold in the first step of the selected trial."""

import numpy as np

from yolo_postopt.evaluation.metrics.average_precision import compute_average_precision
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.study.cross_validation import CrossValidationResult, CrossValidator
from yolo_postopt.study.estimators.base import get_recipe_tags
from yolo_postopt.study.evaluator import TrialConfig
from yolo_postopt.study.selection import TrialSelector

_MIN_SHARED_IOU = 0.2  # at or below this, no class gets its own value
_IOU_DECREMENT = 0.15
_IOU_INCREMENT = 0.1
_MAX_IOU = 0.95
_IOU_DECIMALS = 4


def tune_class_ious(config: TrialConfig, validator: CrossValidator, selector: TrialSelector) -> TrialConfig:
    """Give a class its own `iou` in the first step where that clearly improves its AP, and the objective too."""
    iou = _get_tunable_iou(config)
    is_frequent = validator.resamples.effective_counts[0] >= STATISTICS.class_iou_min_count
    if iou is None or len(is_frequent) < 2 or not is_frequent.any():
        return config

    def compute_class_ap(result: CrossValidationResult) -> np.ndarray:
        return compute_average_precision(result.all_matches, validator.bootstrap_resamples).mean(axis=2)

    class_map = ClassMap(validator.capture.names)
    shared_result = selector.get_exact_result(config)
    shared_ap = compute_class_ap(shared_result)
    lower_iou = round(iou - _IOU_DECREMENT, _IOU_DECIMALS)
    higher_iou = round(min(iou + _IOU_INCREMENT, _MAX_IOU), _IOU_DECIMALS)
    class_ious: dict[str, float] = {}
    for other_iou in (lower_iou, higher_iou):
        gains = compute_class_ap(validator.evaluate_trial(_replace_iou(config, other_iou))) - shared_ap
        min_gains = STATISTICS.class_iou_deviations * gains.std(axis=0) + STATISTICS.class_iou_min_gain
        class_ids = np.flatnonzero(is_frequent & (gains.mean(axis=0) > min_gains)).tolist()
        class_ious |= dict.fromkeys(map(class_map.get_key, class_ids), other_iou)
    if not class_ious:
        return config
    refined_config = _replace_iou(config, {"default": iou, **class_ious})
    if selector.get_exact_result(refined_config).selection_scores[0] > shared_result.selection_scores[0]:
        return refined_config
    return config


def _get_tunable_iou(config: TrialConfig) -> float | None:
    """Return the `iou` that all classes share in the first step, or None if it should not vary by class."""
    steps = config.recipe.steps
    if not steps or get_recipe_tags(config.recipe).ranks_duplicates or "iou" not in steps[0].model_fields_set:
        return None
    iou = getattr(steps[0], "iou", None)
    return iou if isinstance(iou, float) and iou > _MIN_SHARED_IOU else None


def _replace_iou(config: TrialConfig, iou: float | dict[str, float]) -> TrialConfig:
    first_step, *other_steps = config.recipe.steps
    steps = [first_step.model_copy(update={"iou": iou}), *other_steps]
    return TrialConfig(config.recipe.replace(steps=steps), config.view_indices)
