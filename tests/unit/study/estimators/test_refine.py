"""The adaptation of `refine`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.scenes import create_noisy_capture
from helpers.synthetic_study import TEST_CAPTURE, TUNING_CAPTURE, compute_metrics, run_synthetic_study
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.ops import box_iou

from yolo_postopt import Recipe
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.plan import Mode
from yolo_postopt.inference.postprocessor import run_steps
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.objectives.support import ClassSupport
from yolo_postopt.ops.numba.network import Network
from yolo_postopt.ops.refinement import select_boxes
from yolo_postopt.steps.refine import load_prior
from yolo_postopt.structures.model_spec import IMAGE_FRAME
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.cross_validation import CrossValidator, TrialConfig
from yolo_postopt.study.estimators.refine import RefineEstimator
from yolo_postopt.study.estimators.refiner_training import Parameters, compute_gradient, create_examples

AUTO = Recipe.load("auto")


def compute_reference_loss(vector, batch, match_iou):
    """The loss that `refiner_training.py` describes, for autograd."""
    tensors = type(batch)(*(torch.from_numpy(column) for column in batch))
    weight_count = len(load_prior(1).weights)
    network, table = Network.from_vector(vector), vector[weight_count:].reshape(-1, 10)
    hidden = ((tensors.inputs @ network[0] + network[1]).relu() @ network[2] + network[3]).relu()
    outputs, terms = hidden @ network[4] + network[5], table[0] + table[1:][tensors.classes]
    logits = tensors.logits + outputs[:, 0] + (terms[:, :6] * tensors.terms).sum(1)
    shifts = outputs[:, [1]] * tensors.offsets[:, :4] + outputs[:, [2]] * tensors.offsets[:, 4:]
    boxes = torch.tensor([0, 0, 1, 1]) + shifts + 0.03 * (outputs[:, 3:] + terms[:, 6:])
    boxes = boxes.clamp(tensors.bounds[:, :2].repeat(1, 2), tensors.bounds[:, 2:].repeat(1, 2))
    ious = box_iou(
        boxes, torch.where(tensors.objects[:, None] >= 0, tensors.targets, torch.tensor([9, 9, 10, 10]))
    ).diagonal()
    better_ious = (ious * (tensors.objects == tensors.objects[:, None]) * (logits > logits[:, None])).amax(1)
    thresholds = torch.linspace(0.5, 0.95, 10)
    fractions = ((ious[:, None] >= thresholds) & (better_ious[:, None] < thresholds)).float().mean(1)
    is_match = ((ious >= match_iou) & (better_ious < match_iou)).float()
    is_duplicate = (ious >= match_iou) & (better_ious >= match_iou)
    targets = is_match + STATISTICS.refine_localization_weight * (fractions - is_match)
    smoothing, softplus = STATISTICS.refine_iou_smoothing, torch.nn.functional.softplus
    smooth_fractions = 2 * smoothing * (softplus((ious - 0.475) / smoothing) - softplus((ious - 0.975) / smoothing))
    losses = (
        binary_cross_entropy_with_logits(logits, targets, reduction="none")
        + STATISTICS.refine_duplicate_weight * is_duplicate * logits.sigmoid() ** 3 / 3
        - STATISTICS.refine_box_weight * is_match * smooth_fractions
        + binary_cross_entropy_with_logits(network[6][0] + network[6][1] * logits.detach(), is_match, reduction="none")
    )
    return losses @ tensors.weights


@pytest.mark.parametrize("match_iou", [0.5, 0.3])
def test_compute_gradient_matches_autograd(match_iou):
    capture, prior = create_noisy_capture(3, 20).replace_match_iou(match_iou), load_prior(1)
    capture.candidates.image_sizes[:] = 500  # so that some boxes are clipped
    detections = run_steps(capture.compile(Recipe(steps=["nms"]), Mode.VAL), capture.candidates)
    selected, features = select_boxes(detections, capture.candidates, np.ones(1), IMAGE_FRAME)
    batch = create_examples(selected, features._replace(inputs=prior.standardize(features.inputs)), capture)
    batch, parameters = batch.take(batch.objects.argsort()), Parameters.create(3, prior.weights)
    parameters.vector[:] += np.random.default_rng(0).normal(0, 0.05, len(parameters.vector))
    vector = torch.tensor(parameters.vector, requires_grad=True)
    compute_reference_loss(vector, batch, match_iou).backward()
    actual = compute_gradient(parameters, batch, match_iou, moves_boxes=True).vector
    np.testing.assert_allclose(actual, vector.grad, rtol=1e-3, atol=1e-4 * np.abs(actual).max())


def grow_labels(capture, fraction):
    boxes = capture.ground_truth.boxes
    margins = (boxes[:, 2:] - boxes[:, :2]) * np.float32(fraction)
    return replace(capture, ground_truth=capture.ground_truth.replace(boxes=boxes + np.hstack([-margins, margins])))


def test_study_learns_margin_of_labels_and_states_its_gain():
    outcome, test = run_synthetic_study(grow_labels(TUNING_CAPTURE, 0.06), trials=3), grow_labels(TEST_CAPTURE, 0.06)
    baseline, prior, tuned = (
        compute_metrics(recipe, test, outcome.objective)["map"]
        for recipe in (outcome.view_space.create_baseline(), AUTO, outcome.recipe)
    )
    assert tuned > prior + 0.05
    assert outcome.results.expected_gain["map"].value == pytest.approx(tuned - baseline, abs=0.04)


def test_fold_is_scored_by_recipe_that_was_fitted_without_it():
    def run_trial(capture):
        objective, support = create_objective(TuningConfig(), capture.names), ClassSupport.from_capture(capture)
        validator = CrossValidator(capture, objective, Recipe.load("nms"), support, 0)
        result = validator.evaluate_trial(config, exact=True)
        return validator.folds, result.all_matches, validator.export_recipe(config, result, 1)

    config, ground_truth = TrialConfig(AUTO), TUNING_CAPTURE.ground_truth
    folds, matches, recipe = run_trial(TUNING_CAPTURE)
    expected = Replay(TUNING_CAPTURE.select_images(np.flatnonzero(folds == 0)), BASELINE_VIEW_INDICES).match(recipe)
    np.testing.assert_allclose(matches.scores[folds[matches.images] == 0], expected.scores, atol=1e-5)

    shifts = np.float32(9) * (folds[ground_truth.get_image_indices()] == 0)[:, None]
    shifted = replace(TUNING_CAPTURE, ground_truth=ground_truth.replace(boxes=ground_truth.boxes + shifts))
    assert run_trial(shifted)[2].steps[1].weights == recipe.steps[1].weights


def test_study_adapts_finalists_only(monkeypatch):
    calls, fit = [], RefineEstimator.fit
    monkeypatch.setattr(RefineEstimator, "fit", lambda *values, **options: calls.append(1) or fit(*values, **options))
    outcome = run_synthetic_study(trials=40)
    assert (
        len({repr(trial.config.recipe.steps[0]) for trial in outcome.trials if trial.config.recipe.has_pretrained_step})
        > 10
    )
    assert 1 <= len(calls) <= 1 + len(outcome.trials[0].selection_scores)
