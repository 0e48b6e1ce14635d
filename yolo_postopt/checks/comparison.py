"""Comparing several recipes on the same images, each with the first, paired by image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from yolo_postopt.checks.captured_recipe import CapturedRecipe
from yolo_postopt.evaluation.groups import ensure_group_count
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import Estimate, ResamplingWeights
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.study.results import ComparisonRow
from yolo_postopt.study.selection import ESTIMATED_METRICS
from yolo_postopt.utils.errors import PostoptError

_CLASS_GAIN_SIGNS = {"map": 1, "precision": 1, "recall": 1, "f1": 1, "count_error": -1}


def compare_recipes(
    entries: Sequence[CapturedRecipe],
    *,
    recipe_names: Sequence[str],
    model_names: Sequence[str],
    config: ObjectiveConfig,
    seed: int,
) -> list[ComparisonRow]:
    """`names` are those of each recipe and of its model. All captures have the same images and classes."""
    first = ensure_group_count(entries[0].capture)
    objective = create_objective(config, first.names, first.counted_ground_truth.classes)
    if cause := objective.find_missing_negatives(first):
        raise PostoptError(cause)
    weights = ResamplingWeights.from_bootstrap(first, seed, includes_original=True).weights

    def estimate_gain(values: np.ndarray, reference: np.ndarray, sign: int) -> Estimate:
        return Estimate.from_bootstrap(sign * (values - reference) + 0.0, first.count_groups())

    rows, reference, class_reference = [], None, None
    for entry, recipe_name, model_name in zip(entries, recipe_names, model_names, strict=True):
        capture = replace(entry.capture.replace_match_iou(config.match_iou), groups=first.groups)
        replay, resamples = Replay(capture, entry.view_indices), ResamplingWeights.from_capture(capture, weights)
        evaluation = replay.evaluate(entry.recipe)
        scores = ResampledMetrics(evaluation, resamples)
        metrics, per_class = objective.summarize_scores(scores), scores.compute_class_metrics()
        reference, class_reference = reference or metrics, class_reference or per_class
        classes = [
            {name: column[0, class_id] for name, column in per_class.items()}
            | {"id": class_id, "name": first.names[class_id], "ground_truth_count": count}
            | {
                "gain": {
                    name: estimate_gain(per_class[name][:, class_id], class_reference[name][:, class_id], sign)
                    for name, sign in _CLASS_GAIN_SIGNS.items()
                }
            }
            for class_id, count in enumerate(resamples.ground_truth_counts[0].tolist())
            if count
        ]
        fields = {
            "postprocess": recipe_name,
            "model": model_name,
            "gain": {
                name: estimate_gain(metrics[name], reference[name], objective.get_sign(name))
                for name in ESTIMATED_METRICS
            },
            "constraints": objective.constraints.test_on_new_images(
                evaluation.thresholded_matches, resamples, first.names
            ),
            "classes": classes,
            "milliseconds": replay.measure_milliseconds(entry.recipe),
            "passes": len(entry.view_indices),
            "forward_ms": entry.forward_milliseconds,
        }
        rows.append(ComparisonRow.model_validate({name: values[0] for name, values in metrics.items()} | fields))
    return rows
