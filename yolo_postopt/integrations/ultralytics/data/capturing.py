"""Running the network over a split once, to capture its candidates with the ground truth."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.protocols.overlaps import MIN_MATCH_IOU, SparseOverlaps
from yolo_postopt.evaluation.protocols.tasks import KeypointProtocol, MaskProtocol
from yolo_postopt.inference.decoding import OUTPUT_FIELDS, ForwardOutput, decode_outputs
from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.data.images import get_batch_transforms, read_originals
from yolo_postopt.integrations.ultralytics.data.split import Split
from yolo_postopt.integrations.ultralytics.model.masks import compute_masks
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner
from yolo_postopt.recipe.views import View
from yolo_postopt.structures.candidates import CandidateFilter
from yolo_postopt.structures.detections import Detections, compute_offsets
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import DEFAULT_MIN_SCORE

_ALL_CANDIDATES = CandidateFilter(DEFAULT_MIN_SCORE, multi_label=True)
_MASK_BATCH_SIZE = 512
_TIMED_IMAGE_COUNT = 5
Targets = Sequence[dict[str, Any]]  # each image's ground truth, as Ultralytics' validator prepares it


def capture_split(split: Split, views: Sequence[View], images: Sequence[int] | None = None) -> Iterator[Capture]:
    """Yield the capture of `images`, by default all, in batches."""
    runner = MultiViewRunner.from_views(split.adapter, views)
    return (_capture_batch(split, runner, batch) for batch in split.generate_batches(images))


def read_ground_truth(split: Split) -> Detections:
    """Return the ground truth that `capture_split` gives, without running the network."""
    ground_truth = []
    for batch in split.generate_batches(range(len(split.files))):
        targets = upstream.prepare_ground_truth(split.validator, batch)
        ground_truth.append(_convert_targets(targets, get_batch_transforms(batch)))
    return Detections.concatenate(ground_truth)


def measure_forward_milliseconds(split: Split, views: Sequence[View]) -> dict[int, float]:
    """Return by view index the median time of the view's forward passes for one image."""
    images = read_originals(split.files[:_TIMED_IMAGE_COUNT], split.dataset)
    milliseconds = {}
    for view_index, view in enumerate(views):
        runner = MultiViewRunner.from_views(split.adapter, [view])
        seconds = []
        for image in images:
            start = time.perf_counter()
            runner.run([image], DEFAULT_MIN_SCORE)
            seconds.append(time.perf_counter() - start)
        milliseconds[view_index] = float(np.median(seconds) * 1000)
    return milliseconds


@torch.inference_mode()
def _capture_batch(split: Split, runner: MultiViewRunner, batch: dict[str, Any]) -> Capture:
    outputs = runner.run(read_originals(batch["im_file"], split.dataset), DEFAULT_MIN_SCORE)
    candidates = decode_outputs(outputs, _ALL_CANDIDATES)
    if split.single_cls:
        if split.classes is not None:
            candidates = candidates.filter(np.isin(candidates.detections.classes, split.classes))
        candidates.detections.classes = np.zeros_like(candidates.detections.classes)
    detections = candidates.detections
    transforms = get_batch_transforms(batch)
    targets = upstream.prepare_ground_truth(split.validator, batch)
    task = split.adapter.output_spec.task
    protocol = upstream.get_box_protocol(task)
    if task == "segment":
        protocol = MaskProtocol(_compute_mask_overlaps(detections, outputs, targets, transforms, split.validator))
        detections = detections.replace(protocol_row=detections.index)
    elif task == "pose":
        protocol = KeypointProtocol(tuple(split.validator.sigma.tolist()))
    return Capture(
        candidates=candidates.replace_detections(detections.drop(*OUTPUT_FIELDS)),
        ground_truth=_convert_targets(targets, transforms),
        model_spec=split.adapter.create_model_spec(),
        files=tuple(batch["im_file"]),
        protocol=protocol,
        ap_integration=split.ap_integration,
    )


def _compute_mask_overlaps(
    candidates: Detections,
    outputs: Sequence[ForwardOutput],
    targets: Targets,
    transforms: Sequence[ImageTransform],
    validator: Any,
) -> SparseOverlaps:
    """Return the pairs of a candidate and an object of its class whose masks overlap enough to match."""
    compute_mask_ious = upstream.import_name("utils.metrics:mask_iou", "tune with a segment model")
    pairs = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))]
    for image, (target, transform) in enumerate(zip(targets, transforms, strict=True)):
        if not len(target["cls"]):
            continue
        decode = partial(validator.process, shape=transform.input_shape)
        stop = candidates.offsets[image + 1]
        for start in range(candidates.offsets[image], stop, _MASK_BATCH_SIZE):
            rows = np.arange(start, min(start + _MASK_BATCH_SIZE, stop))
            batch = candidates.take(rows, np.array([0, len(rows)]))
            masks = compute_masks(batch, outputs, transform, decode).flatten(1).float()
            ious = compute_mask_ious(masks, target["masks"].flatten(1).to(masks)).cpu().numpy()
            is_same_class = candidates.classes[rows, None] == target["cls"].numpy()
            indices, matched = ((ious >= MIN_MATCH_IOU) & is_same_class).nonzero()
            pairs.append((rows[indices], matched, ious[indices, matched]))
    rows, matched, ious = map(np.concatenate, zip(*pairs, strict=True))
    return SparseOverlaps.from_pairs(rows, matched, ious, row_count=len(candidates), min_iou=MIN_MATCH_IOU)


def _convert_targets(targets: Targets, transforms: Sequence[ImageTransform]) -> Detections:
    """Return the ground truth in pixels of the original images."""
    images = []
    for target, transform in zip(targets, transforms, strict=True):
        classes = target["cls"].numpy().astype(np.int64)
        boxes = transform.map_boxes_to_image(target["bboxes"].numpy())
        ground_truth = Detections(compute_offsets([len(classes)]), boxes=boxes, classes=classes)
        if "keypoints" in target:
            points = target["keypoints"].numpy()
            ground_truth.keypoints = np.dstack([transform.map_points_to_image(points[..., :2]), points[..., 2:]])
            if upstream.ignores_objects_without_keypoints():
                ground_truth.fields["is_ignored"] = ~points[..., 2].any(axis=1)
        images.append(ground_truth)
    return Detections.concatenate(images)
