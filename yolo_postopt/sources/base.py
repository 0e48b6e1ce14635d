"""The interface of a study's source, and the limits that apply to all sources."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.structures.class_map import MAX_CLASS_NAMES
from yolo_postopt.study.capture_provider import CaptureProvider
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.yaml_io import MAX_YAML_BYTES

_MAX_NAME_BYTES = MAX_YAML_BYTES // 5  # a recipe names a class up to three times

ImageReader = Callable[[str], np.ndarray | None]  # returns the BGR pixels for an entry of `Capture.files`


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a study's recipe and results record about its source.

    Attributes:
        settings: The options that name the source, and those that affect its captures.
        classes: The class ids that `classes=` selects; None for all.
        weights_fingerprint: The fingerprint that `Origin.weights` records; None without weights.
        seen_holdout_image_count: How many images of the holdout are left out, as the study or the training saw them.
    """

    settings: Mapping[str, Any]
    classes: tuple[int, ...] | None = None
    weights_fingerprint: str | None = None
    seen_holdout_image_count: int = 0


class CaptureSource(CaptureProvider):
    """A capture provider, with what `tune` needs to store a study and to report on it.

    Opening a source runs no network, so that invalid input fails first.
    """

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]:
        """The class names."""

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """All that determines the candidates and labels, including the fingerprints `model` and `data`."""

    @abstractmethod
    def get_provenance(self) -> Provenance:
        """Return what the study's files record about this source."""

    @abstractmethod
    def format_next_command(self, recipe_path: Path) -> str:
        """Return the command that uses the saved recipe."""

    def get_image_reader(self) -> ImageReader | None:
        """Return the function that reads an image for the report; None if `Capture.files` are not paths."""
        return None


def validate_name_limits(names: Sequence[str]) -> None:
    if len(names) > MAX_CLASS_NAMES:
        raise PostoptError(f"{len(names):,} classes are above the limit of {MAX_CLASS_NAMES:,}")
    byte_count = len("".join(names).encode())
    if byte_count > _MAX_NAME_BYTES:
        raise PostoptError(
            f"the class names have {byte_count:,} bytes together, above the limit of {_MAX_NAME_BYTES:,}"
        )


def validate_split_size(image_count: int, ground_truth_count: int, name: str) -> None:
    if not ground_truth_count:
        raise PostoptError(
            f"split '{name}' has no labels, and a study needs them. Without labels, use the pretrained preset: "
            "postprocess=auto"
        )
    if image_count < STATISTICS.fold_count:
        raise PostoptError(
            f"split '{name}' has {image_count} images, and a study needs at least {STATISTICS.fold_count}"
        )
