"""COCO-format results and labels, for detectors that are not Ultralytics'."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.protocols.coco import CocoProtocol, convert_to_xyxy
from yolo_postopt.ops.numba.sorting import argsort_ascending, argsort_descending
from yolo_postopt.sources.coco_ids import find_indices, find_result_classes, find_result_images
from yolo_postopt.sources.coco_json import Box, Dataset, Id, Result, read_labels, read_predictions
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections, compute_offsets
from yolo_postopt.structures.model_spec import NO_MIN_SCORE, ModelSpec
from yolo_postopt.utils.errors import PostoptError


def _read_boxes(entries: Sequence[Box]) -> np.ndarray:
    values = chain.from_iterable(map(attrgetter("bbox"), entries))
    return np.fromiter(values, np.float64, 4 * len(entries)).reshape(-1, 4)


def _normalize_sides(xywh: np.ndarray) -> np.ndarray:
    """Return `xywh` without negative sides, which a labeling tool saves for a box drawn from its right or bottom."""
    return np.hstack([xywh[:, :2] + xywh[:, 2:].clip(max=0), np.abs(xywh[:, 2:])])


def _read_image_sizes(dataset: Dataset, labels: Path) -> np.ndarray:
    """Return each image's width and height.

    Label Studio exports no size for an image without annotations. Such an image gets the median of the others.
    """
    sizes = np.array([(image.width or 0, image.height or 0) for image in dataset.images], np.float32).reshape(-1, 2)
    is_known = sizes.prod(axis=1) > 0
    if is_known.all():
        return sizes
    annotated_ids = {str(annotation.image_id) for annotation in dataset.annotations}
    for index in np.flatnonzero(~is_known):
        image = dataset.images[index]
        if str(image.id) in annotated_ids or not is_known.any():
            raise PostoptError(f"{labels}: the image with id {image.id} needs a width and a height above 0")
    return np.where(is_known[:, None], sizes, np.median(sizes[is_known], axis=0))


def _read_scores(results: Sequence[Result], path: Path) -> np.ndarray:
    scores = np.fromiter(map(attrgetter("score"), results), np.float64, len(results))
    is_valid = (scores >= 0) & (scores <= 1)
    if not is_valid.all():
        row = is_valid.argmin()
        hint = f" If that is a percentage, write {scores[row] / 100:g}." if 1 < scores[row] <= 100 else ""
        raise PostoptError(f"{path}: the score of result {row} must be between 0 and 1, got {scores[row]:g}.{hint}")
    return np.abs(scores)  # turns -0.0 into 0.0, as scores are ordered by their bits


@dataclass(frozen=True, kw_only=True)
class _ResultFile:
    """A file of results as strict JSON, and as arrays in the order of the file."""

    content: bytes
    xywh: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    image_indices: np.ndarray


def _read_result_file(path: Path, dataset: Dataset, labels: Path) -> _ResultFile:
    content, results = read_predictions(path)
    image_indices = find_result_images(results, dataset, path=path, labels=labels)
    scores = _read_scores(results, path)
    classes = find_result_classes(results, dataset, path=path, labels=labels)
    return _ResultFile(
        content=content, xywh=_read_boxes(results), scores=scores, classes=classes, image_indices=image_indices
    )


def _to_float32_in_order(scores: np.ndarray) -> np.ndarray:
    """Return float32 scores that keep every strict order of the float64 `scores`, as ties would change AP."""
    distinct, inverse = np.unique(scores, return_inverse=True)
    ranks = np.arange(len(distinct))
    # The bits of non-negative floats are ordered as their values. Lower each to at least 1 below its successor.
    bits = distinct.astype(np.float32).view(np.int32)
    lowered_bits = np.minimum.accumulate((bits - ranks)[::-1])[::-1] + ranks
    non_negative_bits = np.maximum(lowered_bits, ranks)
    return non_negative_bits.astype(np.int32).view(np.float32)[inverse]


def _sort_by_image(
    xywh: np.ndarray, *, image_indices: np.ndarray, keys: np.ndarray, image_count: int, **fields: np.ndarray
) -> Detections:
    """Return a file's boxes sorted by image and descending key, with each one's row in the file as `protocol_row`."""
    offsets = compute_offsets(np.bincount(image_indices, minlength=image_count))
    unsorted = Detections(offsets, boxes=convert_to_xyxy(xywh), protocol_row=np.arange(len(xywh)), **fields)
    rows = argsort_ascending(image_indices.astype(np.uint32), np.array([0, len(image_indices)]))
    return unsorted.take(rows[argsort_descending(keys[rows], offsets)], offsets)


def _create_candidates(detections: Detections, files: Sequence[_ResultFile], image_sizes: np.ndarray) -> Candidates:
    """Return the results of all `files` as candidates, with each file as one view."""
    view_indices = np.arange(len(files)).repeat([len(file.scores) for file in files])
    candidates = Candidates.from_detections(detections, image_sizes)
    candidates.detections.fields["view_index"] = view_indices[detections.protocol_row]
    candidates.view_count = len(files)
    return candidates


def _create_ground_truth(xywh: np.ndarray, dataset: Dataset, labels: Path) -> Detections:
    """Return the annotations of `dataset`, whose boxes are `xywh`."""
    annotations = dataset.annotations
    image_ids = [image.id for image in dataset.images]
    category_ids = [category.id for category in dataset.categories]
    return _sort_by_image(
        xywh,
        image_indices=find_indices(annotations, "image_id", image_ids, path=labels, labels=labels),
        # Of annotations that overlap a box equally, pycocotools takes the last and `match_greedily` the first.
        keys=np.arange(len(annotations), dtype=np.uint32),
        image_count=len(image_ids),
        classes=find_indices(annotations, "category_id", category_ids, path=labels, labels=labels),
        is_ignored=np.array([bool(annotation.iscrowd) for annotation in annotations], np.bool_),
    )


def _create_model_spec(dataset: Dataset) -> ModelSpec:
    names = tuple(str(category.id if category.name is None else category.name) for category in dataset.categories)
    # Results from files are dropped and clipped only where the recipe says so.
    return ModelSpec(names=names, min_score=NO_MIN_SCORE, max_det=sys.maxsize, clips_boxes=False)


@dataclass(frozen=True, kw_only=True)
class CocoFiles:
    """A capture made from files.

    Attributes:
        image_ids, category_ids: The id that each of the capture's images and classes has in the labels.
        contents: Each file of results, as JSON. `protocol_row` counts the results of all files.
        result_scores: The float32 score of each result, indexed by `protocol_row`.
    """

    capture: Capture
    image_ids: list[Id]
    category_ids: list[Id]
    contents: Sequence[bytes]
    result_scores: np.ndarray

    @classmethod
    def read(cls, predictions: Sequence[Path], labels: Path) -> "CocoFiles":
        """Read the files of `predictions`, each of which becomes one view, and their `labels`."""
        dataset = read_labels(labels)
        images = dataset.images
        # pycocotools breaks ties of score by the order of the images' ids.
        images.sort(key=lambda image: (isinstance(image.id, str), image.id))

        files = [_read_result_file(path, dataset, labels) for path in predictions]
        xywh = np.concatenate([file.xywh for file in files])
        scores = _to_float32_in_order(np.concatenate([file.scores for file in files]))
        detections = _sort_by_image(
            xywh,
            image_indices=np.concatenate([file.image_indices for file in files]),
            keys=scores,
            image_count=len(images),
            scores=scores,
            classes=np.concatenate([file.classes for file in files]),
        )
        ground_truth_xywh = _normalize_sides(_read_boxes(dataset.annotations))
        capture = Capture(
            candidates=_create_candidates(detections, files, _read_image_sizes(dataset, labels)),
            ground_truth=_create_ground_truth(ground_truth_xywh, dataset, labels),
            model_spec=_create_model_spec(dataset),
            files=tuple(str(image.id) if image.file_name is None else image.file_name for image in images),
            protocol=CocoProtocol(xywh, ground_truth_xywh),
        )
        return cls(
            capture=capture,
            image_ids=[image.id for image in images],
            category_ids=[category.id for category in dataset.categories],
            contents=[file.content for file in files],
            result_scores=scores,
        )

    def format_results(self, detections: Detections) -> str:
        """Return `detections` as COCO's JSON, with every other key of the result that each came from."""
        protocol = self.capture.protocol
        assert isinstance(protocol, CocoProtocol)
        raw_results = [raw for content in self.contents for raw in msgspec.json.decode(content, type=list[msgspec.Raw])]
        decoder = msgspec.json.Decoder()
        results = [decoder.decode(raw_results[row]) for row in detections.protocol_row.tolist()]
        rows = zip(
            results,
            detections.get_image_indices().tolist(),
            detections.classes.tolist(),
            protocol.get_exact_boxes(detections).tolist(),
            detections.scores.astype(np.float64).round(10).tolist(),
            (detections.scores != self.result_scores[detections.protocol_row]).tolist(),
            strict=True,
        )
        for result, image, class_id, box, score, is_rescored in rows:
            result.update(image_id=self.image_ids[image], category_id=self.category_ids[class_id], bbox=box)
            if is_rescored:
                result["score"] = score
        return msgspec.json.encode(results).decode()
