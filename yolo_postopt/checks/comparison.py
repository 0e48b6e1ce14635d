"""Comparing several recipes on the same images, each with the first, paired by image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from yolo_postopt.checks.captured_recipe import CapturedRecipe
from yolo_postopt.checks.results import ComparedClass, ComparisonRow
from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.groups import ensure_group_count
from yolo_postopt.evaluation.metrics.counts import MetricArrays
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import Estimate, ResamplingWeights
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.objectives.definitions import Objective, create_objective
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.study.selection import ESTIMATED_METRICS
from yolo_postopt.utils.errors import PostoptError

_CLASS_GAIN_SIGNS = {"map": 1, "precision": 1, "recall": 1, "f1": 1, "count_error": -1}


@dataclass(frozen=True, kw_only=True)
class _Measurement:
    """One recipe on all resamples, of which the first is the original set of images.

    Attributes:
        label_counts: The number of ground-truth boxes by class id.
        milliseconds: The duration of the post-processing per image.
    """

    metrics: MetricArrays
    class_metrics: MetricArrays
    label_counts: list[float]
    constraints: list[ConstraintResult]
    milliseconds: float


def compare_recipes(
    entries: Sequence[CapturedRecipe],
    *,
    recipe_names: Sequence[str],
    model_names: Sequence[str],
    config: ObjectiveConfig,
    seed: int,
) -> list[ComparisonRow]:
    """Return a row per entry, with its gains over the first. All captures have the same images and classes."""
    first_capture = ensure_group_count(entries[0].capture)
    objective = create_objective(config, first_capture.names, first_capture.counted_ground_truth.classes)
    if cause := objective.find_missing_negatives(first_capture):
        raise PostoptError(cause)
    weights = ResamplingWeights.from_bootstrap(first_capture, seed, includes_original=True).weights

    measurements = []
    for entry in entries:
        capture = replace(entry.capture.replace_match_iou(config.match_iou), groups=first_capture.groups)
        measurements.append(
            _measure_recipe(
                entry._replace(capture=capture), objective=objective, weights=weights, names=first_capture.names
            )
        )

    first = measurements[0]
    group_count = first_capture.count_groups()
    rows = []
    for index, (entry, measurement) in enumerate(zip(entries, measurements, strict=True)):
        gains = {
            name: _estimate_gain(measurement.metrics[name] - first.metrics[name], objective.get_sign(name), group_count)
            for name in ESTIMATED_METRICS
        }
        fields = {
            **{name: values[0] for name, values in measurement.metrics.items()},
            "postprocess": recipe_names[index],
            "model": model_names[index],
            "gain": gains,
            "constraints": measurement.constraints,
            "classes": _compare_classes(measurement, first, first_capture),
            "milliseconds": measurement.milliseconds,
            "passes": len(entry.view_indices),
            "forward_ms": entry.forward_milliseconds,
        }
        rows.append(ComparisonRow.model_validate(fields))
    return rows


def _measure_recipe(
    entry: CapturedRecipe, *, objective: Objective, weights: np.ndarray, names: Sequence[str]
) -> _Measurement:
    replay = Replay(entry.capture, entry.view_indices)
    resamples = ResamplingWeights.from_capture(entry.capture, weights)
    evaluation = replay.evaluate(entry.recipe)
    resampled_metrics = ResampledMetrics(evaluation, resamples)
    return _Measurement(
        metrics=objective.summarize_scores(resampled_metrics),
        class_metrics=resampled_metrics.compute_class_metrics(),
        label_counts=resamples.ground_truth_counts[0].tolist(),
        constraints=objective.constraints.test_on_new_images(evaluation.thresholded_matches, resamples, names),
        milliseconds=replay.measure_milliseconds(entry.recipe),
    )


def _compare_classes(measurement: _Measurement, first: _Measurement, capture: Capture) -> list[ComparedClass]:
    """Return the metrics of each class that has labels, with their gains over `first`."""
    group_count = capture.count_groups()
    differences = {name: measurement.class_metrics[name] - first.class_metrics[name] for name in _CLASS_GAIN_SIGNS}
    classes = []
    for class_id, label_count in enumerate(measurement.label_counts):
        if not label_count:
            continue
        gains = {
            name: _estimate_gain(differences[name][:, class_id], sign, group_count)
            for name, sign in _CLASS_GAIN_SIGNS.items()
        }
        fields = {
            **{name: values[0, class_id] for name, values in measurement.class_metrics.items()},
            "id": class_id,
            "name": capture.names[class_id],
            "ground_truth_count": label_count,
            "gain": gains,
        }
        classes.append(ComparedClass.model_validate(fields))
    return classes


def _estimate_gain(differences: np.ndarray, sign: int, group_count: int) -> Estimate:
    gains = sign * differences + 0.0  # the addition turns -0.0 into 0.0
    return Estimate.from_bootstrap(gains, group_count)
