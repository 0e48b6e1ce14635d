"""Collecting all diagnostics of a study, on a sample of a large capture."""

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


@dataclass(frozen=True, kw_only=True)
class Diagnostics:
    """The analyses that the report shows.

    Attributes:
        sample: The images that the error analyses and the sweeps are computed on.
        error_reductions: For each image of `sample`, the baseline's number of errors minus the tuned recipe's.
    """

    sample: Capture
    baseline_errors: ErrorAnalysis
    tuned_errors: ErrorAnalysis
    error_reductions: np.ndarray
    size_recalls: list[SizeRecall]
    sweeps: Sweeps
    methods: list[MethodResult]
    importances: dict[str, float]


def _sample_images(outcome: StudyOutcome, seed: int) -> Capture:
    """Return a random sample of the study's images that stays within `MAX_IMAGES` and `MAX_CANDIDATES`."""
    capture = outcome.capture
    order = np.random.default_rng(seed).permutation(len(capture))[:MAX_IMAGES]
    candidate_counts = np.diff(capture.candidates.detections.offsets)[order]
    totals_per_view = candidate_counts.cumsum() / capture.candidates.view_count
    cost = len(outcome.view_indices) * (_ROTATED_COST if capture.ground_truth.is_rotated else 1)
    image_count = max(int(totals_per_view.searchsorted(MAX_CANDIDATES / cost)), _MIN_IMAGES)
    if image_count >= len(capture):
        return capture
    return capture.select_images(np.sort(order[:image_count]))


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
