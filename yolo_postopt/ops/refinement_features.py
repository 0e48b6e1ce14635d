"""The input of the refiner, for both back ends. docs/reference/steps.md defines each value.

A released prior reads the leading features in this order, so a new one is appended. No feature depends on the image's
size or on the unit of the coordinates, which an export and a COCO file do not share with predict.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from yolo_postopt.ops.dispatch import operation
from yolo_postopt.ops.elementwise import clip, log
from yolo_postopt.ops.rescoring import REFERENCE_SIZE, compute_retained_scores
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_CONF, SizeFrame
from yolo_postopt.utils.jit import formula

FEATURE_COUNT = 27
TERM_COUNT = 6
MIN_NEIGHBOR_IOU = 0.3
MIN_SIDE = 1e-3  # in pixels; keeps the logarithm of a side finite
AGREEMENT_MARGIN = 1e-4  # a box without neighbors has an agreement of 1
MAX_ROTATED_IOU = 0.995  # counts as 1: above it, ProbIoU in float32 is mostly rounding error
_MIN_SCORE = 1e-4
_LOG_REFERENCE_SIZE = math.log(REFERENCE_SIZE)
_MIN_LOG_SIZE = math.log(1e-3 / REFERENCE_SIZE)
_MAX_LOG_SIZE = math.log(1 / REFERENCE_SIZE)


class Neighborhood(NamedTuple):
    """The measurements of a box and its neighbors, with one value per box in each field, and four in an offset.

    A candidate's *vote* is its score times its view's weight. Its *closeness* to a box of its class is their IoU,
    rescaled from `MIN_NEIGHBOR_IOU` to 1 onto 0 to 1. A *better* box has the same class and an earlier row. A number
    in a field's name is an exponent.

    Attributes:
        log_width, log_height: The logarithms of the sides in pixels. The longer side of an oriented box is its width.
        log_gain_x, log_gain_y: The logarithms of the factors from pixels to fractions of the size frame.
        candidate_score: The score of the candidate that the box came from.
        class_max, class_sum: The maximum score and the sum of the votes of the candidates of its class.
        class_weight: The sum of vote times score over those candidates.
        class_log_width, class_log_height: The sums of vote times score times the logarithm of each side.
        image_max: The maximum score of the candidates of any class.
        support_1, support_2, support_4, support_8: The sum of vote times a power of the closeness.
        count_4: The sum of view weight times a power of the closeness.
        rank: The number of better boxes.
        max_iou: The maximum IoU with a better box.
        overlap_score_2, overlap_score_4: The maximum over the better boxes of score times a power of the IoU.
        overlap_score_sum: The sum over the better boxes of score times the squared IoU.
        inside, outside: The maximum over the better boxes of score times a squared fraction: the intersection over
            the box's own area for `inside`, and over the better box's area for `outside`.
        agreement_1, agreement_4: Each view has a maximum of score times a power of the closeness. This is their
            weighted mean over the largest of them, and 1 for a single view.
        concentration: The sum of the squared view weights.
        offset_1, offset_4: The sum of vote times a power of the closeness times the candidate's box minus the box, in
            units of the sides of the box's bounding box.
    """

    log_width: Any
    log_height: Any
    log_gain_x: Any
    log_gain_y: Any
    candidate_score: Any
    class_max: Any
    class_sum: Any
    class_weight: Any
    class_log_width: Any
    class_log_height: Any
    image_max: Any
    support_1: Any
    support_2: Any
    support_4: Any
    support_8: Any
    count_4: Any
    rank: Any
    max_iou: Any
    overlap_score_2: Any
    overlap_score_4: Any
    overlap_score_sum: Any
    inside: Any
    outside: Any
    agreement_1: Any
    agreement_4: Any
    concentration: Any
    offset_1: Any
    offset_4: Any


class Features(NamedTuple):
    """The values that the refiner reads for each box, as arrays whose leading axes are those of the scores.

    Attributes:
        inputs: `FEATURE_COUNT` values for the network.
        terms: `TERM_COUNT` values, for which each class has its own coefficients.
        logits: The logit of the box's score.
        offsets: Four values from the box to a wide weighted mean of its neighboring candidates, then to a narrow one.
        scales: The mean of the logarithms of its sides, as fractions of the size frame.
        retained_scores: Its minimum new score where no fit covers it. It is 0 unless Ultralytics would report the box.
    """

    inputs: Any
    terms: Any
    logits: Any
    offsets: Any
    scales: Any
    retained_scores: Any


@operation
def measure_features(
    detections: Detections, candidates: Candidates, view_weights: np.ndarray, size_frame: SizeFrame
) -> Features:
    """Return the features of each box, from its neighbors in `detections` and `candidates`. `view_weights` sum to 1."""
    raise NotImplementedError


@formula
def compute_features(scores: Any, neighborhood: Neighborhood) -> Features:
    """Return the features of boxes with these `scores`. A field with several values per box is a tuple of them."""
    scores = clip(scores, _MIN_SCORE, 1 - _MIN_SCORE)
    candidate_scores = clip(neighborhood.candidate_score, _MIN_SCORE, 1.0)
    logits = log(scores / (1 - scores))
    # Each support is relative to the box's own candidate. The margin keeps a box without neighbors finite.
    support_1 = neighborhood.support_1 / candidate_scores + 0.01
    support_2 = neighborhood.support_2 / candidate_scores + 0.01
    support_4 = neighborhood.support_4 / candidate_scores + 0.01
    support_8 = neighborhood.support_8 / candidate_scores + 0.01
    wide = neighborhood.offset_1
    wide_sum = support_1 * candidate_scores
    narrow = neighborhood.offset_4
    narrow_sum = support_4 * candidate_scores
    wide_offsets = wide[0] / wide_sum, wide[1] / wide_sum, wide[2] / wide_sum, wide[3] / wide_sum
    left, top = narrow[0] / narrow_sum, narrow[1] / narrow_sum
    right, bottom = narrow[2] / narrow_sum, narrow[3] / narrow_sum
    class_weights = neighborhood.class_weight + 0.05
    width_gaps = (neighborhood.class_log_width - neighborhood.class_weight * neighborhood.log_width) / class_weights
    height_gaps = (neighborhood.class_log_height - neighborhood.class_weight * neighborhood.log_height) / class_weights
    inputs = (
        logits,
        4 * scores,
        log(scores / candidate_scores),
        log(support_1 + 0.1),
        log(support_4 + 0.1),
        log(support_8 + 0.1),
        log(1.01 - support_2 / support_1),
        log(1.01 - support_8 / support_4),
        log(neighborhood.count_4 + 0.1),
        log(abs(left) + abs(top) + abs(right) + abs(bottom) + 0.012),
        5 * (right - left + bottom - top),
        log(neighborhood.rank + 1),
        3 * neighborhood.max_iou,
        4 * neighborhood.overlap_score_2,
        log(neighborhood.overlap_score_4 / scores + 0.02),
        log(neighborhood.overlap_score_sum / scores + 0.02),
        4 * neighborhood.inside,
        4 * neighborhood.outside,
        log(neighborhood.class_max + 1e-3),
        log(neighborhood.class_sum + 1e-3),
        log(neighborhood.image_max + 1e-3),
        clip(width_gaps + height_gaps, -6.0, 6.0),
        clip(abs(width_gaps) + abs(height_gaps), 0.0, 6.0),
        clip(abs(neighborhood.log_width - neighborhood.log_height), 0.0, 3.0),
        4 * (1 - neighborhood.agreement_1),
        4 * (1 - neighborhood.agreement_4),
        2 * (1 - neighborhood.concentration),
    )
    widths = clip(
        neighborhood.log_width + (neighborhood.log_gain_x - _LOG_REFERENCE_SIZE), _MIN_LOG_SIZE, _MAX_LOG_SIZE
    )
    heights = clip(
        neighborhood.log_height + (neighborhood.log_gain_y - _LOG_REFERENCE_SIZE), _MIN_LOG_SIZE, _MAX_LOG_SIZE
    )
    scales = (widths + heights) / 2
    terms = logits * 0 + 1, logits / 4, widths, heights, scales * scales / 2, clip(abs(widths - heights), 0.0, 3.0)
    is_reported = (scores > DEFAULT_CONF) & (neighborhood.max_iou < 0.5)
    retained_scores = compute_retained_scores(scores) * is_reported  # a product serves both numbers and tensors
    offsets = wide_offsets + (left, top, right, bottom)  # noqa: RUF005
    return Features(
        inputs=inputs, terms=terms, logits=logits, offsets=offsets, scales=scales, retained_scores=retained_scores
    )
