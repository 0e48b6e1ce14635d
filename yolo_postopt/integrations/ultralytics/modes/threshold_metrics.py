"""The precision, recall and F1 that val reports at a recipe's thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from yolo_postopt.evaluation.metrics.counts import ClassCounts
from yolo_postopt.recipe.counting import DEFAULT_MATCH_IOU
from yolo_postopt.utils.logging import LOGGER

_SUMMARY_FORMAT = "precision {precision:.3f}, recall {recall:.3f}, F1 {f1:.3f}"


@dataclass
class MatchLog:
    """The matches of a batch, with one array per image in each list. `upstream.observe_matches` defines them."""

    classes: list[np.ndarray] = field(default_factory=list)
    outcomes: list[np.ndarray] = field(default_factory=list)
    target_classes: list[np.ndarray] = field(default_factory=list)

    @property
    def image_count(self) -> int:
        return len(self.classes)

    def add_image(self, *, classes: np.ndarray, outcomes: np.ndarray, target_classes: np.ndarray) -> None:
        self.classes.append(classes)
        self.outcomes.append(outcomes)
        self.target_classes.append(target_classes)


@dataclass
class ThresholdCounts:
    """Running totals. `table` has one column per class, and rows for true positives, detections and objects."""

    table: np.ndarray

    @classmethod
    def create_empty(cls, class_count: int) -> Self:
        return cls(np.zeros((3, class_count)))

    @classmethod
    def add_up(cls, parts: Sequence[Self]) -> Self:
        return cls(np.sum([part.table for part in parts], axis=0))

    def add_matches(self, matches: MatchLog, *, is_reported: np.ndarray) -> None:
        """Count a batch. `is_reported` says per detection whether it is above its threshold."""
        classes = np.concatenate(matches.classes)
        outcomes = np.concatenate(matches.outcomes)
        is_counted = is_reported & (outcomes >= 0)
        rows = classes[is_counted & (outcomes > 0)], classes[is_counted], np.concatenate(matches.target_classes)
        for totals, class_ids in zip(self.table, rows, strict=True):
            totals += np.bincount(class_ids.astype(np.int64), minlength=len(totals))

    def report(self, metrics: Any, *, classes: Sequence[int] | None, match_iou: float, is_verbose: bool) -> None:
        """Store the metrics in Ultralytics' `metrics`, and print them. The totals cover `classes`, by default all."""
        class_counts = ClassCounts(*self.table[:, None])
        columns = class_counts.compute_class_metrics()
        labeled_ids = np.flatnonzero(class_counts.ground_truth[0]).tolist()
        metrics.classes_at_thresholds = {
            class_id: {name: float(column[0, class_id]) for name, column in columns.items()} for class_id in labeled_ids
        }

        table = self.table
        scope = ""
        if classes is not None:
            table = np.where(np.isin(np.arange(table.shape[1]), classes), table, 0)
            scope += f", classes={classes}"
        if match_iou != DEFAULT_MATCH_IOU:
            scope += f", match_iou={match_iou}"
        totals = ClassCounts(*table[:, None]).compute_metrics()
        metrics.at_thresholds = {name: float(totals[name][0]) for name in columns}

        LOGGER.info(f"At the recipe's thresholds{scope}: {_SUMMARY_FORMAT.format(**metrics.at_thresholds)}")
        if is_verbose and len(metrics.names) > 1:
            for class_id, row in metrics.classes_at_thresholds.items():
                LOGGER.info(f"{metrics.names[class_id]:>26}: {_SUMMARY_FORMAT.format(**row)}")
