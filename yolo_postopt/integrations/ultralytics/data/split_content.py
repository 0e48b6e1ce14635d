"""Comparing a split's images by content, whatever their names: with another split's, and with the training set's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from yolo_postopt.evaluation.groups import ImageSignatures, find_components, find_groups
from yolo_postopt.integrations.ultralytics.data.images import list_split_files
from yolo_postopt.integrations.ultralytics.data.split import Split
from yolo_postopt.utils.files import compute_fingerprint, hash_file
from yolo_postopt.utils.threads import map_in_threads


@dataclass(frozen=True)
class SplitContent:
    """A split with the digest, signature and group of each of its images."""

    split: Split
    digests: list[bytes]
    signatures: ImageSignatures
    groups: np.ndarray | None

    @classmethod
    def read(cls, split: Split, groups: str | bool | None) -> "SplitContent":
        boxes = [label["bboxes"] for label in split.dataset.labels]
        signatures = ImageSignatures.from_ground_truth(split.files, boxes, read_images=True)
        return cls(split, map_in_threads(hash_file, split.files), signatures, find_groups(groups, signatures))

    def compute_fingerprint(self) -> str:
        return compute_fingerprint([*self.digests, *self.split.label_bytes])

    def find_copies_in(self, other: "SplitContent", *, compare_pixels: bool) -> np.ndarray:
        """Return per image of `other` whether it copies one of these: in bytes, or with `compare_pixels` nearly."""
        digests = set(self.digests)
        is_copy = np.array([digest in digests for digest in other.digests])
        if compare_pixels:
            combined = self.signatures.concatenate(other.signatures)
            components = find_components(combined.find_copies(), len(combined.files))
            count = len(self.digests)
            is_copy |= np.isin(components[count:], components[:count]) & (other.signatures.box_counts > 0)
        return is_copy


def find_training_images(data: Mapping[str, Any], files: Sequence[str], digests: Sequence[bytes]) -> np.ndarray:
    """Return per file, with these `digests`, whether it has a byte copy in the data's `train` split."""
    try:
        training_files = list_split_files(data.get("train") or [])
    except FileNotFoundError:  # the training images need not be on this machine
        return np.zeros(len(files), np.bool_)
    sizes = set(map(os.path.getsize, files))
    same_size = [file for file in training_files if Path(file).is_file() and Path(file).stat().st_size in sizes]
    # Uncompressed images all have one size, so compare a part of each before reading it all.
    samples = set(map_in_threads(_read_middle, files)) if same_size else set()
    possible_copies = [
        file
        for file, sample in zip(same_size, map_in_threads(_read_middle, same_size), strict=True)
        if sample in samples
    ]
    training_digests = set(map_in_threads(hash_file, possible_copies))
    return np.array([digest in training_digests for digest in digests])


def _read_middle(path: str) -> bytes:
    with Path(path).open("rb") as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return file.read(256)
