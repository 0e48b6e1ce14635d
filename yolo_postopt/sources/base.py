"""The interface of a source, and the limits that apply to all."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.structures.class_map import MAX_CLASS_NAMES
from yolo_postopt.study.search.view_space import ViewSearchSpace
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.yaml_io import MAX_YAML_BYTES

_MAX_NAME_BYTES = MAX_YAML_BYTES // 5  # a recipe names a class up to three times


class CaptureSource:
    """The constructor of a subclass does no long work, so that invalid input fails first.

    Attributes:
        identity: All that determines the capture, including the fingerprints `model` and `data`.
        settings: What `results.json` records about the source.
        classes: The class ids that `classes=` selects; None for all.
        weights_fingerprint: That of `Origin.weights`, if there are weights.
        training_image_count: How many of the images the model was trained on, as far as that is known.
        seen_holdout_image_count: How many images `load_holdout` leaves out, as the study or the training saw them.
        read_image: Returns the BGR pixels for an entry of `Capture.files`; None if those are not paths.
    """

    names: tuple[str, ...]
    identity: dict[str, Any]
    settings: dict[str, Any]
    classes: tuple[int, ...] | None = None
    weights_fingerprint: str | None = None
    training_image_count = 0
    seen_holdout_image_count = 0
    read_image: Callable[[str], np.ndarray | None] | None = None

    def resume_study(self, stored_settings: Mapping[str, Any]) -> None:
        """Prepare for the stored Optuna study that has these settings. Call it before `load_capture`."""

    def load_capture(self) -> tuple[Capture, ViewSearchSpace]:
        """Return the capture to tune on, and the views that are its sources."""
        raise NotImplementedError

    def load_holdout(self, sources: Sequence[int]) -> Capture:
        """Return the holdout, with these of the study's views."""
        raise NotImplementedError

    def format_next_command(self, recipe_path: Path) -> str:
        """Return the command that uses the saved recipe."""
        raise NotImplementedError


def validate_name_limits(names: Sequence[str]) -> None:
    if len(names) > MAX_CLASS_NAMES:
        raise PostoptError(f"{len(names):,} classes are above the limit of {MAX_CLASS_NAMES:,}")
    if (size := len("".join(names).encode())) > _MAX_NAME_BYTES:
        raise PostoptError(f"the class names have {size:,} bytes together, above the limit of {_MAX_NAME_BYTES:,}")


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
