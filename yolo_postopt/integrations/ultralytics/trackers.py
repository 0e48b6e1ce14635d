"""Rescaling a recipe's scores for an object tracker.

A tracker has its own thresholds, which are set for raw scores; rescored boxes may never reach them. While the tracker
runs, each class's scores are therefore rescaled so that the recipe's threshold is the one that starts a track.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from yolo_postopt.integrations.ultralytics.calls import TRACK_CONF
from yolo_postopt.ops.numba.sorting import replace_scores
from yolo_postopt.structures.class_map import look_up_classes
from yolo_postopt.structures.detections import Detections

_MARGIN = 1e-4


class TrackerScoreScale:
    """A piecewise linear map per class.

    Attributes:
        min_scores: The class table above which the tracker receives a box: the equivalent of Ultralytics' default.
    """

    def __init__(self, thresholds: np.ndarray, tracker_config: Any) -> None:
        self._thresholds = thresholds.clip(_MARGIN, 1 - _MARGIN)
        start_score = max(getattr(tracker_config, name, 0) for name in ("new_track_thresh", "track_high_thresh"))
        self._start_score = min(max(start_score, _MARGIN), 1 - _MARGIN)
        ratio = min(TRACK_CONF / self._start_score, 1)
        self.min_scores = (self._thresholds * ratio).astype(np.float32)

    def limit_withheld_scores(self, detections: Detections) -> Detections:
        """Return `detections` with the withheld ones just under their threshold, so that they start no track."""
        if "is_withheld" not in detections.fields:
            return detections
        limits = look_up_classes(self._thresholds, detections.classes) - np.float32(_MARGIN / 2)
        return replace_scores(detections, np.minimum(detections.scores, np.where(detections.is_withheld, limits, 1)))

    @contextmanager
    def apply(self, predictor: Any) -> Iterator[None]:
        """Rescale `predictor.results` within the block, and `conf`, by which a tracker may filter them again."""
        conf, predictor.args.conf = predictor.args.conf, min(TRACK_CONF, self._start_score)
        self._rescale(predictor.results, to_tracker=True)
        try:
            yield
        finally:
            self._rescale(predictor.results, to_tracker=False)
            predictor.args.conf = conf

    def _rescale(self, results: Sequence[Any], *, to_tracker: bool) -> None:
        for result in results:
            rows = (result.boxes if result.obb is None else result.obb).data
            scores, classes = rows[:, -2:].cpu().numpy().T
            thresholds = look_up_classes(self._thresholds, classes.astype(np.int64))
            old, new = (thresholds, self._start_score) if to_tracker else (self._start_score, thresholds)
            rescaled = np.where(scores <= old, scores / old * new, new + (scores - old) / (1 - old) * (1 - new))
            rows[:, -2] = torch.from_numpy(rescaled).to(rows)
