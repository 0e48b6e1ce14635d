"""The result of `check` without labels, as text and as the content of `check.json`."""

from typing import Any

from yolo_postopt.checks.drift import findings
from yolo_postopt.checks.drift.config import DRIFT
from yolo_postopt.checks.drift.results import DriftResult, DriftStatistic, ImageToLabel
from yolo_postopt.checks.findings import Finding
from yolo_postopt.report.console import format_table

_MAX_LISTED_IMAGES = 10


def serialize_drift(result: DriftResult) -> dict[str, Any]:
    """Return `result` as JSON values, with each finding as text."""
    values = result.to_dict_with_findings(format_drift_finding)
    for stored_image, image in zip(values["images_to_label"], result.images_to_label, strict=True):
        stored_image["reason"] = format_drift_finding(image.reason)
    return values


def format_drift(result: DriftResult) -> str:
    """Return the statistics, the notes and the first images to label. The command adds the outcome."""
    header = [f"{result.image_count:,} images", "tuning", "now", ""]
    sections = [format_table([header, *map(_format_statistic, result.statistics)])]
    if result.notes:
        sections.append("\n".join(map(format_drift_finding, result.notes)))
    images = result.images_to_label
    if images:
        remainder = f" ({_MAX_LISTED_IMAGES} of {len(images)})" if len(images) > _MAX_LISTED_IMAGES else ""
        lines = [f"Images most worth labeling{remainder}:", *map(_format_image, images[:_MAX_LISTED_IMAGES])]
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


def format_drift_finding(finding: Finding) -> str:
    """Return a sentence, or a phrase if `finding` is the reason to label an image."""
    match finding:
        case findings.Drift(recorded=recorded, measured=measured):
            direction = "rose" if measured > recorded else "fell"
            name = _format_statistic_name(finding)
            return f"{name} {direction} from {recorded:.3g} on the tuning images to {measured:.3g}."
        case findings.FrozenFrames(frozen_count=frozen_count, image_count=image_count):
            return f"{frozen_count:,} of the {image_count:,} images show one frame: is the camera frozen?"
        case findings.TooFewImages(image_set=image_set, effective_count=count):
            return f"The {image_set} images count as {count} independent ones, and a check needs {DRIFT.min_images}."
        case findings.LowPower(image_set=image_set, effective_count=count):
            return f"The {image_set} images count as only {count}, so only a large change can fail this check."
        case findings.RelatedImages(image_count=image_count, effective_count=count):
            return (
                f"Some of the {image_count:,} images are copies or consecutive frames, so they count as "
                f"{count:,} independent ones."
            )
        case findings.UnreadableFiles(files=files):
            remainder = f" and {len(files) - 1:,} more files" if len(files) > 1 else ""
            return f"'{files[0]}'{remainder} cannot be read as an image or a video."
        case findings.SampledSource(stride=stride, total_count=total_count):
            return f"One in {stride} of the {total_count:,} images was checked."
        case findings.TruncatedVideo():
            return f"A video does not state its length, so only the first {DRIFT.max_images:,} frames were checked."
        case findings.AtypicalValue(recorded=recorded, measured=measured):
            return f"{_format_statistic_name(finding)} is {measured:.3g}, against {recorded:.3g} in tuning"
        case findings.EmptyImage():
            return "no box"
        case findings.UncertainBoxes(box_count=count):
            return f"{count} {'box' if count == 1 else 'boxes'} near the threshold"
    raise TypeError(f"{type(finding).__name__} is not a finding of the check without labels")


def _format_statistic_name(finding: findings.StatisticFinding) -> str:
    return finding.metric if finding.class_name is None else f"{finding.metric} of class '{finding.class_name}'"


def _format_statistic(row: DriftStatistic) -> list[str]:
    title = row.metric if row.class_name is None else f"{row.metric} of {row.class_name}"
    return [title, f"{row.reference:.3f}", f"{row.value:.3f}", "" if row.passed else "drift"]


def _format_image(image: ImageToLabel) -> str:
    frame = "" if image.frame is None else f", frame {image.frame}"
    return f"  {image.file}{frame}: {format_drift_finding(image.reason)}"
