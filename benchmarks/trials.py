"""The time to evaluate one trial, compared with Ultralytics' NMS and metrics on cached network output."""

import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from timeit import timeit

import numpy as np
import torch
from common import DATASETS, capture_dataset, locate_dataset, measure_in_turn, print_table
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionValidator
from ultralytics.utils.metrics import ap_per_class

from yolo_postopt import Recipe
from yolo_postopt.evaluation.metrics.average_precision import compute_average_precision
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.integrations.ultralytics.upstream import prepare_ground_truth
from yolo_postopt.structures.model_spec import DEFAULT_IOU
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.runner import run_study

REPEAT_COUNT = 9
BASELINE_INTERVAL = 15  # trials per timing of the baseline


def create_baseline_evaluator(dataset_name):
    """Return a function that computes mAP with Ultralytics' code, from cached network output and ground truth."""
    weights, data, imgsz = locate_dataset(dataset_name)
    cached_batches = []

    class CachingValidator(DetectionValidator):
        def postprocess(self, preds):
            cached_batches.append([self, preds[0].clone()])
            return super().postprocess(preds)

        def update_metrics(self, preds, batch):
            cached_batches[-1].append(prepare_ground_truth(self, batch))
            super().update_metrics(preds, batch)

    with tempfile.TemporaryDirectory() as directory:
        YOLO(weights).val(
            data=data, imgsz=imgsz, iou=DEFAULT_IOU, validator=CachingValidator, plots=False, project=Path(directory)
        )

    @torch.inference_mode()
    def compute_map():
        rows = [
            (validator._process_batch(detections, targets)["tp"], detections["conf"], detections["cls"], targets["cls"])
            for validator, output, ground_truth in cached_batches
            for detections, targets in zip(DetectionValidator.postprocess(validator, output), ground_truth, strict=True)
        ]
        return ap_per_class(*(np.concatenate(column) for column in zip(*rows, strict=True)))[5].mean()

    return compute_map


def create_replay_evaluator(capture):
    """Return a function that computes the same AP from `capture`. The `nms` preset uses `DEFAULT_IOU` in val."""
    replay = Replay(capture, keeps_chunks=True)
    resamples = ResamplingWeights.from_capture(capture)
    recipe = Recipe.load("nms")
    return lambda: compute_average_precision(replay.match(recipe), resamples)


def run_timed_study(capture, view_space, config, evaluate_baseline):
    """Return the mean seconds of `evaluate_baseline`, and the trials. Both are interleaved, as CPU speed drifts."""
    baseline_seconds = []
    trial_indices = count()

    def time_baseline(trial):
        if next(trial_indices) % BASELINE_INTERVAL == 0:
            baseline_seconds.append(timeit(evaluate_baseline, number=1))

    trials = run_study(capture, view_space, config, on_trial=time_baseline).trials
    return np.mean(baseline_seconds), trials


def format_timings(baseline_seconds, seconds):
    return f"{1000 * baseline_seconds:.0f} / {1000 * seconds:.1f} ({baseline_seconds / seconds:.1f}x)"


def measure_dataset(dataset_name):
    capture, view_space = capture_dataset(dataset_name, ("val",))
    evaluate_baseline = create_baseline_evaluator(dataset_name)
    evaluate_replay = create_replay_evaluator(capture)
    evaluate_baseline()  # warm-up
    evaluate_replay()
    timings = [
        (timeit(evaluate_baseline, number=1), timeit(evaluate_replay, number=10) / 10) for _ in range(REPEAT_COUNT)
    ]
    row = [dataset_name, format_timings(*np.median(timings, axis=0))]
    for config in (TuningConfig(methods="nms", sampler="grid"), TuningConfig(trials=300)):
        baseline_seconds, trials = run_timed_study(capture, view_space, config, evaluate_baseline)
        row.append(format_timings(baseline_seconds, np.mean([trial.seconds for trial in trials])))
    first_seconds: dict[str, float] = {}  # a repeated configuration is a cache hit
    for trial in trials:
        first_seconds.setdefault(repr(trial.config), trial.seconds)
    return [*row, format_timings(baseline_seconds, np.mean(list(first_seconds.values())))]


def measure_scaling(dataset_name):
    capture, view_space = capture_dataset(dataset_name, ("val",))
    calls = {count: partial(run_study, capture, view_space, TuningConfig(trials=count)) for count in (None, 300, 3_000)}
    seconds = measure_in_turn(calls, round_count=2)
    return [dataset_name, *(f"{value:.1f}" for value in seconds.values()), f"{seconds[3_000] / seconds[300]:.1f}x"]


def main():
    header = ["seconds", "default", "300 trials", "3,000 trials", "ratio"]
    print_table("A study on a capture in memory", header, *map(measure_scaling, DATASETS))
    header = [
        "ms: Ultralytics / yolo-postopt",
        "hard NMS, mAP",
        "with thresholds and folds",
        "a study",
        "unique trials",
    ]
    print_table("Evaluating a trial", header, *map(measure_dataset, DATASETS))


if __name__ == "__main__":
    main()
