"""The result of `check` without labels, as text."""

from yolo_postopt.checks.drift.results import DriftResult, DriftStatistic, ImageToLabel
from yolo_postopt.report.console import format_table

_MAX_LISTED_IMAGES = 10


def format_drift(result: DriftResult) -> str:
    """Return the statistics, the notes and the first images to label. The command adds the outcome."""
    rows = [[f"{result.image_count:,} images", "tuning", "now", ""], *map(_format_statistic, result.statistics)]
    sections = [format_table(rows), "\n".join(result.notes)]
    if images := result.images_to_label:
        remainder = f" ({_MAX_LISTED_IMAGES} of {len(images)})" if len(images) > _MAX_LISTED_IMAGES else ""
        lines = [f"Images most worth labeling{remainder}:", *map(_format_image, images[:_MAX_LISTED_IMAGES])]
        sections.append("\n".join(lines))
    return "\n\n".join(filter(None, sections))


def _format_statistic(row: DriftStatistic) -> list[str]:
    title = row.metric if row.class_name is None else f"{row.metric} of {row.class_name}"
    return [title, f"{row.reference:.3f}", f"{row.value:.3f}", "" if row.passed else "drift"]


def _format_image(image: ImageToLabel) -> str:
    frame = "" if image.frame is None else f", frame {image.frame}"
    return f"  {image.file}{frame}: {image.reason}"
