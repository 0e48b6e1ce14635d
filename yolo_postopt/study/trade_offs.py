"""Sentences on what a saved recipe gives up for its gain."""

from collections.abc import Mapping, Sequence

from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.study.results import ClassResult, Metrics, SweepResult

_MAX_LISTED_CLASSES = 3
_OPPOSITE_METRICS = {"recall": "precision", "precision": "recall"}


def describe_trade(gains: Mapping[str, Estimate]) -> str:
    """Return a sentence on a large expected loss of recall or precision; empty if there is none."""
    lost = min(_OPPOSITE_METRICS, key=lambda metric: gains[metric].value)
    loss = -gains[lost].value
    if loss < STATISTICS.large_loss:
        return ""
    gained = _OPPOSITE_METRICS[lost]
    gain = gains[gained].value
    if round(100 * gain) <= 0:
        return f"It gives up {100 * loss:.0f} points of {lost}."
    return f"It trades {100 * loss:.0f} points of {lost} for {100 * gain:.0f} of {gained}."


def describe_class_losses(classes: Sequence[ClassResult]) -> str:
    """Return a sentence on the classes that are expected to lose the most recall; empty if no loss is large."""
    losses = [
        (row.baseline.recall - row.expected["recall"].value, row.name)
        for row in classes
        if row.expected and row.ground_truth_count >= STATISTICS.rare_class_count
    ]
    phrases = [
        f"{100 * loss:.0f} points for {name}"
        for loss, name in sorted(losses, reverse=True)[:_MAX_LISTED_CLASSES]
        if loss >= STATISTICS.large_class_loss
    ]
    return f"Recall falls by {', '.join(phrases)}." if phrases and len(losses) > 1 else ""


def describe_alarm_cost(baseline: Metrics, tuned: Metrics, image_count: int) -> str:
    """Return a sentence for a recipe that may report boxes in images where stock NMS reports none."""
    before = baseline.false_alarms / image_count
    after = tuned.false_alarms / image_count
    return (
        "It can raise an alarm on empty images where stock NMS raises none. On the tuning images, it has "
        f"{after:.2f} false positives per image, and stock NMS has {before:.2f}."
    )


def describe_withheld_gain(sweep: SweepResult, image_conf: float) -> str:
    """Return a sentence if the sweep beats the tuned recipe, with thresholds under its `image_conf`; else nothing."""
    is_better = any(sweep.expected_gain[key].high < 0 for key in ("objective", "f1"))
    if not is_better or min([sweep.conf, *sweep.class_conf.values()]) >= image_conf:
        return ""
    return (
        "Stock NMS with lower thresholds finds more objects, but it can raise more alarms on empty images. If those do "
        "not matter, tune with image_conf=0."
    )
