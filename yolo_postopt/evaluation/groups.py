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
_NARROW_BLUR = ndimage.gaussian_filter1d(np.eye(_SIDE, dtype=np.float32), sigma=0.6, axis=0)
_WIDE_BLUR = ndimage.gaussian_filter1d(np.eye(_SIDE, dtype=np.float32), sigma=2, axis=0)
_DESCRIPTOR_FREQUENCIES = 6
_NEIGHBOR_COUNT = 6
_BATCH_SIZE = 512
_MAX_FRAME_SHIFT = 3  # cells
# Minimum correlations of (thumbnails, density maps). A pair of images must reach one row of them.
_COPY_CORRELATIONS = ((0.9, 0.85), (0.6, 0.995))
_FRAME_CORRELATIONS = ((0.6, 0.6),)
_BACKGROUND_CORRELATION = 0.95  # assumed for the density maps of two images without ground truth
# Without thumbnails, two images with the same number of boxes, at least the minimum, must exceed the first correlation.
# Any other pair must exceed the second.
_BOXES_ONLY_MIN_COUNT = 3
_BOXES_ONLY_CORRELATION = 0.95
_IDENTICAL_CORRELATION = 0.9999
_AUGMENTED_COPY = re.compile(r"(.+)\.rf\.\w+")  # how Roboflow names the copies of one original image

_Correlator = Callable[[np.ndarray, np.ndarray], np.ndarray]


def read_thumbnail(file: str) -> np.ndarray:
    """Return a `(32, 32)` uint8 grayscale thumbnail. It is blank if Pillow cannot decode `file` (a multi-band TIFF)."""
    try:
        with Image.open(file) as image:
            image.draft("L", (4 * _SIDE, 4 * _SIDE))
            grayscale = ImageOps.exif_transpose(image).convert("F")
            values = np.asarray(grayscale.resize((_SIDE, _SIDE), Image.Resampling.BOX))
        scale = 255 / max(np.ptp(values), 1e-9)  # normalizing the range also supports 16-bit images
        return ((values - values.min()) * scale).astype(np.uint8)
    except (OSError, ValueError):
        return np.zeros((_SIDE, _SIDE), np.uint8)


def _draw_density_map(boxes: np.ndarray) -> np.ndarray:
    """Return a `(32, 32)` uint8 image with one Gaussian per normalized `xywh` box."""
    cells = (np.arange(_SIDE) + 0.5) / _SIDE
    centers = boxes[:, :2, None]
    deviations = np.abs(boxes[:, 2:4, None]) / 5 + 0.02
    profiles = np.exp(-0.5 * ((cells - centers) / deviations) ** 2)
    density = profiles[:, 1].T @ profiles[:, 0]
    return (density * (255 / max(density.max(), 1e-9))).astype(np.uint8)


def _extract_texture(images: np.ndarray) -> np.ndarray:
    """Return `images` band-pass filtered and scaled to unit norm.

    Smooth gradients would make unrelated images correlate, and noise would keep related ones from correlating.
    """
    values = images.astype(np.float32)
    texture = _NARROW_BLUR @ values @ _NARROW_BLUR.T - _WIDE_BLUR @ values @ _WIDE_BLUR.T
    norms = np.sqrt(np.square(texture).sum(axis=(1, 2), keepdims=True))
    return texture / norms.clip(1e-3)


def _correlate_orientations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return `(8, pair_count)` correlations, one row per flip and quarter turn of `second`."""
    variants = (np.rot90(operand, turns, (1, 2)) for operand in (second, second[:, ::-1]) for turns in range(4))
    return np.stack([np.einsum("nij,nij->n", first, variant) for variant in variants])


def _correlate_shifts(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return `(shift_count, pair_count)` correlations, one row per circular shift of `second`."""
    shifts = np.arange(-_MAX_FRAME_SHIFT, _MAX_FRAME_SHIFT + 1)
    correlations = fft.irfft2(fft.rfft2(first) * fft.rfft2(second).conj())
    return correlations[:, shifts[:, None], shifts].reshape(len(first), len(shifts) ** 2).T


def _correlate_pairs(images: np.ndarray, pairs: np.ndarray, correlate: _Correlator) -> np.ndarray:
    """Return `(transform_count, pair_count)` correlations between the textures of the two images of each pair."""
    return correlate(_extract_texture(images[pairs[:, 0]]), _extract_texture(images[pairs[:, 1]]))


def _split_batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, len(rows) // _BATCH_SIZE + 1)


@dataclass(frozen=True, kw_only=True)
class ImageSignatures:
    """The data by which images are compared. `thumbnails` is None where only the ground truth is known."""

    files: Sequence[str]
    box_counts: np.ndarray
    density_maps: np.ndarray
    thumbnails: np.ndarray | None

    @classmethod
    def from_ground_truth(cls, files: Sequence[str], boxes: Sequence[np.ndarray], *, read_images: bool) -> Self:
        """Create the signatures of `files`. `boxes` holds each image's ground truth as normalized `xywh`."""
        return cls(
            files=files,
            box_counts=np.array([len(image_boxes) for image_boxes in boxes]),
            density_maps=np.stack([_draw_density_map(image_boxes) for image_boxes in boxes]),
            thumbnails=np.stack(map_in_threads(read_thumbnail, files)) if read_images else None,
        )

    def concatenate(self, other: Self) -> Self:
        assert self.thumbnails is not None and other.thumbnails is not None
        return type(self)(
            files=[*self.files, *other.files],
            box_counts=np.concatenate([self.box_counts, other.box_counts]),
            density_maps=np.concatenate([self.density_maps, other.density_maps]),
            thumbnails=np.concatenate([self.thumbnails, other.thumbnails]),
        )

    def find_copies(self) -> np.ndarray:
        """Return `(pair_count, 2)` indices of near-duplicates, in any orientation."""
        images = self.density_maps if self.thumbnails is None else self.thumbnails
        descriptors = np.concatenate([_compute_descriptors(batch) for batch in _split_batches(images)])
        return self._filter_similar(_pair_nearest_neighbors(descriptors), _correlate_orientations, _COPY_CORRELATIONS)

    def find_consecutive_frames(self) -> np.ndarray:
        """Return `(pair_count, 2)` indices of similar images that are adjacent in the natural order of their names."""
        order = sort_naturally(self.files)
        pairs = np.column_stack([order[:-1], order[1:]])
        return self._filter_similar(pairs, _correlate_shifts, _FRAME_CORRELATIONS)

    def _filter_similar(
        self, pairs: np.ndarray, correlate: _Correlator, minimums: Sequence[tuple[float, float]]
    ) -> np.ndarray:
        """Return the pairs whose thumbnails and density maps both correlate under one and the same transform."""
        filtered = map_in_threads(lambda batch: self._filter_batch(batch, correlate, minimums), _split_batches(pairs))
        return np.concatenate(filtered)

    def _filter_batch(
        self, pairs: np.ndarray, correlate: _Correlator, minimums: Sequence[tuple[float, float]]
    ) -> np.ndarray:
        box_correlations = _correlate_pairs(self.density_maps, pairs, correlate)
        box_counts = self.box_counts[pairs]
        if self.thumbnails is None:
            is_comparable = (box_counts[:, 0] == box_counts[:, 1]) & (box_counts[:, 0] >= _BOXES_ONLY_MIN_COUNT)
            min_correlations = np.where(is_comparable, _BOXES_ONLY_CORRELATION, _IDENTICAL_CORRELATION)
            return pairs[box_correlations.max(axis=0) > min_correlations]

        box_correlations[:, ~box_counts.any(axis=1)] = _BACKGROUND_CORRELATION
        is_plausible = box_correlations.max(axis=0) > min(box_minimum for _, box_minimum in minimums)
        pairs = pairs[is_plausible]
        box_correlations = box_correlations[:, is_plausible]
        pixel_correlations = _correlate_pairs(self.thumbnails, pairs, correlate)
        is_similar = np.zeros(len(pairs), np.bool_)
        for pixel_minimum, box_minimum in minimums:
            is_similar |= ((pixel_correlations > pixel_minimum) & (box_correlations > box_minimum)).any(axis=0)
        return pairs[is_similar]


def _pair_nearest_neighbors(descriptors: np.ndarray) -> np.ndarray:
    """Return `(pair_count, 2)` distinct pairs of an image and one of its approximate nearest neighbors."""
    count = min(_NEIGHBOR_COUNT + 1, len(descriptors))  # an image is its own nearest neighbor
    _, neighbors = spatial.KDTree(descriptors).query(descriptors, range(1, count + 1), eps=1, workers=-1)
    pairs = np.column_stack([np.arange(len(descriptors)).repeat(count), neighbors.ravel()])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return np.unique(np.sort(pairs, axis=1), axis=0)


def _compute_descriptors(images: np.ndarray) -> np.ndarray:
    """Return the magnitudes of the lowest DCT coefficients, symmetrized to be invariant to flips and quarter turns."""
    magnitudes = np.abs(fft.dctn(_extract_texture(images), axes=(1, 2), norm="ortho"))
    rows, columns = np.triu_indices(_DESCRIPTOR_FREQUENCIES)
    return magnitudes[:, rows + 1, columns + 1] + magnitudes[:, columns + 1, rows + 1]


def _get_original_name(file: str) -> str | None:
    """Return the name of the image of which `file` is an augmented copy, or None if it is not one."""
    match = _AUGMENTED_COPY.fullmatch(_parse_path(file).stem)
    return match[1] if match else None


def _parse_path(file: str) -> PurePosixPath:
    return PurePosixPath(file.replace("\\", "/"))


def _pair_equal_keys(keys: Sequence[object]) -> np.ndarray:
    """Return each index paired with the first index of the same key. A key of None is paired with nothing."""
    first_indices: dict[object, int] = {}
    pairs = []
    for index, key in enumerate(keys):
        if key is not None:
            first_index = first_indices.setdefault(key, index)
            pairs.append((first_index, index))
    return np.array(pairs, np.int64).reshape(-1, 2)


def sort_naturally(files: Sequence[str]) -> np.ndarray:
    """Return the indices of `files` in the order in which `frame_9` precedes `frame_10`."""
    keys = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), file) for file in files]
    return np.array(sorted(range(len(files)), key=keys.__getitem__), np.int64)


def find_components(pairs: np.ndarray, image_count: int) -> np.ndarray:
    """Return each image's group id: its connected component in the graph of `pairs`, numbered by first appearance."""
    graph = sparse.coo_array((np.ones(len(pairs), np.bool_), tuple(pairs.T)), shape=(image_count, image_count))
    _, components = sparse.csgraph.connected_components(graph, directed=False)
    return components.astype(np.int64)


def detect_groups(signatures: ImageSignatures) -> np.ndarray:
    """Return each image's group id, from its pixels, ground truth and name."""
    name_pairs = _pair_equal_keys([_get_original_name(file) for file in signatures.files])
    pairs = np.concatenate([name_pairs, signatures.find_copies(), signatures.find_consecutive_frames()])
    return find_components(pairs, len(signatures.files))


def ensure_group_count(capture: Capture) -> Capture:
    """Return `capture` with at least as many groups as folds.

    If it has fewer, as one long video does, the largest group is halved until there are two blocks of frames per fold.
    """
    groups = capture.get_group_ids()
    group_count = groups.max() + 1
    if group_count >= STATISTICS.fold_count:
        return capture
    order = sort_naturally(capture.files)
    for new_id in range(group_count, min(2 * STATISTICS.fold_count, len(groups))):
        largest_group = np.bincount(groups).argmax()
        members = order[groups[order] == largest_group]
        groups[members[len(members) // 2 :]] = new_id
    return replace(capture, groups=groups)


def _get_match_key(match: re.Match[str] | None) -> object:
    """Return the text of the capture groups, or of the whole match if the pattern has none. None without a match."""
    if match is None:
        return None
    return match.groups() or match[0]


def match_groups(files: Sequence[str], pattern: str) -> np.ndarray:
    """Return each image's group id, from the text that `pattern` captures in its name.

    An image without a match is a group of its own. A pattern that contains `/` is searched in the whole path.
    """
    texts = [str(path) if "/" in pattern else path.name for path in map(_parse_path, files)]
    matches = [re.search(pattern, text) for text in texts]
    if not any(matches):
        raise PostoptError(f"groups='{pattern}' matches no image name; the first name is '{texts[0]}'")
    pairs = _pair_equal_keys([_get_match_key(match) for match in matches])
    return find_components(pairs, len(files))


def find_groups(option: str | bool | None, signatures: ImageSignatures) -> np.ndarray | None:
    """Return each image's group id for the value `option` of `groups=`, or None if grouping is disabled."""
    if isinstance(option, str):
        return match_groups(signatures.files, option)
    return None if option is False else detect_groups(signatures)
