"""The functions of `ops` compared with other libraries. Input conversion for those libraries is not timed."""

from itertools import product

import cv2
import lsnms
import numpy as np
import powerboxes
import supervision
import torch
import torchvision
from common import DATASETS, capture_dataset, measure_milliseconds, print_table
from ensemble_boxes import weighted_boxes_fusion
from sahi.postprocess.combine import batched_nms

from yolo_postopt import ops

PACKAGE_NAME = "yolo-postopt"
BOX_COUNTS = (10, 1_000, 30_000)
CLASS_COUNTS = (1, 80, 1_200)
SAMPLE_IMAGE_COUNT = 30
BUDGET_SECONDS = 0.1
NMS_IOU = 0.7  # the default of `ops.nms`
WBF_IOU = 0.55  # the default of `ops.wbf`


def generate_synthetic_input(box_count, class_count, is_crowded):
    """Return clusters of about ten boxes: within 640 pixels if `is_crowded`, else so sparse that few overlap."""
    rng = np.random.default_rng(box_count + class_count)
    object_count = max(box_count // 10, 2)
    object_ids = rng.integers(0, object_count, box_count)
    image_side = 640 if is_crowded else 200 * object_count**0.5
    corners = rng.uniform(20, image_side, (object_count, 2))[object_ids] + rng.normal(0, 3, (box_count, 2))
    sizes = rng.uniform(20, 80, (object_count, 2))[object_ids] * rng.uniform(0.9, 1.1, (box_count, 2))
    scores = rng.uniform(0.04, 1, box_count).astype(np.float32) ** 2
    classes = rng.integers(0, class_count, object_count)[object_ids]
    return np.hstack([corners, corners + sizes]).astype(np.float32), scores, classes


def sample_real_inputs(dataset_name):
    """Yield the candidates of about `SAMPLE_IMAGE_COUNT` images, shuffled because a network's output is unsorted."""
    candidates = capture_dataset(dataset_name, ("val",))[0].candidates.detections
    images = range(0, candidates.image_count, candidates.image_count // SAMPLE_IMAGE_COUNT)
    for image in images:
        detections = candidates.select_image(image)
        if not len(detections):
            continue
        order = np.random.default_rng(0).permutation(len(detections))
        yield detections.boxes[order], detections.scores[order], detections.classes[order]


def convert_to_xywh(boxes):
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def create_nms_calls(boxes, scores, classes):
    offset_boxes = boxes + (classes[:, None] * (boxes.max() + 1)).astype(np.float32)  # powerboxes is class-agnostic
    float64_scores = scores.astype(np.float64)
    int32_classes = classes.astype(np.int32)
    xywh = convert_to_xywh(boxes).astype(np.float64)
    tensors = [torch.tensor(array) for array in (boxes, scores, classes)]
    rows = np.column_stack([boxes, scores, classes]).astype(np.float32)
    shifted_boxes = boxes - boxes.min(initial=0)
    return {
        PACKAGE_NAME: lambda: ops.nms(boxes, scores, classes),
        "powerboxes": lambda: powerboxes.nms(offset_boxes, float64_scores, NMS_IOU, 0.0),
        "powerboxes rtree": lambda: powerboxes.rtree_nms(offset_boxes, float64_scores, NMS_IOU, 0.0),
        "OpenCV": lambda: cv2.dnn.NMSBoxesBatched(xywh, scores, int32_classes, 0.0, NMS_IOU),
        "torchvision": lambda: torchvision.ops.batched_nms(*tensors, NMS_IOU),
        "lsnms": lambda: lsnms.nms(shifted_boxes, scores, NMS_IOU, 0.0, classes),
        "SAHI": lambda: batched_nms(rows, "IOU", NMS_IOU),
    }


def create_soft_nms_calls(boxes, scores, classes):
    xywh = convert_to_xywh(boxes).round().astype(np.int32)
    per_class = [(xywh[classes == class_id], scores[classes == class_id]) for class_id in np.unique(classes)]
    return {
        PACKAGE_NAME: lambda: ops.soft_nms(boxes, scores, classes),
        "OpenCV": lambda: [cv2.dnn.softNMSBoxes(*arrays, 0.001, 0.3, 0, 0.5, 2) for arrays in per_class],
    }


def create_wbf_calls(boxes, scores, classes):
    normalized_boxes = (boxes - boxes.min()) / (np.ptp(boxes) + 1)
    detections = supervision.Detections(boxes, confidence=scores, class_id=classes.astype(np.int16))
    return {
        PACKAGE_NAME: lambda: ops.wbf([boxes], [scores], [classes]),
        "ensemble-boxes": lambda: weighted_boxes_fusion([normalized_boxes], [scores], [classes], iou_thr=WBF_IOU),
        "supervision": lambda: detections.with_fusion(threshold=WBF_IOU),
    }


def compare_libraries(row_name, create_calls, inputs):
    """Return a table row with the milliseconds per input of this package and of the fastest other library."""
    calls_per_input = [create_calls(*arrays) for arrays in inputs]

    def measure_library(library):
        return measure_milliseconds(lambda: [calls[library]() for calls in calls_per_input], BUDGET_SECONDS)

    timings = {library: measure_library(library) / len(inputs) for library in calls_per_input[0]}
    package_ms = timings.pop(PACKAGE_NAME)
    fastest_library, library_ms = min(timings.items(), key=lambda item: item[1])
    return [row_name, f"{package_ms:.4f}", fastest_library, f"{library_ms:.4f}", f"{library_ms / package_ms:.1f}x"]


def main():
    real_inputs = {name: list(sample_real_inputs(name)) for name in DATASETS}
    call_factories = {"nms": create_nms_calls, "soft_nms": create_soft_nms_calls, "wbf": create_wbf_calls}
    for operation, create_calls in call_factories.items():
        rows = [compare_libraries(name, create_calls, inputs) for name, inputs in real_inputs.items()]
        for box_count, class_count, is_crowded in product(BOX_COUNTS, CLASS_COUNTS, (False, True)):
            row_name = f"{box_count} boxes, {class_count} classes, {'crowded' if is_crowded else 'sparse'}"
            arrays = generate_synthetic_input(box_count, class_count, is_crowded)
            rows.append(compare_libraries(row_name, create_calls, [arrays]))
        print_table(operation, ["ms per image", PACKAGE_NAME, "fastest other library", "its time", "ratio"], *rows)


if __name__ == "__main__":
    main()
