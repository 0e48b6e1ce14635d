"""The statistical constants of `check` without labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from yolo_postopt.evaluation.image_statistics import PIXEL_METRICS

_RATE_FRACTIONS = {
    "boxes_per_image": 0.15,
    "empty_fraction": 0.1,
    "score": 0.1,
    "box_size": 0.3,
    **dict.fromkeys(PIXEL_METRICS, 0.05),
}
_TOLERANCES = {
    "boxes_per_image": 0.15,
    "empty_fraction": 0.05,
    "score": 0.03,
    "box_size": 0.1,
    "brightness": 0.25,
    "contrast": 0.25,
    "sharpness": 0.16,
}


@dataclass(frozen=True, kw_only=True)
class DriftConfig:
    # The test
    false_alarm_rate: float = 0.025  # of all statistics together
    # Each metric's fraction of that rate. The statistics of single classes divide the remainder.
    rate_fractions: Mapping[str, float] = field(default_factory=_RATE_FRACTIONS.copy)
    # A smaller change passes, however certain it is: a difference for `empty_fraction` and `score`, else a log ratio.
    tolerances: Mapping[str, float] = field(default_factory=_TOLERANCES.copy)
    min_skewed_images: int = 10  # independent images, below which a mean of counts is far from normal
    min_class_boxes: int = 10  # in both sets together

    # The images of `source=`
    min_images: int = 10
    max_images: int = 10_000
    min_informative_images: int = 30
    min_independent_fraction: float = 0.9  # of the images, below which their effective count is noted
    max_frozen_fraction: float = 0.5
    max_frozen_difference: float = 0.5  # in gray levels per pixel, which is below the noise of a live sensor
    min_sequence_fraction: float = 0.25  # of image files related to their predecessor, from which they count as a video

    # Images to label
    max_images_to_label: int = 20
    uncertain_score_ratio: float = 1.5  # to the threshold, in either direction
    atypical_deviations: float = 2.5


DRIFT = DriftConfig()
