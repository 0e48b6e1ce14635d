"""Pretrain the prior of the `refine` step on the benchmark datasets, from a fixed seed.

python scripts/train_prior.py NUMBER

A released prior never changes. For a new one, pass the next number, and raise it in `steps/refine.py` and
`recipes/auto.yaml`.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import numpy as np
from common import capture_dataset

from yolo_postopt import Recipe
from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.overlaps import DEFAULT_MATCH_IOU
from yolo_postopt.evaluation.protocols import BoxProtocol
from yolo_postopt.inference.plan import Mode
from yolo_postopt.inference.postprocessor import run_plan, run_steps
from yolo_postopt.ops.refinement import Prior, select_boxes
from yolo_postopt.steps.refine import PRIOR_DIRECTORY, PRIOR_NMS_IOU
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.study.estimators.refiner_training import (
    Examples,
    Parameters,
    Schedule,
    compute_class_weights,
    create_examples,
    train_refiner,
)

SEED = 0
# By dataset: each model, with its arguments.
MODELS = {
    "NEU-DET": [
        ("neu-yolov8n.pt", {}), ("neu-yolo11n.pt", {}), ("neu-yolo26n.pt", {}), ("neu-yolo26n.pt", {"nms": False}),
    ],
    "BCCD": [("bccd-yolo11n.pt", {}), ("bccd-yolo11n.pt", {"imgsz": 256})],
    "COCO": [
        ("coco-yolov8n.pt", {}), ("coco-yolov8n.pt", {"imgsz": 416}), ("coco-yolo11n.pt", {}),
        ("coco-yolo11n.pt", {"imgsz": 320}),
    ],
    "hardhat": [("hardhat-yolov8n.pt", {}), ("hardhat-yolov8n.pt", {"imgsz": 320})],
    "scut-head": [("scut-head-yolo11n.pt", {}), ("scut-head-yolo11n.pt", {"imgsz": 448})],
    "dhaka-traffic": [("dhaka-traffic-yolov8n.pt", {}), ("dhaka-traffic-yolov8n.pt", {"imgsz": 448})],
    "fire": [("fire-yolo11n.pt", {}), ("fire-yolo11n.pt", {"imgsz": 288})],
    "crack-seg": [("crack-seg-yolo11n.pt", {})],
}  # fmt: skip
# The prior must follow any suppressor. Each has the fraction of the images that it runs on.
SUPPRESSORS = [
    ({"nms": {"iou": PRIOR_NMS_IOU}}, 1.0), ({"nms": {"iou": 0.7}}, 0.15), ({"nms": {"iou": 0.5}}, 0.05),
    ({"soft_nms": {"sigma": 0.5}}, 0.1), ({"wbf": {"iou": 0.7}}, 0.1),
]  # fmt: skip
# A file of results has had its NMS and a threshold, so its boxes have no candidates around them.
# Each entry has that IoU, that threshold and the fraction of the images.
FILE_SETTINGS = [(0.7, 0.001, 0.1), (0.5, 0.001, 0.05), (0.7, 0.25, 0.1)]
LABELS_PER_DATASET = 3_000  # each dataset weighs as much as this many labels
STEP_COUNT, CALIBRATION_STEP_COUNT, BATCH_SIZE = 4_000, 400, 1_024
LEARNING_RATE, TERM_LEARNING_RATE, RIDGE, TERM_RIDGE = 0.005, 0.03, 20.0, 3.0
MIN_DEVIATION = 0.5


def generate_inputs(capture: Capture, rng: np.random.Generator) -> Iterator[tuple[Capture, dict]]:
    """Yield samples of `capture`, each with the step that precedes the refiner."""

    def sample_images(fraction: float) -> Capture:
        return capture.select_images(np.flatnonzero(rng.random(len(capture)) < fraction))

    for step, fraction in SUPPRESSORS:
        yield sample_images(fraction), step
    for iou, conf, fraction in FILE_SETTINGS:
        sample = sample_images(fraction)
        plan = sample.compile(Recipe(steps=[{"nms": {"iou": iou}}], conf=conf), Mode.PREDICT)
        candidates = Candidates.from_detections(run_plan(plan, sample.candidates), sample.candidates.image_sizes)
        yield replace(sample, candidates=candidates), SUPPRESSORS[0][0]


def collect_examples(capture: Capture, size_frame: tuple, rng: np.random.Generator) -> Examples:
    """Return the examples of one model, with weights that sum to 1 over its labels."""
    capture, parts, first_image = replace(capture, protocol=BoxProtocol()), [], 0
    for sample, step in generate_inputs(capture, rng):
        detections = run_steps(sample.compile(Recipe(steps=[step]), Mode.VAL), sample.candidates)
        parts.append(
            create_examples(*select_boxes(detections, sample.candidates, np.ones(1), size_frame), sample, first_image)
        )
        first_image += len(sample)
    examples, label_counts = (
        Examples.concatenate(parts),
        np.bincount(capture.ground_truth.classes, minlength=len(capture.names)),
    )
    weights = examples.weights * compute_class_weights(label_counts)[examples.classes] / np.float32(label_counts.sum())
    return examples._replace(weights=weights)


def load_examples() -> list[tuple[str, Examples]]:
    """Return the examples of each model, with the name of its dataset."""
    results = []
    for dataset_name, models in MODELS.items():
        for weights_name, arguments in models:
            capture, view_space = capture_dataset(dataset_name, weights_names=[weights_name], arguments=arguments)
            size_frame = view_space.template.input_config.get_size_frame()
            results.append((dataset_name, collect_examples(capture, size_frame, np.random.default_rng(SEED))))
    return results


def train_prior(all_examples: Sequence[tuple[str, Examples]], seed: int = SEED) -> Prior:
    """Each class of each model has its own terms, which take up what is particular to it, and are then dropped."""
    model_counts, parts, class_count = Counter(name for name, _ in all_examples), [], 0
    for index, (name, part) in enumerate(all_examples):
        objects = np.where(part.objects >= 0, part.objects + (index << 56), -1)
        weights = part.weights * np.float32(LABELS_PER_DATASET / model_counts[name])
        parts.append(part._replace(classes=part.classes + class_count, objects=objects, weights=weights))
        class_count += part.classes.max() + 1
    examples, parameters = Examples.concatenate(parts), Parameters.create(class_count)
    prior = Prior(parameters.weights, examples.inputs.mean(axis=0), examples.inputs.std(axis=0).clip(MIN_DEVIATION))
    examples, rng = examples._replace(inputs=prior.standardize(examples.inputs)), np.random.default_rng(seed)
    for weights in (parameters.network.first_weights, parameters.network.second_weights):
        weights[:] = rng.normal(0, len(weights) ** -0.5, weights.shape)
    parameters.network.calibration[1] = 1

    rates, ridges = (
        Parameters.create(class_count, *values) for values in ((LEARNING_RATE, TERM_LEARNING_RATE), (RIDGE, TERM_RIDGE))
    )
    # A constant movement of the edges reflects how one dataset was labeled, so only the class terms may have it.
    rates.shared_terms[:] = rates.network.output_weights[:, 3:] = rates.network.output_bias[3:] = 0
    ridges.network.output_bias[:] = ridges.network.calibration[:] = 0
    schedule = Schedule(STEP_COUNT, BATCH_SIZE, rates, ridges, Parameters.create(class_count))
    train_refiner(parameters, examples, schedule, DEFAULT_MATCH_IOU, moves_boxes=True, seed=seed)

    parameters.class_terms[:] = rates.vector[:] = 0
    rates.network.calibration[:] = LEARNING_RATE
    schedule = schedule._replace(step_count=CALIBRATION_STEP_COUNT)
    train_refiner(parameters, examples, schedule, DEFAULT_MATCH_IOU, moves_boxes=True, seed=seed)
    return prior


def save_prior(prior: Prior, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        np.savez(file, **prior._asdict())


if __name__ == "__main__":
    (number,) = sys.argv[1:]
    save_prior(train_prior(load_examples()), PRIOR_DIRECTORY / f"{int(number)}.npz")
