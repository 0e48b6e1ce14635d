"""How often a constraint that a study declares met holds on the remaining images, and what its margin costs.

python benchmarks/guarantees.py [images] [default] [copies] [classes] [simulation] [DATASET ...] [SPLIT_COUNT]
"""

import sys
import tempfile
from itertools import chain, cycle, product
from pathlib import Path

import numpy as np
from common import (
    ALL_DATASETS,
    capture_dataset,
    capture_models,
    compute_metrics,
    generate_splits,
    locate_dataset,
    parse_count_argument,
    print_table,
    run_holdout_studies,
    select_arguments,
)
from priors import exclude_from_prior
from safety import COPY_COUNT, SCENE_COUNT, write_copies

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.evaluation.metrics.counts import ConfusionCounts
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.inference.plan import Mode
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.certification import CURVES, get_significance, simulate_certification

DEFAULT_DATASETS = ("NEU-DET", "BCCD", "hardhat", "fire")
SPLIT_COUNT = parse_count_argument(100)
TRIAL_COUNT = 12
MAX_IMAGE_COUNT = 300
CLASS_SPLIT_COUNT = 30
DRAW_COUNT = 4_000
COPIES_TARGET_RATIO = 0.6  # 12 scenes can prove little


def get_box_precision(metrics):
    """An objective under which a constraint per image binds, although the sets have no background images."""
    return metrics["precision"]


def list_cases(capture, baseline, ratio=1.0):
    """Return options by name. The targets are `ratio` times what stock NMS reaches, rounded down to 0.05."""
    matches = Replay(capture, BASELINE_VIEW_INDICES).evaluate(baseline).thresholded_matches
    counts = ConfusionCounts.from_matches(matches, ResamplingWeights.from_capture(capture))
    metrics = counts.compute_metrics()
    class_recalls = counts.compute_class_metrics()["recall"][0]

    def get_target(value):
        return float(np.floor(ratio * value * 20) / 20)

    recall = metrics["recall"][0]
    precision = metrics["precision"][0]
    class_id = np.argsort(-counts.ground_truth[0])[:2][-1]  # the second most frequent class, if there are several
    per_class = {capture.names[class_id]: get_target(class_recalls[class_id] - 0.1)}
    return {
        "recall": {"objective": "precision", "min_recall": get_target(recall)},
        "precision": {"objective": "recall", "min_precision": get_target(precision)},
        "one class": {"objective": "precision", "min_recall": per_class},
        "two at once": {
            "objective": "precision",
            "min_recall": get_target(recall - 0.1),
            "min_precision": get_target(precision - 0.1),
        },
        "per image": {"objective": get_box_precision, "min_recall": get_target(0.9001), "level": "image"},
    }


def compute_hindsight_value(recipe, capture, constraint):
    """Return the best value of the other metric under one threshold that meets the constraint on `capture` itself."""
    matches = Replay(capture, BASELINE_VIEW_INDICES).match(recipe, Mode.PREDICT_CURVE).select_thresholdable()
    classes = capture.counted_ground_truth.classes
    if constraint.class_id is not None:
        matches = matches.take(matches.classes == constraint.class_id)
        classes = classes[classes == constraint.class_id]
    true_positives = matches.is_true_positive.cumsum()
    curves = {"recall": true_positives / len(classes), "precision": true_positives / np.arange(1, len(matches) + 1)}
    is_met = curves[constraint.metric] >= constraint.target
    other_metric = "precision" if constraint.metric == "recall" else "recall"
    return curves[other_metric][is_met].max() if is_met.any() else np.nan


def are_constraints_reached(outcome, holdout):
    matches = Replay(holdout, outcome.view_indices).evaluate(outcome.recipe).thresholded_matches
    resamples = ResamplingWeights.from_capture(holdout)
    results = outcome.objective.constraints.test_on_new_images(matches, resamples, holdout.names)
    return all(result.is_reached for result in results)


def run_case(tuning, view_space, holdout, options):
    """Return whether all constraints hold, and the points lost to hindsight; None unless they are declared met."""
    outcome = run_study(tuning, view_space, TuningConfig(trials=TRIAL_COUNT, **options))
    if outcome.results.verdict == "infeasible":
        return None
    matches = Replay(holdout, outcome.view_indices).evaluate(outcome.recipe).thresholded_matches
    resamples = ResamplingWeights.from_capture(holdout)
    constraints = outcome.objective.constraints
    holds = are_constraints_reached(outcome, holdout)
    first = constraints.items[0]
    if constraints.level == "image":
        return holds, np.nan, np.nan
    counts = ConfusionCounts.from_matches(matches, resamples)
    name = options["objective"]
    is_pooled = first.class_id is None
    value = counts.compute_metrics()[name][0] if is_pooled else counts.compute_class_metrics()[name][0, first.class_id]
    recipes = outcome.recipe, view_space.create_baseline()
    return holds, *(100 * (compute_hindsight_value(recipe, holdout, first) - value) for recipe in recipes)


def print_results(title, cases, runs_by_case):
    rows = [["", "constraints", f"met of {SPLIT_COUNT}", "hold", "lost to hindsight", "to stock with hindsight"]]
    for name, options in cases.items():
        runs = np.array([run for run in runs_by_case[name] if run], float).reshape(-1, 3)
        losses = (column[~np.isnan(column)] for column in runs[:, 1:].T)
        constraints = " ".join(f"{key}={value}" for key, value in options.items() if key.startswith("min_"))
        cells = (f"{column.mean():.1f}" if len(column) else "" for column in losses)
        rows.append([name, constraints, len(runs), int(runs[:, 0].sum()), *cells])
    print_table(title, *rows)


def measure_images(dataset_name):
    capture, view_space = capture_dataset(dataset_name)
    cases = list_cases(capture, view_space.create_baseline())
    image_count = min(len(capture) // 2, MAX_IMAGE_COUNT)
    runs_by_case = {name: [] for name in cases}
    for tuning, holdout in generate_splits(capture, SPLIT_COUNT, image_count):
        for name, options in cases.items():
            runs_by_case[name].append(run_case(tuning, view_space, holdout, options))
    print_results(f"{dataset_name}, tuned on {image_count} images", cases, runs_by_case)


def measure_default_studies(dataset_name):
    """Run one study of the default length per split. The splits take turns with the cases that count boxes."""
    capture, view_space = capture_dataset(dataset_name)
    cases = list_cases(capture, view_space.create_baseline())
    del cases["per image"]
    records = {name: [] for name in cases}
    for (tuning, holdout), name in zip(generate_splits(capture, SPLIT_COUNT), cycle(cases)):
        outcome = run_study(tuning, view_space, TuningConfig(**cases[name]))
        expected = outcome.results.expected["objective"]
        actual = compute_metrics(outcome.recipe, holdout, outcome.view_indices, outcome.objective)["objective"]
        is_met = outcome.results.verdict != "infeasible"
        records[name].append(
            (
                is_met,
                is_met and are_constraints_reached(outcome, holdout),
                expected.low <= actual <= expected.high,
                100 * (expected.value - actual),
                100 * (expected.high - expected.low),
            )
        )
    records["all"] = list(chain.from_iterable(records.values()))
    rows = [["", "studies", "met", "hold", "covered", "expected minus actual", "width"]]
    for name, items in records.items():
        columns = np.reshape(items, (-1, 5)).T
        means = (f"{column.mean():.1f}" for column in columns[3:])
        rows.append([name, len(items), *columns[:3].sum(axis=1).astype(int), *means])
    print_table(f"{dataset_name}, studies of the default length on {len(tuning)} images", *rows)


def measure_copies(dataset_name):
    capture, view_space = capture_dataset(dataset_name)
    weights, _, imgsz = locate_dataset(dataset_name)
    cases = list_cases(capture, view_space.create_baseline(), COPIES_TARGET_RATIO)
    runs_by_case = {name: [] for name in cases}
    for rng in map(np.random.default_rng, range(SPLIT_COUNT)):
        copied_images, holdout_images = np.split(rng.permutation(len(capture)), [SCENE_COUNT])
        with tempfile.TemporaryDirectory() as directory:
            data = write_copies([capture.files[image] for image in copied_images], capture.names, Path(directory), rng)
            copies, view_space = capture_models([weights], data, TuningConfig(pad=0), {"imgsz": imgsz})
        holdout = capture.select_images(np.sort(holdout_images))
        for name, options in cases.items():
            runs_by_case[name].append(run_case(copies, view_space, holdout, options))
    print_results(f"{dataset_name}, tuned on {SCENE_COUNT} scenes in {COPY_COUNT} copies", cases, runs_by_case)


def measure_class_intervals(dataset_name):
    """Compare each class's `expected` metrics with those on the other half, for classes with 10 labels in each."""
    capture, view_space = capture_dataset(dataset_name)
    records = {name: [] for name in ("recall", "precision", "f1", "map")}
    for run in run_holdout_studies(capture, view_space, CLASS_SPLIT_COUNT, trials=TRIAL_COUNT):
        resamples = ResamplingWeights.from_capture(run.holdout)
        evaluation = Replay(run.holdout, run.outcome.view_indices).evaluate(run.outcome.recipe)
        metrics = ResampledMetrics(evaluation, resamples).compute_class_metrics()
        for row, name in product(run.outcome.results.classes, records):
            if min(row.ground_truth_count, resamples.ground_truth_counts[0, row.id]) >= 10:
                estimate = row.expected[name]
                actual = metrics[name][0, row.id]
                records[name].append((estimate.value - actual, estimate.low <= actual <= estimate.high))
    rows = [[name, *(f"{100 * mean:.1f}" for mean in np.mean(items, axis=0))] for name, items in records.items()]
    print_table(f"{dataset_name}, figures per class", ["", "expected minus actual", "covered, %"], *rows)


def measure_false_certification():
    rows = [["", "significance, %", "certified, %", "falsely, %"]]
    for name, curve in CURVES.items():
        counts = simulate_certification(*curve, DRAW_COUNT)
        fractions = get_significance(curve[0]), *(count / DRAW_COUNT for count in counts)
        rows.append([name, *(f"{100 * fraction:.2f}" for fraction in fractions)])
    print_table(f"{DRAW_COUNT:,} simulated studies of 1,000 independent boxes", *rows)


MODES = {
    "images": measure_images,
    "default": measure_default_studies,
    "copies": measure_copies,
    "classes": measure_class_intervals,
}

if __name__ == "__main__":
    modes = select_arguments([*MODES, "simulation"]) or [*MODES, "simulation"]
    if "simulation" in modes:
        measure_false_certification()
    dataset_modes = [mode for mode in modes if mode in MODES]
    for mode in dataset_modes:
        for dataset_name in select_arguments(ALL_DATASETS) or DEFAULT_DATASETS:
            exclude_from_prior(dataset_name)
            MODES[mode](dataset_name)
