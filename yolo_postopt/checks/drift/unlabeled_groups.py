"""Groups of related images without labels: a model's boxes stand for the ground truth."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from yolo_postopt.evaluation.groups import ImageSignatures, detect_groups, sort_naturally
from yolo_postopt.evaluation.image_statistics import list_normalized_boxes
from yolo_postopt.structures.detections import Detections

_THUMBNAIL_SIZE = (32, 32)  # must equal the size of the thumbnails in `ImageSignatures`
_MIN_SAMPLE_COUNT = 8  # frames, for judging whether a chain falls apart at a stride


def create_thumbnail(image: Image.Image) -> np.ndarray:
    """Return the `(32, 32)` grayscale thumbnail for `group_unlabeled_images`."""
    return np.asarray(image.convert("L").resize(_THUMBNAIL_SIZE, Image.Resampling.BOX))


def group_unlabeled_images(
    *, names: Sequence[str], thumbnails: np.ndarray, detections: Detections, image_sizes: np.ndarray
) -> np.ndarray:
    """Return each image's group, numbered from 0. The natural order of `names` is that of a video's frames."""
    boxes = list_normalized_boxes(detections, image_sizes)
    signatures = ImageSignatures.from_ground_truth(names, boxes, read_images=False)
    signatures = replace(signatures, thumbnails=thumbnails)
    groups = detect_groups(signatures)
    order = sort_naturally(names)
    for group in np.flatnonzero(np.bincount(groups) >= 2 * _MIN_SAMPLE_COUNT):
        members = order[groups[order] == group]
        groups[members] = groups.max() + 1 + _split_chain(signatures, members)
    return np.unique(groups, return_inverse=True)[1]


def _split_chain(signatures: ImageSignatures, members: np.ndarray) -> np.ndarray:
    """Return subgroups of a group. In a video each frame resembles the next, however often the content is replaced.

    The group is cut into blocks of the smallest stride at which most frames are unrelated.
    """
    stride = 2
    while len(members[::stride]) >= _MIN_SAMPLE_COUNT:
        sample = members[::stride]
        subgroups = detect_groups(_select_signatures(signatures, sample))
        if subgroups.max() + 1 > len(sample) / 2:
            return subgroups[np.arange(len(members)) // stride]
        stride *= 2
    return np.zeros(len(members), np.int64)


def _select_signatures(signatures: ImageSignatures, images: np.ndarray) -> ImageSignatures:
    assert signatures.thumbnails is not None
    return ImageSignatures(
        files=[signatures.files[image] for image in images],
        box_counts=signatures.box_counts[images],
        density_maps=signatures.density_maps[images],
        thumbnails=signatures.thumbnails[images],
    )
