"""What other confidence and IoU thresholds would give."""

from dataclasses import dataclass, replace

import numpy as np

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.metrics.average_precision import compute_map
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.inference.plan import Mode, Plan
from yolo_postopt.objectives.definitions import Objective
from yolo_postopt.ops.image_scores import score_images
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.steps.nms import Nms
from yolo_postopt.study.runner import StudyOutcome

NMS_IOUS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
OBJECTIVE_CONFS = tuple(step / 20 for step in range(1, 19))
OPERATING_CONFS = tuple(step / 100 for step in range(1, 100))
_CURVE_POINT_COUNT = 150


@dataclass(frozen=True)
class Sweep:
    """One recipe under a threshold that all classes share.

    Attributes:
        objective_values: The objective at each of `OBJECTIVE_CONFS`.
        curve: Recall and precision of all boxes together, at `match_iou`.
        operating_points: At each of `OPERATING_CONFS`: precision, recall, F1, and false positives per image.
    """

    objective_values: list[float]
    curve: list[tuple[float, float]]
    operating_points: list[list[float]]


@dataclass(frozen=True, kw_only=True)
class Sweeps:
    """The sweeps of the baseline, of the tuned recipe and of plain NMS.

    Attributes:
        nms: The sweep of plain NMS at each of `NMS_IOUS`.
        baseline_iou: The IoU threshold of the baseline in predict; None if it runs no NMS.
    """

    nms: dict[float, Sweep]
    baseline: Sweep
    tuned: Sweep
    baseline_iou: float | None


def _compute_curve(matches: Matches, ground_truth_count: int) -> list[tuple[float, float]]:
    """Return `(recall, precision)` points of the precision envelope, evenly spaced in recall."""
    if not len(matches):
        return []
    true_positives = np.cumsum(matches.is_true_positive, dtype=np.float64)
    precisions = true_positives / np.arange(1, len(matches) + 1)
    envelope = np.maximum.accumulate(precisions[::-1])[::-1]
    rows = np.unique(true_positives.searchsorted(np.linspace(0, true_positives[-1], _CURVE_POINT_COUNT)))
    return [(true_positives[row] / max(ground_truth_count, 1), envelope[row]) for row in rows]


def _limit_scores(matches: Matches, replay: Replay, plan: Plan) -> Matches:
    """Return `matches` with each score as the `conf=` up to which the box is reported, given `min_image_score`."""
    chunk_scores = replay.map_chunks(
        lambda chunk: score_images(chunk.capture.candidates.detections, plan.view_weights, plan.classes)
    )
    image_scores = np.concatenate(chunk_scores)[matches.images]
    scores = np.where(image_scores > plan.min_image_score, matches.scores, np.minimum(matches.scores, image_scores))
    return Matches.merge([replace(matches, scores=scores)])


def _sweep_recipe(
    recipe: RecipeConfig, replay: Replay, objective: Objective, operating_confs: tuple[float, ...] = ()
) -> Sweep:
    val_matches, predict_matches = replay.match_both_modes(recipe.replace(image_conf=None))
    if recipe.image_conf:
        predict_matches = _limit_scores(predict_matches, replay, replay.capture.compile(recipe, Mode.PREDICT))
    matches = predict_matches.select_thresholdable()
    resamples = ResamplingWeights.from_capture(replay.capture)
    map_metrics = compute_map(val_matches, resamples)

    def count_matches(conf: float) -> ConfusionCounts:
        return ConfusionCounts.from_matches(matches.apply_thresholds(np.array([conf])), resamples)

    def compute_objective(conf: float) -> float:
        counts = count_matches(conf)
        values = objective.compute_value(map_metrics | counts.compute_metrics(), counts)
        return float(values[0])

    def compute_operating_point(conf: float) -> list[float]:
        metrics = {name: float(values[0]) for name, values in count_matches(conf).compute_metrics().items()}
        return [metrics["precision"], metrics["recall"], metrics["f1"], metrics["false_alarms"] / len(replay.capture)]

    return Sweep(
        objective_values=[compute_objective(conf) for conf in OBJECTIVE_CONFS],
        curve=_compute_curve(matches, len(resamples.ground_truth_classes)),
        operating_points=[compute_operating_point(conf) for conf in operating_confs],
    )


def compute_sweeps(outcome: StudyOutcome, sample: Capture) -> Sweeps:
    baseline = outcome.view_space.create_baseline()
    objective = outcome.objective
    replay = Replay(sample, BASELINE_VIEW_INDICES, keeps_chunks=True)
    needs_nms = 0 not in sample.candidates.nms_free_views
    baseline_iou = sample.model_spec.predict_iou if needs_nms and baseline.steps else None
    baseline_sweep = _sweep_recipe(baseline, replay, objective, OPERATING_CONFS)
    nms_sweeps = {}
    for iou in NMS_IOUS:
        if iou == baseline_iou:
            nms_sweeps[iou] = baseline_sweep
        else:
            recipe = baseline.replace(steps=[Nms(iou=iou, stock=needs_nms)])
            nms_sweeps[iou] = _sweep_recipe(recipe, replay, objective)
    tuned_sweep = _sweep_recipe(outcome.recipe, Replay(sample, outcome.view_indices), objective, OPERATING_CONFS)
    return Sweeps(nms=nms_sweeps, baseline=baseline_sweep, tuned=tuned_sweep, baseline_iou=baseline_iou)
