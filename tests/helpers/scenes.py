"""Synthetic candidates and captures."""

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.ops.validation import validate_detections
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import ModelSpec


def create_clustered_boxes(seed, count=120, objects=8, class_count=3, is_integer=False):
    """Return the boxes, scores and classes of detections that cluster around a few objects, inside 640x640."""
    rng = np.random.default_rng(seed)
    object_ids = rng.integers(0, objects, count)
    corners = rng.uniform(50, 450, (objects, 2))[object_ids] + rng.normal(0, 7, (count, 2))
    sides = rng.uniform(40, 110, (objects, 2))[object_ids] * rng.uniform(0.8, 1.2, (count, 2))
    boxes = np.hstack([corners, corners + sides])
    if is_integer:
        boxes = boxes.round()
    scores = rng.uniform(0.05, 0.99, count) ** 2
    classes = rng.integers(0, class_count, count)
    return boxes.astype(np.float32), scores.astype(np.float32), classes


def create_capture(images, names=("a", "b", "c")):
    """Return a capture of 640x640 `images`, each a tuple of boxes, scores, classes, label boxes and label classes."""
    detections = Detections.concatenate([validate_detections(*image[:3]) for image in images])
    ground_truth = Detections.concatenate(
        [validate_detections(image[3], np.ones(len(image[4])), image[4]) for image in images]
    )
    candidates = Candidates.from_detections(detections, np.full((len(images), 2), 640, np.float32))
    file_names = tuple(map(str, range(len(images))))
    return Capture(
        candidates=candidates, ground_truth=ground_truth, model_spec=ModelSpec(tuple(names)), files=file_names
    )


def create_noisy_capture(seed, image_count=40, classes=(0, 1, 2), names=("a", "b", "c"), low_confidence_class=None):
    """Return the capture of a detector whose boxes scatter around the labels, with false positives."""
    rng = np.random.default_rng(seed)
    images = []
    for _ in range(image_count):
        count = rng.integers(0, 7)
        corners = rng.uniform(20, 480, (count, 2))
        sides = rng.uniform(50, 120, (count, 2))
        ground_truth = np.hstack([corners, corners + sides])
        class_ids = rng.choice(classes, count)
        object_ids = np.arange(count).repeat(8)
        boxes = ground_truth[object_ids] + rng.normal(0, 0.09, (len(object_ids), 4)) * np.tile(sides[object_ids], 2)
        scores = rng.uniform(0.1, 1, count)[object_ids] * rng.uniform(0.3, 1, len(object_ids))
        scores[class_ids[object_ids] == low_confidence_class] *= 0.2
        background_boxes, background_scores, _ = create_clustered_boxes(rng.integers(1 << 30), 4)
        background_classes = rng.integers(0, len(names), 4)
        all_boxes = np.vstack([boxes, background_boxes])
        all_scores = np.append(scores, background_scores * 0.6)
        all_classes = np.append(class_ids[object_ids], background_classes)
        images.append((all_boxes, all_scores, all_classes, ground_truth, class_ids))
    return create_capture(images, names)
