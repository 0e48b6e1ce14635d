"""Groups of related images: copies, augmented copies and consecutive frames.

Cross-validation and the bootstrap assume independent units, so they split and resample by group. Two images are
related only if their ground truth is similar too: a fixed camera gives similar pixels for unrelated parts.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Self

import numpy as np
from PIL import Image, ImageOps
from scipy import fft, ndimage, sparse, spatial

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.threads import map_in_threads

_SIDE = 32  # of a thumbnail and of a density map, in cells
_BLUR_MATRICES = [ndimage.gaussian_filter1d(np.eye(_SIDE, dtype=np.float32), sigma, 0) for sigma in (0.6, 2)]
_DESCRIPTOR_FREQUENCIES = 6
_NEIGHBOR_COUNT = 6
_BATCH_SIZE = 512
_MAX_FRAME_SHIFT = 3  # cells
# Minimum correlations of (thumbnails, density maps). A pair of images must reach one row of them.
_COPY_CORRELATIONS = ((0.9, 0.85), (0.6, 0.995))
_FRAME_CORRELATIONS = ((0.6, 0.6),)
_BACKGROUND_CORRELATION = 0.95  # stands for the density maps of two images without ground truth
_BOXES_ONLY_CORRELATION, _BOXES_ONLY_MIN_COUNT = 0.95, 3
_AUGMENTED_COPY = re.compile(r"(.+)\.rf\.\w+")  # how Roboflow names the copies of one source image


def read_thumbnail(file: str) -> np.ndarray:
    """A `(32, 32)` uint8 grayscale thumbnail; blank for a file that Pillow cannot decode, such as a multi-band TIFF."""
    try:
        with Image.open(file) as image:
            image.draft("L", (4 * _SIDE, 4 * _SIDE))
            values = np.asarray(
                ImageOps.exif_transpose(image).convert("F").resize((_SIDE, _SIDE), Image.Resampling.BOX)
            )
        return ((values - values.min()) * (255 / max(np.ptp(values), 1e-9))).astype(np.uint8)  # also for 16 bits
    except (OSError, ValueError):
        return np.zeros((_SIDE, _SIDE), np.uint8)


def _draw_density_map(boxes: np.ndarray) -> np.ndarray:
    """One Gaussian per normalized `xywh` box, as a `(32, 32)` uint8 image."""
    cells = (np.arange(_SIDE) + 0.5) / _SIDE
    profiles = np.exp(-0.5 * ((cells - boxes[:, :2, None]) / (np.abs(boxes[:, 2:4, None]) / 5 + 0.02)) ** 2)
    density = profiles[:, 1].T @ profiles[:, 0]
    return (density * (255 / max(density.max(), 1e-9))).astype(np.uint8)


def _extract_texture(images: np.ndarray) -> np.ndarray:
    """Band-pass filtered, of unit norm: gradients would make unrelated images correlate, and noise related ones not."""
    values, (narrow, wide) = images.astype(np.float32), _BLUR_MATRICES
    texture = narrow @ values @ narrow.T - wide @ values @ wide.T
    return texture / np.sqrt(np.square(texture).sum(axis=(1, 2), keepdims=True)).clip(1e-3)


def _correlate_orientations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`(8, pair_count)` correlations, one row per flip and quarter turn of `second`."""
    variants = (np.rot90(operand, turns, (1, 2)) for operand in (second, second[:, ::-1]) for turns in range(4))
    return np.stack([np.einsum("nij,nij->n", first, variant) for variant in variants])


def _correlate_shifts(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`(shift_count, pair_count)` correlations, one row per circular shift of `second`."""
    shifts = np.arange(-_MAX_FRAME_SHIFT, _MAX_FRAME_SHIFT + 1)
    correlations = fft.irfft2(fft.rfft2(first) * fft.rfft2(second).conj())
    return correlations[:, shifts[:, None], shifts].reshape(len(first), len(shifts) ** 2).T


@dataclass(frozen=True)
class ImageSignatures:
    """What images are compared by. `thumbnails` is None where only the ground truth is known."""

    files: Sequence[str]
    box_counts: np.ndarray
    density_maps: np.ndarray
    thumbnails: np.ndarray | None

    @classmethod
    def from_ground_truth(cls, files: Sequence[str], boxes: Sequence[np.ndarray], *, read_images: bool) -> Self:
        """`boxes` holds each image's ground truth as normalized `xywh`."""
        thumbnails = np.stack(map_in_threads(read_thumbnail, files)) if read_images else None
        return cls(files, np.array(list(map(len, boxes))), np.stack(list(map(_draw_density_map, boxes))), thumbnails)

    def concatenate(self, other: Self) -> Self:
        assert self.thumbnails is not None and other.thumbnails is not None
        return type(self)(
            [*self.files, *other.files],
            np.concatenate([self.box_counts, other.box_counts]),
            np.concatenate([self.density_maps, other.density_maps]),
            np.concatenate([self.thumbnails, other.thumbnails]),
        )

    def find_copies(self) -> np.ndarray:
        """`(pair_count, 2)` indices of near-duplicates, in any orientation."""
        images = self.density_maps if self.thumbnails is None else self.thumbnails
        batches = np.array_split(images, len(images) // _BATCH_SIZE + 1)
        descriptors = np.concatenate([_compute_descriptors(batch) for batch in batches])
        count = min(_NEIGHBOR_COUNT + 1, len(images))
        neighbors = spatial.KDTree(descriptors).query(descriptors, range(1, count + 1), eps=1, workers=-1)[1]
        pairs = np.column_stack([np.arange(len(images)).repeat(count), neighbors.ravel()])
        pairs = np.unique(np.sort(pairs[pairs[:, 0] != pairs[:, 1]], axis=1), axis=0)
        return self._filter_similar(pairs, _correlate_orientations, _COPY_CORRELATIONS)

    def find_consecutive_frames(self) -> np.ndarray:
        """`(pair_count, 2)` indices of similar images that are adjacent in the natural order of their names."""
        order = sort_naturally(self.files)
        return self._filter_similar(np.column_stack([order[:-1], order[1:]]), _correlate_shifts, _FRAME_CORRELATIONS)

    def _filter_similar(
        self, pairs: np.ndarray, correlate: Callable[..., np.ndarray], minimums: Sequence[tuple[float, float]]
    ) -> np.ndarray:
        """The pairs whose thumbnails and density maps both correlate under one and the same transform."""

        def filter_batch(batch: np.ndarray) -> np.ndarray:
            box_correlations = correlate(*(_extract_texture(self.density_maps[operand]) for operand in batch.T))
            counts = self.box_counts[batch]
            if self.thumbnails is None:
                is_comparable = (counts[:, 0] == counts[:, 1]) & (counts[:, 0] >= _BOXES_ONLY_MIN_COUNT)
                return batch[box_correlations.max(axis=0) > np.where(is_comparable, _BOXES_ONLY_CORRELATION, 0.9999)]
            box_correlations[:, ~counts.any(axis=1)] = _BACKGROUND_CORRELATION
            is_plausible = box_correlations.max(axis=0) > min(minimum for _, minimum in minimums)
            batch, box_correlations = batch[is_plausible], box_correlations[:, is_plausible]
            pixel_correlations = correlate(*(_extract_texture(self.thumbnails[operand]) for operand in batch.T))
            return batch[
                np.any([(pixel_correlations > row[0]) & (box_correlations > row[1]) for row in minimums], axis=(0, 1))
            ]

        return np.concatenate(map_in_threads(filter_batch, np.array_split(pairs, len(pairs) // _BATCH_SIZE + 1)))


def _compute_descriptors(images: np.ndarray) -> np.ndarray:
    """Magnitudes of the lowest DCT coefficients, symmetrized so that flips and quarter turns do not change them."""
    magnitudes = np.abs(fft.dctn(_extract_texture(images), axes=(1, 2), norm="ortho"))
    rows, columns = np.triu_indices(_DESCRIPTOR_FREQUENCIES)
    return magnitudes[:, rows + 1, columns + 1] + magnitudes[:, columns + 1, rows + 1]


def _get_source_name(file: str) -> str | None:
    match = _AUGMENTED_COPY.fullmatch(_parse_path(file).stem)
    return match and match[1]


def _parse_path(file: str) -> PurePosixPath:
    return PurePosixPath(file.replace("\\", "/"))


def _pair_equal_keys(keys: Sequence[object]) -> np.ndarray:
    """Each index paired with the first index of the same key. None equals no other key."""
    first_indices: dict[object, int] = {}
    pairs = [(first_indices.setdefault(key, index), index) for index, key in enumerate(keys) if key is not None]
    return np.array(pairs, np.int64).reshape(-1, 2)


def sort_naturally(files: Sequence[str]) -> np.ndarray:
    """The indices of `files` in the order in which `frame_9` precedes `frame_10`."""
    keys = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), file) for file in files]
    return np.array(sorted(range(len(files)), key=keys.__getitem__), np.int64)


def find_components(pairs: np.ndarray, image_count: int) -> np.ndarray:
    """Each image's group id: its connected component in the graph of `pairs`, numbered by first appearance."""
    graph = sparse.coo_array((np.ones(len(pairs), np.bool_), tuple(pairs.T)), shape=(image_count, image_count))
    return sparse.csgraph.connected_components(graph, directed=False)[1].astype(np.int64)


def detect_groups(signatures: ImageSignatures) -> np.ndarray:
    """Each image's group id, from its pixels, ground truth and name."""
    by_name = _pair_equal_keys([_get_source_name(file) for file in signatures.files])
    pairs = np.concatenate([by_name, signatures.find_copies(), signatures.find_consecutive_frames()])
    return find_components(pairs, len(signatures.files))


def ensure_group_count(capture: Capture) -> Capture:
    """With fewer groups than folds, as in one long video, split them into two blocks of frames per fold."""
    groups, min_count = capture.get_group_ids(), STATISTICS.fold_count
    if groups.max() + 1 >= min_count:
        return capture
    order = sort_naturally(capture.files)
    for new_id in range(groups.max() + 1, min(2 * min_count, len(groups))):
        members = order[groups[order] == np.bincount(groups).argmax()]
        groups[members[len(members) // 2 :]] = new_id
    return replace(capture, groups=groups)


def match_groups(files: Sequence[str], pattern: str) -> np.ndarray:
    """Each image's group id, from the text that `pattern` captures in its name; an image without a match is alone.

    A pattern that contains `/` is searched in the whole path.
    """
    texts = [str(path) if "/" in pattern else path.name for path in map(_parse_path, files)]
    matches = [re.search(pattern, text) for text in texts]
    if not any(matches):
        raise PostoptError(f"groups='{pattern}' matches no image name; the first name is '{texts[0]}'")
    return find_components(_pair_equal_keys([match and (match.groups() or match[0]) for match in matches]), len(files))


def find_groups(option: str | bool | None, signatures: ImageSignatures) -> np.ndarray | None:
    """Each image's group id, as `groups=` asks."""
    if isinstance(option, str):
        return match_groups(signatures.files, option)
    return None if option is False else detect_groups(signatures)
