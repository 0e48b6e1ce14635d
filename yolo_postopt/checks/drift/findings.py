"""What `check` without labels can find. `report/drift.py` has the text for each finding."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from yolo_postopt.checks.findings import Finding

ImageSet = Literal["new", "tuning"]


@dataclass(frozen=True, kw_only=True)
class StatisticFinding(Finding):
    """A statistic's `measured` value, and its `recorded` mean. `class_name` is None for all classes together."""

    metric: str
    class_name: str | None
    recorded: float
    measured: float


class Drift(StatisticFinding):
    """The mean on the new images differs from the recorded one, beyond noise and beyond the tolerance."""


class AtypicalValue(StatisticFinding):
    """The value of one image is far from the recorded mean."""


class EmptyImage(Finding):
    """An image is atypical because it has no box."""


@dataclass(frozen=True)
class UncertainBoxes(Finding):
    """An image has boxes whose scores are near their thresholds."""

    box_count: int


@dataclass(frozen=True, kw_only=True)
class FrozenFrames(Finding):
    """Most images repeat one frame."""

    frozen_count: int
    image_count: int


@dataclass(frozen=True, kw_only=True)
class TooFewImages(Finding):
    """A set has too few independent images for a test."""

    image_set: ImageSet
    effective_count: int


@dataclass(frozen=True, kw_only=True)
class LowPower(Finding):
    """A set has so few independent images that the test detects large changes only."""

    image_set: ImageSet
    effective_count: int


@dataclass(frozen=True, kw_only=True)
class RelatedImages(Finding):
    """The new images count as fewer independent ones."""

    image_count: int
    effective_count: int


@dataclass(frozen=True)
class UnreadableFiles(Finding):
    files: Sequence[Path]


@dataclass(frozen=True, kw_only=True)
class SampledSource(Finding):
    """Only every `stride`-th image was checked."""

    stride: int
    total_count: int


class TruncatedVideo(Finding):
    """A video of unknown length has more frames than are checked."""
