"""The adaptation of `refine`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.scenes import create_noisy_capture
from helpers.synthetic_study import TEST_CAPTURE, TUNING_CAPTURE, compute_metrics, run_synthetic_study
from torch.nn.functional import binary_cross_entropy_with_logits, softplus
from torchvision.ops import box_iou

from yolo_postopt import Recipe
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.plan import Mode
from yolo_postopt.inference.postprocessor import run_steps
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.objectives.support import ClassSupport
from yolo_postopt.ops.network import Network
from yolo_postopt.ops.refinement import select_boxes
from yolo_postopt.steps.refine import load_prior
from yolo_postopt.structures.model_spec import IMAGE_FRAME
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.cross_validation import CrossValidator, TrialConfig
from yolo_postopt.study.estimators.base import EstimatorTags, get_recipe_tags
from yolo_postopt.study.estimators.refine import RefineEstimator
from yolo_postopt.study.estimators.refiner_training import Parameters, compute_gradient, create_examples

AUTO = Recipe.load("auto")


def run_torch_network(network, term_table, batch):
    """Return the logits, and the moved and clipped boxes."""
    hidden = (batch.inputs @ network.first_weights + network.first_bias).relu()
    hidden = (hidden @ network.second_weights + network.second_bias).relu()
    outputs = hidden @ network.output_weights + network.output_bias
    terms = term_table[0] + term_table[1:][batch.classes]
    logits = batch.logits + outputs[:, 0] + (terms[:, :6] * batch.terms).sum(1)
    shifts = outputs[:, [1]] * batch.offsets[:, :4] + outputs[:, [2]] * batch.offsets[:, 4:]
    boxes = torch.tensor([0, 0, 1, 1]) + shifts + 0.03 * (outputs[:, 3:] + terms[:, 6:])
    return logits, boxes.clamp(batch.bounds[:, :2].repeat(1, 2), batch.bounds[:, 2:].repeat(1, 2))


def compute_torch_loss(vector, examples, match_iou):
    """Return the loss that `refiner_training.py` describes, for autograd."""
    batch = type(examples)(*(torch.from_numpy(column) for column in examples))
    network = Network.from_vector(vector)
    term_table = vector[len(load_prior(1).weights) :].reshape(-1, 10)
    logits, boxes = run_torch_network(network, term_table, batch)

    distant_box = torch.tensor([9, 9, 10, 10])
    ious = box_iou(boxes, torch.where(batch.objects[:, None] >= 0, batch.targets, distant_box)).diagonal()
    is_better = (batch.objects == batch.objects[:, None]) & (logits > logits[:, None])
    better_ious = torch.where(is_better, ious, 0.0).amax(1)
    thresholds = torch.linspace(0.5, 0.95, 10)
    fractions = ((ious[:, None] >= thresholds) & (better_ious[:, None] < thresholds)).float().mean(1)
    is_match = (ious >= match_iou) & (better_ious < match_iou)
    is_duplicate = (ious >= match_iou) & (better_ious >= match_iou)
    outcomes = is_match.float()
    targets = outcomes + STATISTICS.refine_localization_weight * (fractions - outcomes)
    smoothing = STATISTICS.refine_iou_smoothing
    smooth_fractions = 2 * smoothing * (softplus((ious - 0.475) / smoothing) - softplus((ious - 0.975) / smoothing))
    calibrated_logits = network.calibration[0] + network.calibration[1] * logits.detach()
    losses = (
        binary_cross_entropy_with_logits(logits, targets, reduction="none")
        + STATISTICS.refine_duplicate_weight * torch.where(is_duplicate, logits.sigmoid() ** 3 / 3, 0.0)
        - STATISTICS.refine_box_weight * torch.where(is_match, smooth_fractions, 0.0)
        + binary_cross_entropy_with_logits(calibrated_logits, outcomes, reduction="none")
    )
    return losses @ batch.weights


@pytest.mark.parametrize("match_iou", [0.5, 0.3])
def test_compute_gradient_matches_autograd(match_iou):
    capture = create_noisy_capture(3, 20).replace_match_iou(match_iou)
    prior = load_prior(1)
    capture.candidates.image_sizes[:] = 500  # so that some boxes are clipped
    detections = run_steps(capture.compile(Recipe(steps=["nms"]), Mode.VAL), capture.candidates)
    selected, features = select_boxes(detections, capture.candidates, np.ones(1), IMAGE_FRAME)
    batch = create_examples(selected, features._replace(inputs=prior.standardize(features.inputs)), capture)
    batch = batch.take(batch.objects.argsort())
    parameters = Parameters.create(3, weights=prior.weights)
    parameters.vector[:] += np.random.default_rng(0).normal(0, 0.05, len(parameters.vector))
    vector = torch.tensor(parameters.vector, requires_grad=True)
    compute_torch_loss(vector, batch, match_iou).backward()
    actual = compute_gradient(parameters, batch, match_iou, moves_boxes=True).vector
    np.testing.assert_allclose(actual, vector.grad, rtol=1e-3, atol=1e-4 * np.abs(actual).max())


def enlarge_labels(capture, fraction):
    boxes = capture.ground_truth.boxes
    margins = (boxes[:, 2:] - boxes[:, :2]) * np.float32(fraction)
    return replace(capture, ground_truth=capture.ground_truth.replace(boxes=boxes + np.hstack([-margins, margins])))


def test_study_learns_margin_of_labels_and_states_its_gain():
    outcome = run_synthetic_study(enlarge_labels(TUNING_CAPTURE, 0.06), trials=3)
    test_capture = enlarge_labels(TEST_CAPTURE, 0.06)
    baseline, prior, tuned = (
        compute_metrics(recipe, test_capture, outcome.objective)["map"]
        for recipe in (outcome.view_space.create_baseline(), AUTO, outcome.recipe)
    )
    assert tuned > prior + 0.05
    assert outcome.results.expected_gain["map"].value == pytest.approx(tuned - baseline, abs=0.04)


def test_fold_is_scored_by_recipe_that_was_fitted_without_it():
    def run_trial(capture):
        objective = create_objective(TuningConfig(), capture.names)
        support = ClassSupport.from_capture(capture)
        validator = CrossValidator(
            capture=capture, objective=objective, baseline=Recipe.load("nms"), support=support, seed=0
        )
        result = validator.evaluate_trial(config, exact=True)
        return validator.folds, result.all_matches, validator.export_recipe(config, result, 1)

    config = TrialConfig(AUTO)
    folds, matches, recipe = run_trial(TUNING_CAPTURE)
    expected = Replay(TUNING_CAPTURE.select_images(np.flatnonzero(folds == 0)), BASELINE_VIEW_INDICES).match(recipe)
    np.testing.assert_allclose(matches.scores[folds[matches.images] == 0], expected.scores, atol=1e-5)

    ground_truth = TUNING_CAPTURE.ground_truth
    boxes = ground_truth.boxes.copy()
    boxes[folds[ground_truth.get_image_indices()] == 0] += 9
    _, _, shifted_recipe = run_trial(replace(TUNING_CAPTURE, ground_truth=ground_truth.replace(boxes=boxes)))
    assert shifted_recipe.steps[1].weights == recipe.steps[1].weights


def test_get_recipe_tags_are_set_by_refine_only():
    assert get_recipe_tags(AUTO) == RefineEstimator.tags
    assert get_recipe_tags(Recipe(steps=["nms"])) == EstimatorTags()


def test_study_adapts_finalists_only(monkeypatch):
    fitted_steps = []
    original_fit = RefineEstimator.fit

    def record_fit(estimator, step, *arguments, **options):
        fitted_steps.append(step)
        return original_fit(estimator, step, *arguments, **options)

    monkeypatch.setattr(RefineEstimator, "fit", record_fit)
    outcome = run_synthetic_study(trials=40)
    recipes = [trial.config.recipe for trial in outcome.trials]
    first_steps = {repr(recipe.steps[0]) for recipe in recipes if get_recipe_tags(recipe).defers_fit}
    assert len(first_steps) > 10
    assert 1 <= len(fitted_steps) <= 1 + len(outcome.trials[0].selection_scores)
