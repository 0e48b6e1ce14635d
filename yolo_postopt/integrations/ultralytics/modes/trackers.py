"""Rescaling a recipe's scores for an object tracker.

A tracker has its own thresholds, which are set for raw scores; rescored boxes may never reach them. Its `update`
therefore receives a copy of the boxes in which the recipe's threshold is the score that starts a track. The tracks that
it returns get the recipe's scores back, so nothing outside the tracker sees a rescaled one.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from yolo_postopt.integrations.ultralytics.modes.calls import TRACK_CONF
from yolo_postopt.structures.class_map import look_up_classes

_MARGIN = 1e-4
_SCORE_COLUMN, _INDEX_COLUMN = -3, -1  # of the rows that a tracker returns


class TrackerScoreScale:
    """A piecewise linear map per class.

    Attributes:
        min_scores: The class table above which the tracker receives a box: the equivalent of Ultralytics' default.
        withheld_images: The `id` of each image of the current batch that fails `image_conf`, and so starts no track.
    """

    def __init__(self, thresholds: np.ndarray, tracker_config: Any) -> None:
        self._thresholds = thresholds
        start_score = max(getattr(tracker_config, name, 0) for name in ("new_track_thresh", "track_high_thresh"))
        self._start_score = min(max(start_score, _MARGIN), 1 - _MARGIN)
        ratio = min(TRACK_CONF / self._start_score, 1)
        self.min_scores = (thresholds * ratio).astype(np.float32)
        self.withheld_images: Collection[int] = ()

    @contextmanager
    def wrap_trackers(self, trackers: Sequence[Any]) -> Iterator[None]:
        """Within the block, `update` of each tracker takes and returns the recipe's scores."""
        for tracker in trackers:
            tracker.update = partial(self._update_tracker, tracker.update)
        try:
            yield
        finally:
            for tracker in trackers:
                del tracker.update

    def filter_untracked_boxes(self, result: Any) -> Any:
        """Return `result` with the recipe's thresholds applied, unless a tracker has selected its boxes."""
        boxes = result.boxes if result.obb is None else result.obb
        if boxes.is_track:
            return result
        scores, classes = boxes.data[:, -2:].cpu().numpy().T
        is_reported = scores > look_up_classes(self._thresholds, classes.astype(np.int64))
        is_reported &= id(result.orig_img) not in self.withheld_images
        return result if is_reported.all() else result[torch.from_numpy(is_reported).to(boxes.data.device)]

    def _rescale(self, scores: np.ndarray, classes: np.ndarray, image: np.ndarray) -> np.ndarray:
        old = look_up_classes(self._thresholds, classes.astype(np.int64)).clip(_MARGIN, 1 - _MARGIN)
        new = self._start_score
        rescaled = np.where(scores <= old, scores / old * new, new + (scores - old) / (1 - old) * (1 - new))
        return rescaled.clip(max=new - _MARGIN / 2 if id(image) in self.withheld_images else 1).astype(np.float32)

    def _update_tracker(self, update: Callable[..., Any], boxes: Any, image: np.ndarray, **kwargs: Any) -> np.ndarray:
        rescaled_boxes = type(boxes)(boxes.data.copy(), boxes.orig_shape)
        rescaled_boxes.data[:, -2] = self._rescale(boxes.conf, boxes.cls, image)
        if "conf_thresh" in kwargs:
            kwargs["conf_thresh"] = min(TRACK_CONF, self._start_score)
        if recovered := kwargs.get("dets_del"):  # the boxes that only a looser NMS keeps
            coordinates, recovered_scores, classes = recovered
            rescaled_scores = self._rescale(recovered_scores, classes, image)
            kwargs["dets_del"] = coordinates, rescaled_scores, classes
        tracks = update(rescaled_boxes, image, **kwargs)
        for track in tracks:
            if track[_INDEX_COLUMN] >= 0:
                track[_SCORE_COLUMN] = boxes.conf[int(track[_INDEX_COLUMN])]
            elif recovered:
                track[_SCORE_COLUMN] = recovered_scores[np.abs(rescaled_scores - track[_SCORE_COLUMN]).argmin()]
        return tracks
