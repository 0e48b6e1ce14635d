"""Sentences on what a saved recipe gives up for its gain."""

from collections.abc import Mapping, Sequence

from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.structures.model_spec import DEFAULT_CONF
from yolo_postopt.study.results import ClassResult, Metrics, StudyResults, SweepResult
from yolo_postopt.study.runner import StudyOutcome

_MAX_LISTED_CLASSES = 3
_OPPOSITE_METRICS = {"recall": "precision", "precision": "recall"}


def describe_trade_offs(outcome: StudyOutcome) -> str:
    """Return the sentences on what the saved recipe gives up; empty if nothing is worth a mention."""
    results = outcome.results
    is_stock_recipe = outcome.decision.keeps_baseline and outcome.evidence.constraints is None
    has_estimate = outcome.evidence.sample.limitation is None
    image_conf = outcome.view_space.template.image_conf or 0.0
    sentences = []
    if has_estimate and not is_stock_recipe:
        sentences += _describe_losses(results)
    if has_estimate and results.sweep:
        sentences.append(describe_withheld_gain(results.sweep, image_conf))
    if image_conf < DEFAULT_CONF and not is_stock_recipe:
        sentences.append(describe_alarm_cost(results.baseline, results.tuned, results.image_count))
    return " ".join(sentence for sentence in sentences if sentence)


def _describe_losses(results: StudyResults) -> list[str]:
    """Return the sentences, of which any may be empty, on what the recipe loses against stock NMS at its default."""
    baseline = results.baseline
    changes = {metric: results.expected[metric].value - getattr(baseline, metric) for metric in _OPPOSITE_METRICS}
    ground_truth_count = sum(row.ground_truth_count for row in results.classes)
    return [
        describe_trade(changes),
        *(describe_class_losses(results.classes, metric) for metric in _OPPOSITE_METRICS),
        describe_redundancy(baseline, results.tuned, ground_truth_count),
    ]


def describe_trade(changes: Mapping[str, float]) -> str:
    """Return a sentence on a large expected loss of recall or precision; empty if there is none."""
    lost = min(_OPPOSITE_METRICS, key=changes.__getitem__)
    loss = -changes[lost]
    if loss < STATISTICS.large_loss:
        return ""
    gained = _OPPOSITE_METRICS[lost]
    gain = changes[gained]
    if round(100 * gain) <= 0:
        return f"It gives up {100 * loss:.0f} points of {lost}."
    return f"It trades {100 * loss:.0f} points of {lost} for {100 * gain:.0f} of {gained}."


def describe_class_losses(classes: Sequence[ClassResult], metric: str) -> str:
    """Return a sentence on the classes that are expected to lose the most of `metric`; empty if no loss is large."""
    if sum(row.ground_truth_count > 0 for row in classes) < 2:
        return ""
    losses = [
        (getattr(row.baseline, metric) - row.expected[metric].value, row.name)
        for row in classes
        if row.expected and row.ground_truth_count >= STATISTICS.rare_class_count
    ]
    phrases = [
        f"{100 * loss:.0f} points for {name}"
        for loss, name in sorted(losses, reverse=True)[:_MAX_LISTED_CLASSES]
        if loss >= STATISTICS.large_class_loss
    ]
    return f"{metric.capitalize()} falls by {', '.join(phrases)}." if phrases else ""


def describe_redundancy(baseline: Metrics, tuned: Metrics, ground_truth_count: int) -> str:
    """Return a sentence on a large rise of duplicates or double labels; empty if there is none."""
    phrases = []
    for key in ("duplicates", "double_labels"):
        before = getattr(baseline, key)
        after = getattr(tuned, key)
        if after - before >= STATISTICS.large_loss * ground_truth_count:
            phrases.append(f"{key.replace('_', ' ')} rise from {before:.0f} to {after:.0f}")
    return f"On the tuning images, {' and '.join(phrases)}." if phrases else ""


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
