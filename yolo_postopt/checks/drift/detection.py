"""The drift test: comparing a recipe's output on unlabeled images with its reference statistics."""

from collections.abc import Iterator, Sequence

import numpy as np

from yolo_postopt.checks.drift import findings, label_selection
from yolo_postopt.checks.drift.config import DRIFT
from yolo_postopt.checks.drift.frozen_frames import count_frozen_frames
from yolo_postopt.checks.drift.observations import Observation, ObservedSource
from yolo_postopt.checks.drift.results import DriftResult, DriftStatistic, ImageToLabel
from yolo_postopt.checks.drift.significance import Comparison, compare_summaries
from yolo_postopt.checks.drift.unlabeled_groups import group_unlabeled_images
from yolo_postopt.checks.findings import Finding
from yolo_postopt.evaluation.image_statistics import BOX_COUNT_KEY, compute_image_values
from yolo_postopt.evaluation.reference_statistics import (
    read_reference_statistics,
    summarize_values,
)
from yolo_postopt.inference.postprocessor import apply_thresholds
from yolo_postopt.recipe.reference_statistics import ReferenceStatistics
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.errors import PostoptError

_DECIMALS = 4


def check_drift(source: ObservedSource, reference_statistics: ReferenceStatistics) -> DriftResult:
    """Test the observations of `source` against `reference_statistics`, and note the images that they leave out."""
    result = check_observations(source.observations, reference_statistics, source.names, source.score_thresholds)
    return result.prepend_findings(notes=list(_find_omitted_images(source)))


def _find_omitted_images(source: ObservedSource) -> Iterator[Finding]:
    if source.unreadable_files:
        yield findings.UnreadableFiles(source.unreadable_files)
    if source.stride > 1:
        yield findings.SampledSource(stride=source.stride, total_count=source.total_count)
    elif len(source.observations) == DRIFT.max_images > source.total_count:
        yield findings.TruncatedVideo()


def check_observations(
    observations: Sequence[Observation],
    reference_statistics: ReferenceStatistics,
    names: Sequence[str],
    score_thresholds: np.ndarray,
) -> DriftResult:
    """Test `observations` against `reference_statistics`. `score_thresholds` is the recipe's class table."""
    recorded = read_reference_statistics(reference_statistics, names)
    if not recorded:
        raise PostoptError("origin.output has no statistic that this release knows; tune again")

    detections = Detections.concatenate([observation.detections for observation in observations])
    image_sizes = np.array([observation.size for observation in observations], np.float32)
    groups = group_unlabeled_images(
        names=[observation.name for observation in observations],
        thumbnails=np.stack([observation.thumbnail for observation in observations]),
        detections=detections,
        image_sizes=image_sizes,
    )
    values = compute_image_values(
        detections.filter(apply_thresholds(score_thresholds, detections)),
        image_sizes=image_sizes,
        pixel_values=np.stack([observation.pixel_values for observation in observations]),
        class_ids={key.class_id for key in recorded if key.class_id is not None},
    )
    is_frame = np.array([observation.frame is not None for observation in observations])
    is_sequence = bool(is_frame.any() or np.mean(groups[1:] == groups[:-1]) >= DRIFT.min_sequence_fraction)
    measured = summarize_values(values, groups, is_sequence=is_sequence)
    comparisons = compare_summaries(recorded, measured)

    rankings = [
        label_selection.rank_atypical_images(values, recorded=recorded, comparisons=comparisons, names=names),
        label_selection.rank_uncertain_images(detections, score_thresholds),
    ]
    reasons_by_image = label_selection.select_images_to_label(rankings, groups, is_frame)
    effective_counts: dict[findings.ImageSet, int] = {
        "new": measured[BOX_COUNT_KEY][2],
        "tuning": max((count for _, _, count in reference_statistics.overall.values()), default=0),
    }
    return DriftResult(
        image_count=len(observations),
        failures=list(_find_failures(observations, comparisons, names)),
        undecided=list(_find_missing_evidence(effective_counts)),
        notes=list(_find_weak_evidence(effective_counts, len(observations))),
        statistics=[_create_statistic(comparison, names) for comparison in comparisons],
        images_to_label=[
            ImageToLabel(file=observations[image].file, frame=observations[image].frame, reason=reason)
            for image, reason in reasons_by_image.items()
        ],
    )


def _find_failures(
    observations: Sequence[Observation], comparisons: Sequence[Comparison], names: Sequence[str]
) -> Iterator[Finding]:
    frozen_count = count_frozen_frames([observation.pixel_sample for observation in observations])
    if frozen_count > DRIFT.max_frozen_fraction * len(observations):
        yield findings.FrozenFrames(frozen_count=frozen_count, image_count=len(observations))
    for comparison in comparisons:
        if comparison.has_drifted:
            yield findings.Drift(
                metric=comparison.key.metric,
                class_name=comparison.key.get_class_name(names),
                recorded=comparison.recorded,
                measured=comparison.measured,
            )


def _find_missing_evidence(effective_counts: dict[findings.ImageSet, int]) -> Iterator[Finding]:
    for image_set, effective_count in effective_counts.items():
        if effective_count < DRIFT.min_images:
            yield findings.TooFewImages(image_set=image_set, effective_count=effective_count)


def _find_weak_evidence(effective_counts: dict[findings.ImageSet, int], image_count: int) -> Iterator[Finding]:
    if effective_counts["new"] < DRIFT.min_independent_fraction * image_count:
        yield findings.RelatedImages(image_count=image_count, effective_count=effective_counts["new"])
    for image_set, effective_count in effective_counts.items():
        if DRIFT.min_images <= effective_count < DRIFT.min_informative_images:
            yield findings.LowPower(image_set=image_set, effective_count=effective_count)


def _create_statistic(comparison: Comparison, names: Sequence[str]) -> DriftStatistic:
    return DriftStatistic(
        metric=comparison.key.metric,
        class_name=comparison.key.get_class_name(names),
        reference=round(comparison.recorded, _DECIMALS),
        value=round(comparison.measured, _DECIMALS),
        passed=not comparison.has_drifted,
    )
