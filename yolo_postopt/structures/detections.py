"""The one container for boxes: candidates, intermediate results, final detections and ground truth."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np


class Detections:
    """The boxes of a batch of images, ordered by image and then by descending score. One image is a batch of one.

    Each keyword argument is a field: an array with one row per box, available as an attribute. Indexing,
    concatenation and storage treat all fields alike, so a new field needs no change here.

    Attributes:
        boxes: `(N, 4)` float32 `xyxy` in pixels, or `(N, 5)` `xywhr` with the angle in radians for oriented boxes.
        scores: `(N,)` float32 in [0, 1].
        classes: `(N,)` int64 class ids.
        index: `(N,)` int64, the row of the input that each box came from.
        keypoints: `(N, K, 2 or 3)` float32 for pose models, else None.
        offsets: `(image_count + 1,)` int64; image `i` has the rows `offsets[i]:offsets[i + 1]`.
    """

    __slots__ = ("__dict__", "__weakref__", "offsets")  # `__dict__` holds exactly the fields

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    index: np.ndarray
    keypoints: np.ndarray | None = None

    def __init__(self, offsets: np.ndarray, **fields: np.ndarray) -> None:
        self.offsets = offsets
        self.__dict__ = fields

    if TYPE_CHECKING:

        def __getattr__(self, field_name: str) -> np.ndarray: ...

    def __len__(self) -> int:
        return len(self.boxes)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={field!r}" for name, field in self.fields.items())
        return f"Detections({arguments})"

    @property
    def fields(self) -> dict[str, np.ndarray]:
        """The per-box arrays by name."""
        return self.__dict__

    @property
    def image_count(self) -> int:
        """The number of images in the batch."""
        return len(self.offsets) - 1

    @property
    def is_rotated(self) -> bool:
        """Whether `boxes` are oriented."""
        return bool(self.boxes.shape[1] == 5)

    def get_image_indices(self) -> np.ndarray:
        """Return the image index of each row, shape `(N,)`."""
        return np.arange(self.image_count).repeat(self.offsets[1:] - self.offsets[:-1])

    def replace(self, **fields: np.ndarray) -> "Detections":
        """Return a shallow copy with these fields added or replaced."""
        return Detections(self.offsets, **self.__dict__ | fields)

    def drop(self, *field_names: str) -> "Detections":
        """Return a shallow copy without these fields."""
        fields = {name: field for name, field in self.__dict__.items() if name not in field_names}
        return Detections(self.offsets, **fields)

    def take(self, rows: np.ndarray, offsets: np.ndarray) -> "Detections":
        """Return these `rows` as a batch with the given `offsets`."""
        fields = self.__dict__.copy()
        for name, field in fields.items():
            fields[name] = field.take(rows, 0)
        result = Detections(offsets)
        result.__dict__ = fields
        return result

    def filter(self, mask: np.ndarray) -> "Detections":
        """Return the rows where the boolean `mask` is true; the same object if that is all of them."""
        rows = mask.nonzero()[0]
        if len(rows) == len(mask):
            return self
        return self.take(rows, rows.searchsorted(self.offsets))

    def filter_by_score(self, min_score: float) -> "Detections":
        """Return the boxes whose score is strictly greater than `min_score`."""
        return self.filter(self.scores > np.float32(min_score))

    def select_top(self, max_count: int) -> "Detections":
        """Return the `max_count` highest-scoring boxes of each image."""
        if len(self) <= max_count:
            return self
        ranks = np.arange(len(self)) - self.offsets[self.get_image_indices()]
        return self.filter(ranks < max_count)

    def select_image(self, image: int) -> "Detections":
        """Return the boxes of one image as a batch of one."""
        if self.image_count == 1:
            return self
        start, stop = self.offsets[image : image + 2]
        fields = {name: field[start:stop] for name, field in self.__dict__.items()}
        return Detections(np.array([0, stop - start]), **fields)

    def select_images(self, images: np.ndarray) -> "Detections":
        """Return the boxes of the images with these indices, in that order."""
        return self.take(*select_spans(self.offsets, images))

    def clip(self, image_sizes: np.ndarray) -> "Detections":
        """Clip boxes and keypoints to `(image_count, 2)` widths and heights. Oriented boxes are not clipped."""
        if self.is_rotated:
            return self
        if len(image_sizes) != 1:
            image_sizes = image_sizes.take(self.get_image_indices(), 0)
        bounds = image_sizes[:, None]
        corners = np.minimum(np.maximum(self.boxes.reshape(-1, 2, 2), 0), bounds)
        result = self.replace(boxes=corners.reshape(-1, 4))
        if self.keypoints is not None:
            points = self.keypoints[..., :2].clip(0, bounds)
            result.keypoints = np.concatenate([points, self.keypoints[..., 2:]], 2)
        return result

    @staticmethod
    def concatenate(batches: Sequence["Detections"]) -> "Detections":
        """Return the images of all `batches` as one batch. All must have the same fields."""
        if len(batches) == 1:
            return batches[0]
        fields = {name: np.concatenate([batch.fields[name] for batch in batches]) for name in batches[0].fields}
        counts = np.concatenate([batch.offsets[1:] - batch.offsets[:-1] for batch in batches])
        return Detections(compute_offsets(counts), **fields)


def compute_offsets(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the `len(counts) + 1` boundaries of consecutive spans with these lengths."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    offsets[1:] = np.cumsum(counts)
    return offsets


def select_spans(offsets: np.ndarray, span_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the selected spans of a flat array, and their new offsets."""
    counts = offsets[span_indices + 1] - offsets[span_indices]
    new_offsets = compute_offsets(counts)
    shifts = offsets[span_indices] - new_offsets[:-1]
    rows = np.arange(new_offsets[-1]) + shifts.repeat(counts)
    return rows, new_offsets
