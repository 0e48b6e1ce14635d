"""Images without any object of a model's classes: those of unrelated datasets, and label-free crops of its own."""

from dataclasses import replace
from itertools import product

import cv2
import numpy as np
from common import capture_dataset, locate_dataset

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.inference.decoding import OUTPUT_FIELDS, decode_outputs
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner
from yolo_postopt.sources.cache import load_or_create_capture
from yolo_postopt.sources.model import ModelSource
from yolo_postopt.structures.candidates import CandidateFilter
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_MIN_SCORE
from yolo_postopt.study.config import TuningConfig

IMAGE_COUNT = 120
BATCH_SIZE = 8
MIN_CROP_FRACTION = 0.15
CROP_GRID_SIZE = 10
_VEHICLES = ("bicycle", "car", "motorcycle", "bus", "train", "truck")
# By dataset: the unrelated datasets, and the classes for which an image of those is left out.
UNRELATED_DATASETS = {
    "NEU-DET": (("BCCD", "COCO"), ()),
    "BCCD": (("NEU-DET", "COCO"), ()),
    "COCO": (("NEU-DET", "BCCD", "crack-seg"), ()),
    "hardhat": (("COCO", "aquarium"), ("person",)),
    "scut-head": (("COCO", "aquarium"), ("person",)),
    "dhaka-traffic": (("COCO", "aquarium"), _VEHICLES),
    "fire": (("COCO",), ()),
    "crack-seg": (("COCO", "BCCD"), ()),
    "aquarium": (("COCO", "dhaka-traffic"), ("bird",)),
    "construction-ppe": (("COCO", "aquarium"), ("person", *_VEHICLES)),
    "person-vehicle": (("COCO", "aquarium"), ("person", *_VEHICLES)),
}


def generate_unrelated_images(dataset_name, split):
    dataset_names, excluded_classes = UNRELATED_DATASETS[dataset_name]
    for name in dataset_names:
        capture = capture_dataset(name, [split])[0]
        is_excluded = np.isin(np.array(capture.names)[capture.ground_truth.classes], excluded_classes)
        images = np.setdiff1d(np.arange(len(capture)), capture.ground_truth.get_image_indices()[is_excluded])
        for image in np.random.default_rng(0).permutation(images)[: IMAGE_COUNT // len(dataset_names)]:
            yield cv2.imread(capture.files[image])


def find_empty_rectangle(boxes):
    """Return the largest rectangle on a grid that intersects none of `boxes`, all in fractions of the image."""
    edges = np.linspace(0, 1, CROP_GRID_SIZE + 1)
    rectangles = np.array(list(product(edges, repeat=4)))
    areas = (rectangles[:, 2:] - rectangles[:, :2]).clip(0).prod(axis=1)
    intersects = (rectangles[:, None, :2] < boxes[:, 2:]) & (rectangles[:, None, 2:] > boxes[:, :2])
    areas[intersects.all(axis=2).any(axis=1)] = 0
    return rectangles[areas.argmax()] if areas.max() >= MIN_CROP_FRACTION else None


def generate_crops(dataset_name, split):
    capture = capture_dataset(dataset_name, [split])[0]
    for image in np.random.default_rng(0).permutation(len(capture))[:IMAGE_COUNT]:
        size = np.tile(capture.candidates.image_sizes[image], 2)
        rectangle = find_empty_rectangle(capture.ground_truth.select_image(image).boxes / size)
        if rectangle is not None:
            left, top, right, bottom = (rectangle * size).astype(int)
            yield cv2.imread(capture.files[image])[top:bottom, left:right]


GENERATORS = {"unrelated": generate_unrelated_images, "crops": generate_crops}


def capture_backgrounds(dataset_name, kind, split, weights_name=None, arguments=None, **options) -> Capture:
    """Return the capture of the backgrounds that `GENERATORS[kind]` makes from `split`.

    `arguments` are Ultralytics', and `options` are those of `TuningConfig`, which select the views.
    """
    weights, data, imgsz = locate_dataset(dataset_name)
    weights = weights.with_name(weights_name or weights.name)
    arguments = {"imgsz": imgsz, **(arguments or {})}
    template, view_space = capture_dataset(dataset_name, ["val"], [weights.name], arguments, **options)

    def generate_batches(_):
        source = ModelSource.load([weights], data, config=TuningConfig(), arguments=arguments)
        runner = MultiViewRunner.from_views(source.model_split.adapter, view_space.views)
        images = list(GENERATORS[kind](dataset_name, split))
        for start in range(0, len(images), BATCH_SIZE):
            batch = images[start : start + BATCH_SIZE]
            outputs = runner.run(batch, DEFAULT_MIN_SCORE)
            candidates = decode_outputs(outputs, CandidateFilter(DEFAULT_MIN_SCORE, multi_label=True))
            candidates = candidates.replace_detections(candidates.detections.drop(*OUTPUT_FIELDS))
            no_objects = Detections(
                np.zeros(len(batch) + 1, np.int64), boxes=np.empty((0, 4), np.float32), classes=np.empty(0, np.int64)
            )
            yield Capture(
                candidates=candidates, ground_truth=no_objects, model_spec=template.model_spec, files=("",) * len(batch)
            )

    key = {"backgrounds": [dataset_name, kind, split, weights.name, arguments, options]}
    return replace(load_or_create_capture(key, generate_batches), ap_integration=template.ap_integration)
