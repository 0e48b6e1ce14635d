"""COCO-format results and labels, for detectors that are not Ultralytics'."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.protocols.coco import CocoProtocol, convert_to_xyxy
from yolo_postopt.ops.numba.sorting import argsort_ascending, argsort_descending
from yolo_postopt.sources.coco_json import Box, Dataset, Id, Image, Result, read_json
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections, compute_offsets
from yolo_postopt.structures.model_spec import NO_MIN_SCORE, ModelSpec
from yolo_postopt.utils.errors import PostoptError


def _get_name_forms(file_name: str) -> tuple[str, ...]:
    """From the most specific: the path, the name, its stem, and that without the prefix that Label Studio adds."""
    path = PurePosixPath(file_name.replace("\\", "/"))
    return str(path), path.name, path.stem, re.sub(r"^[0-9a-f]{8}(-|__)", "", path.stem)


def _match_file_names(results: Sequence[Result], images: Sequence[Image]) -> dict[str | None, int] | None:
    """Each result's `file_name` with the index of its image; None unless every name identifies exactly one."""
    if not results or results[0].file_name is None or any(image.file_name is None for image in images):
        return None
    if None in (names := set(map(attrgetter("file_name"), results))):
        return None
    image_forms = [_get_name_forms(str(image.file_name)) for image in images]
    for level in range(4):
        indices = {forms[level]: index for index, forms in enumerate(image_forms)}
        forms = {name: _get_name_forms(name)[min(level, 2)] for name in names}
        if len(indices) == len(images) and indices.keys() >= set(forms.values()):
            return {name: indices[form] for name, form in forms.items()}
    return None


def _is_stem(image_id: Id, file_name: str | None) -> bool:
    """Whether the id is the name's stem, as in the results of `yolo val`."""
    return _get_name_forms(file_name or "")[2].lstrip("0") == str(image_id).lstrip("0")


def _validate_image_ids(results: Sequence[Result], images: Sequence[Image], path: Path, labels: Path) -> None:
    """Raise `PostoptError` if the ids only repeat the results' names, and those do not identify the images."""
    if not results or results[0].file_name is None:
        return
    pairs = dict.fromkeys(map(attrgetter("image_id", "file_name"), results))
    if not all(file_name and _is_stem(image_id, file_name) for image_id, file_name in pairs):
        return
    if all(image.file_name is None or _is_stem(image.id, image.file_name) for image in images):
        return
    counts = Counter(_get_name_forms(str(image.file_name))[2] for image in images)
    for _, file_name in pairs:
        if (count := counts[_get_name_forms(file_name)[2]]) != 1:
            raise PostoptError(
                f"{path}: file_name '{file_name}' matches {count} images of {labels}, and image_id only repeats that "
                "name. Give each result the file_name or the image_id that its image has in the labels"
            )


def _counts_categories_from_one(results: Sequence[Result], dataset: Dataset) -> bool:
    """Whether these are results of `yolo val`, which numbers classes from 1, for labels that number them from 0."""
    listed = {category.id for category in dataset.categories}
    if listed != set(range(len(listed))):
        return False
    # Roboflow lists a category 0 that is only the parent of the others.
    parents = {category.supercategory for category in dataset.categories if category.id != 0}
    zero_name = next((category.name for category in dataset.categories if category.id == 0), None)
    is_placeholder = zero_name in parents - {"", None} or str(zero_name).strip("_").lower() == "background"
    if is_placeholder and not any(annotation.category_id == 0 for annotation in dataset.annotations):
        return False
    return set(map(attrgetter("category_id"), results)) <= set(range(1, len(listed) + 1)) and all(
        _is_stem(image_id, file_name) for file_name, image_id in set(map(attrgetter("file_name", "image_id"), results))
    )


def _find_indices(entries: Sequence[Box], key: str, ids: Sequence[Id], path: Path, labels: Path) -> np.ndarray:
    """Return the index in `ids` of each entry's value for `key`. 7 and "7" are one id."""

    class Indices(dict[Id, int]):
        def __missing__(self, value: Id) -> int:
            if isinstance(value, str) or str(value) not in self:
                raise PostoptError(f"{path}: {key} '{value}' is not among those that {labels} lists")
            return self.setdefault(value, self[str(value)])

    indices = Indices((str(value), index) for index, value in enumerate(ids))
    if len(indices) != len(ids):
        raise PostoptError(f"{labels} lists an {key} twice")
    return np.fromiter(map(indices.__getitem__, map(attrgetter(key), entries)), np.int64, len(entries))


def _read_boxes(entries: Sequence[Box]) -> np.ndarray:
    values = chain.from_iterable(map(attrgetter("bbox"), entries))
    return np.fromiter(values, np.float64, 4 * len(entries)).reshape(-1, 4)


def _normalize_sides(xywh: np.ndarray) -> np.ndarray:
    """A labeling tool saves a negative side for a box that was drawn from its right or its bottom."""
    return np.hstack([xywh[:, :2] + xywh[:, 2:].clip(max=0), np.abs(xywh[:, 2:])])


def _read_image_sizes(dataset: Dataset, labels: Path) -> np.ndarray:
    """Label Studio knows no size of an image without annotations. Such an image gets the median of the others."""
    sizes = np.array([(image.width or 0, image.height or 0) for image in dataset.images], np.float32).reshape(-1, 2)
    is_known = sizes.prod(axis=1) > 0
    if is_known.all():
        return sizes
    annotated_ids = {str(annotation.image_id) for annotation in dataset.annotations}
    for image in (dataset.images[index] for index in np.flatnonzero(~is_known)):
        if str(image.id) in annotated_ids or not is_known.any():
            raise PostoptError(f"{labels}: the image with id {image.id} needs a width and a height above 0")
    return np.where(is_known[:, None], sizes, np.median(sizes[is_known], axis=0))


def _read_results(path: Path, dataset: Dataset, labels: Path) -> tuple[bytes, tuple[np.ndarray, ...]]:
    """Return the file's content, and its `xywh` boxes, scores, classes and image indices."""
    content, results = read_json(path, "predictions")
    if by_name := _match_file_names(results, dataset.images):
        images = np.fromiter(map(by_name.__getitem__, map(attrgetter("file_name"), results)), np.int64)
    else:
        _validate_image_ids(results, dataset.images, path, labels)
        images = _find_indices(results, "image_id", [image.id for image in dataset.images], path, labels)
    category_ids = [category.id for category in dataset.categories]
    if _counts_categories_from_one(results, dataset):
        category_ids = [int(category_id) + 1 for category_id in category_ids]
    scores = np.fromiter(map(attrgetter("score"), results), np.float64, len(results))
    for row in np.flatnonzero(~((scores >= 0) & (scores <= 1)))[:1]:
        hint = f" If that is a percentage, write {scores[row] / 100:g}." if 1 < scores[row] <= 100 else ""
        raise PostoptError(f"{path}: the score of result {row} must be between 0 and 1, got {scores[row]:g}.{hint}")
    classes = _find_indices(results, "category_id", category_ids, path, labels)
    return content, (_read_boxes(results), np.abs(scores), classes, images)


def _to_float32_in_order(scores: np.ndarray) -> np.ndarray:
    """float32 scores that keep every strict order of the float64 ones, as ties would change AP."""
    distinct, inverse = np.unique(scores, return_inverse=True)
    steps = np.arange(len(distinct))
    bits = np.minimum.accumulate((distinct.astype(np.float32).view(np.int32) - steps)[::-1])[::-1] + steps
    return np.maximum(bits, steps).astype(np.int32).view(np.float32)[inverse]


def _sort_by_image(
    xywh: np.ndarray, images: np.ndarray, keys: np.ndarray, image_count: int, **fields: np.ndarray
) -> Detections:
    """Return a file's boxes sorted by image and descending key, with each one's row in the file as `protocol_row`."""
    offsets = compute_offsets(np.bincount(images, minlength=image_count))
    unsorted = Detections(offsets, boxes=convert_to_xyxy(xywh), protocol_row=np.arange(len(xywh)), **fields)
    rows = argsort_ascending(images.astype(np.uint32), np.array([0, len(images)]))
    return unsorted.take(rows[argsort_descending(keys[rows], offsets)], offsets)


@dataclass(frozen=True)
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
        """Each file of results is one source."""
        dataset: Dataset = read_json(labels, "labels")[1]
        # pycocotools breaks ties of score by the order of the images' ids.
        dataset.images.sort(key=lambda image: (isinstance(image.id, str), image.id))
        images, annotations = dataset.images, dataset.annotations
        image_ids, category_ids = [image.id for image in images], [category.id for category in dataset.categories]

        contents, columns = zip(*(_read_results(path, dataset, labels) for path in predictions), strict=True)
        xywh, scores, classes, image_indices = map(np.concatenate, zip(*columns, strict=True))
        scores, sources = (
            _to_float32_in_order(scores),
            np.arange(len(columns)).repeat([len(item[0]) for item in columns]),
        )
        detections = _sort_by_image(xywh, image_indices, scores, len(images), scores=scores, classes=classes)
        image_sizes = _read_image_sizes(dataset, labels)
        candidates = Candidates.from_detections(detections, image_sizes)
        candidates.detections.fields["view_index"], candidates.view_count = (
            sources[detections.protocol_row],
            len(columns),
        )

        ground_truth_xywh = _normalize_sides(_read_boxes(annotations))
        # Of annotations that overlap a box equally, pycocotools takes the last and `match_greedily` the first.
        ground_truth = _sort_by_image(
            ground_truth_xywh,
            _find_indices(annotations, "image_id", image_ids, labels, labels),
            np.arange(len(annotations), dtype=np.uint32),
            len(images),
            classes=_find_indices(annotations, "category_id", category_ids, labels, labels),
            is_ignored=np.array([bool(annotation.iscrowd) for annotation in annotations], np.bool_),
        )
        names = tuple(str(category.id if category.name is None else category.name) for category in dataset.categories)
        # Results from files are dropped and clipped only where the recipe says so.
        model_spec = ModelSpec(names, min_score=NO_MIN_SCORE, max_det=sys.maxsize, clips_boxes=False)
        file_names = tuple(str(image.id) if image.file_name is None else image.file_name for image in images)
        capture = Capture(candidates, ground_truth, model_spec, file_names, CocoProtocol(xywh, ground_truth_xywh))
        return cls(capture, image_ids, category_ids, contents, scores)

    def format_results(self, detections: Detections) -> str:
        """Return `detections` as COCO's JSON, with every other key of the result that each came from."""
        protocol = self.capture.protocol
        assert isinstance(protocol, CocoProtocol)
        rows = list(chain.from_iterable(msgspec.json.decode(item, type=list[msgspec.Raw]) for item in self.contents))
        results = list(map(msgspec.json.Decoder().decode, map(rows.__getitem__, detections.protocol_row.tolist())))
        columns = (
            detections.get_image_indices(), detections.classes, protocol.get_exact_boxes(detections),
            detections.scores.astype(np.float64).round(10),
            detections.scores != self.result_scores[detections.protocol_row],
        )  # fmt: skip
        for result, image, class_id, box, score, is_rescored in zip(
            results, *(item.tolist() for item in columns), strict=True
        ):
            result.update(image_id=self.image_ids[image], category_id=self.category_ids[class_id], bbox=box)
            if is_rescored:
                result["score"] = score
        return msgspec.json.encode(results).decode()
