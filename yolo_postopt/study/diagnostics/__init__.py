"""What the report shows beyond `results.json`. All of it is computed here, and the report only formats it."""

from dataclasses import dataclass

import numpy as np

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.error_analysis import ErrorAnalysis
from yolo_postopt.study.diagnostics.sizes import SizeRecall, compute_size_recalls
from yolo_postopt.study.diagnostics.sweeps import Sweeps, compute_sweeps
from yolo_postopt.study.diagnostics.trials import MethodResult, compute_importances, list_best_by_method
from yolo_postopt.study.runner import StudyOutcome

# Recipes are replayed about twenty times, so a larger capture is sampled.
MAX_IMAGES = 2_000
MAX_CANDIDATES = 500_000  # in the recipe's views together
_ROTATED_COST = 6  # overlaps of oriented boxes take several times as long
_MIN_IMAGES = 20


@dataclass(frozen=True)
class Diagnostics:
    """`sample` holds the images that the error analyses and the sweeps are computed on."""

    sample: Capture
    baseline_errors: ErrorAnalysis
    tuned_errors: ErrorAnalysis
    error_reductions: np.ndarray  # per image
    size_recalls: list[SizeRecall]
    sweeps: Sweeps
    methods: list[MethodResult]
    importances: dict[str, float]


def _sample_images(outcome: StudyOutcome, seed: int) -> Capture:
    capture = outcome.capture
    order = np.random.default_rng(seed).permutation(len(capture))[:MAX_IMAGES]
    totals = np.diff(capture.candidates.detections.offsets)[order].cumsum() / capture.candidates.view_count
    cost = len(outcome.view_indices) * (_ROTATED_COST if capture.ground_truth.is_rotated else 1)
    count = max(int(totals.searchsorted(MAX_CANDIDATES / cost)), _MIN_IMAGES)
    return capture if count >= len(capture) else capture.select_images(np.sort(order[:count]))


def compute_diagnostics(outcome: StudyOutcome, seed: int) -> Diagnostics:
    sample = _sample_images(outcome, seed)
    baseline = ErrorAnalysis.from_recipe(outcome.view_space.create_baseline(), sample, BASELINE_VIEW_INDICES)
    tuned = ErrorAnalysis.from_recipe(outcome.recipe, sample, outcome.view_indices)
    return Diagnostics(
        sample=sample,
        baseline_errors=baseline,
        tuned_errors=tuned,
        error_reductions=baseline.count_by_image() - tuned.count_by_image(),
        size_recalls=compute_size_recalls(baseline, tuned, sample.candidates.image_sizes),
        sweeps=compute_sweeps(outcome, sample),
        methods=list_best_by_method(outcome, sample),
        importances=compute_importances(outcome.trials),
    )
