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
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import numpy as np
from backgrounds import GENERATORS, IMAGE_COUNT, capture_backgrounds
from common import capture_dataset
from scipy.special import expit, logit

from yolo_postopt import Recipe
from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.protocols.tasks import BoxProtocol
from yolo_postopt.inference.plan import Mode
from yolo_postopt.inference.postprocessor import run_plan, run_steps
from yolo_postopt.ops.refinement import Prior, select_boxes
from yolo_postopt.recipe.counting import DEFAULT_MATCH_IOU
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
    "aquarium": [("aquarium-yolo26n.pt", {}), ("aquarium-yolo26n.pt", {"imgsz": 480})],
    "construction-ppe": [("construction-ppe-yolov8n.pt", {}), ("construction-ppe-yolov8n.pt", {"imgsz": 480})],
    "person-vehicle": [("person-vehicle-yolo26n.pt", {}), ("person-vehicle-yolo26n.pt", {"imgsz": 480})],
}  # fmt: skip
# The prior must follow any suppressor. Each has the fraction of the images that it runs on.
SUPPRESSORS = [
    ({"nms": {"iou": PRIOR_NMS_IOU}}, 1.0), ({"nms": {"iou": 0.7}}, 0.15), ({"nms": {"iou": 0.5}}, 0.05),
    ({"soft_nms": {"sigma": 0.5}}, 0.1), ({"wbf": {"iou": 0.7}}, 0.1),
]  # fmt: skip
# A file of results has had its NMS and a threshold, so its boxes have no candidates around them.
# Each entry has that IoU, that threshold and the fraction of the images.
FILE_SETTINGS = [(0.7, 0.001, 0.1), (0.5, 0.001, 0.05), (0.7, 0.25, 0.1)]
# Some models score up to 0.999. To imitate them, the logits above this are stretched, in this fraction of the images.
STRETCHED_LOGIT = 0.5
STRETCH_FACTOR = 4.0
STRETCHED_FRACTION = 0.05
BACKGROUND_FRACTION = 0.1  # each kind of background weighs as much as this fraction of a dataset's images
# These datasets also run with random sets of views. Each entry has the steps and the fraction of the weight.
MULTI_VIEW_DATASETS = ("NEU-DET", "BCCD", "fire", "hardhat", "aquarium")
MULTI_VIEW_STEPS = [
    ([{"nms": {"iou": PRIOR_NMS_IOU}}], 0.5),
    ([{"nms": {"iou": 0.75}}, {"vote": {"iou": 0.775, "score": "source_mean"}}], 0.5),
]
VIEW_COUNTS = (2, 3, 3, 4)
VIEW_SET_COUNT = 12
LABELS_PER_DATASET = 3_000  # each dataset weighs as much as this many labels
STEP_COUNT = 4_000
CALIBRATION_STEP_COUNT = 400
BATCH_SIZE = 1_024
LEARNING_RATE = 0.005
TERM_LEARNING_RATE = 0.03
RIDGE = 40.0
TERM_RIDGE = 3.0
MIN_DEVIATION = 0.5
# The box's rank in its class, the sum of its class's scores, and the image's best score. With these inputs, the network
# learns that the first box of an image is a true positive and that the last ones of a crowd are not.
IGNORED_FEATURES = [11, 19, 20]
# This slope keeps nearly all of the gain in mAP, and lifts few boxes over the threshold.
LIFT_SLOPE = 0.8
CONF = 0.26


class Sample(NamedTuple):
    """Images, the steps that precede the refiner on them, and the weight of each image."""

    capture: Capture
    steps: list[dict]
    weight: float = 1.0


def stretch_scores(capture: Capture) -> Capture:
    detections = capture.candidates.detections
    logits = logit(detections.scores)
    scores = expit(logits + (STRETCH_FACTOR - 1) * (logits - STRETCHED_LOGIT).clip(0))
    return replace(capture, candidates=capture.candidates.replace_detections(detections.replace(scores=scores)))


def generate_single_view_samples(capture: Capture, rng: np.random.Generator) -> Iterator[Sample]:
    def sample_images(fraction: float) -> Capture:
        return capture.select_images(np.flatnonzero(rng.random(len(capture)) < fraction))

    default_step = SUPPRESSORS[0][0]
    for step, fraction in SUPPRESSORS:
        yield Sample(sample_images(fraction), [step])
    for iou, conf, fraction in FILE_SETTINGS:
        sample = sample_images(fraction)
        plan = sample.compile(Recipe(steps=[{"nms": {"iou": iou}}], conf=conf), Mode.PREDICT)
        candidates = Candidates.from_detections(run_plan(plan, sample.candidates), sample.candidates.image_sizes)
        yield Sample(replace(sample, candidates=candidates), [default_step])
    yield Sample(stretch_scores(sample_images(STRETCHED_FRACTION)), [default_step])


def generate_dataset_samples(dataset_name: str, image_count: int, rng: np.random.Generator) -> Iterator[Sample]:
    """Yield the backgrounds and the views of the dataset's first model, weighted against its `image_count` images."""
    for kind in GENERATORS:
        backgrounds = capture_backgrounds(dataset_name, kind, "val")
        yield Sample(backgrounds, [SUPPRESSORS[0][0]], BACKGROUND_FRACTION * image_count / IMAGE_COUNT)
    if dataset_name not in MULTI_VIEW_DATASETS:
        return
    capture = capture_dataset(dataset_name, ["val"], passes=max(VIEW_COUNTS))[0]
    for steps, fraction in MULTI_VIEW_STEPS:
        for images in np.array_split(rng.permutation(len(capture)), VIEW_SET_COUNT):
            view_indices = rng.choice(capture.candidates.view_count, rng.choice(VIEW_COUNTS), replace=False).tolist()
            sample = capture.select_images(np.sort(images)).select_views(view_indices)
            yield Sample(sample, steps, fraction * image_count / len(capture))


def collect_examples(samples: Sequence[Sample], label_counts: np.ndarray, size_frame: tuple) -> Examples:
    """Return the examples of one model, with weights that sum to 1 over its labels."""
    parts = []
    first_image = 0
    for capture, steps, weight in samples:
        plan = capture.compile(Recipe(steps=steps, views=[{}] * capture.candidates.view_count), Mode.VAL)
        boxes = select_boxes(run_steps(plan, capture.candidates), capture.candidates, plan.view_weights, size_frame)
        examples = create_examples(*boxes, capture, first_image)
        parts.append(examples._replace(weights=examples.weights * np.float32(weight)))
        first_image += len(capture)
    examples = Examples.concatenate(parts)
    weights = examples.weights * compute_class_weights(label_counts)[examples.classes] / np.float32(label_counts.sum())
    return examples._replace(weights=weights)


def load_examples() -> list[tuple[str, Examples]]:
    """Return the examples of each model, with the name of its dataset."""
    results = []
    for dataset_name, models in MODELS.items():
        for index, (weights_name, arguments) in enumerate(models):
            capture, view_space = capture_dataset(dataset_name, weights_names=[weights_name], arguments=arguments)
            rng = np.random.default_rng(SEED)
            samples = list(generate_single_view_samples(replace(capture, protocol=BoxProtocol()), rng))
            if index == 0:
                samples += generate_dataset_samples(dataset_name, len(capture), rng)
            label_counts = np.bincount(capture.ground_truth.classes, minlength=len(capture.names))
            size_frame = view_space.template.input_config.get_size_frame()
            results.append((dataset_name, collect_examples(samples, label_counts, size_frame)))
    return results


def train_prior(all_examples: Sequence[tuple[str, Examples]], seed: int = SEED) -> Prior:
    """Each class of each model has its own terms, which take up what is particular to it, and are then dropped."""
    model_counts = Counter(name for name, _ in all_examples)
    parts = []
    class_count = 0
    for index, (name, part) in enumerate(all_examples):
        objects = np.where(part.objects >= 0, part.objects + (index << 56), -1)
        weights = part.weights * np.float32(LABELS_PER_DATASET / model_counts[name])
        parts.append(part._replace(classes=part.classes + class_count, objects=objects, weights=weights))
        class_count += part.classes.max() + 1
    examples = Examples.concatenate(parts)
    parameters = Parameters.create(class_count)
    deviation = examples.inputs.std(axis=0).clip(MIN_DEVIATION)
    prior = Prior(parameters.weights, examples.inputs.mean(axis=0), deviation, lift_slope=LIFT_SLOPE, conf=CONF)
    prior.deviation[IGNORED_FEATURES] = np.inf
    examples = examples._replace(inputs=prior.standardize(examples.inputs))
    rng = np.random.default_rng(seed)
    for weights in (parameters.network.first_weights, parameters.network.second_weights):
        weights[:] = rng.normal(0, len(weights) ** -0.5, weights.shape)
    parameters.network.calibration[1] = 1

    rates = Parameters.create(class_count, LEARNING_RATE, TERM_LEARNING_RATE)
    ridges = Parameters.create(class_count, RIDGE, TERM_RIDGE)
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
