"""Rescaling a recipe's scores for an object tracker.

A tracker has its own thresholds, which are set for raw scores; rescored boxes may never reach them. Its `update`
therefore receives a copy of the boxes in which the recipe's threshold is the score that starts a track. The tracks that
it returns get the recipe's scores back, so nothing outside the tracker sees a rescaled one.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from yolo_postopt.integrations.ultralytics.modes.calls import TRACK_CONF
from yolo_postopt.integrations.ultralytics.versions import create_incompatibility_error
from yolo_postopt.structures.class_map import look_up_classes
from yolo_postopt.utils.attributes import override_attribute

_MARGIN = 1e-4
# Columns of the rows that a tracker returns.
_SCORE_COLUMN = -3
_INDEX_COLUMN = -1


@dataclass(kw_only=True, eq=False)
class TrackerScoreScale:
    """A piecewise linear map per class, from a recipe's scores to a tracker's.

    Attributes:
        thresholds: The recipe's class table of confidence thresholds.
        start_score: The score at which the tracker starts a track.
        withheld_images: The `id` of each image of the current batch that fails `image_conf`, and so starts no track.
    """

    thresholds: np.ndarray
    start_score: float
    withheld_images: Collection[int] = ()

    @classmethod
    def from_config(cls, thresholds: np.ndarray, tracker_config: Any) -> Self:
        start_score = max(getattr(tracker_config, name, 0) for name in ("new_track_thresh", "track_high_thresh"))
        if not start_score and not hasattr(tracker_config, "new_track_thresh"):
            raise create_incompatibility_error("track with this recipe", "its tracker has no new_track_thresh")
        return cls(thresholds=thresholds, start_score=min(max(start_score, _MARGIN), 1 - _MARGIN))

    @property
    def min_scores(self) -> np.ndarray:
        """The class table above which the tracker receives a box: the equivalent of Ultralytics' default."""
        ratio = min(TRACK_CONF / self.start_score, 1)
        return (self.thresholds * ratio).astype(np.float32)

    @contextmanager
    def wrap_trackers(self, trackers: Sequence[Any]) -> Iterator[None]:
        """Within the block, `update` of each tracker takes and returns the recipe's scores."""
        with ExitStack() as stack:
            for tracker in trackers:
                update = partial(self._update_tracker, tracker.update)
                stack.enter_context(override_attribute(tracker, "update", update))
            yield

    def filter_untracked_boxes(self, result: Any) -> Any:
        """Return `result` with the recipe's thresholds applied, unless a tracker has selected its boxes."""
        boxes = result.boxes if result.obb is None else result.obb
        if boxes.is_track:
            return result
        scores, classes = boxes.data[:, -2:].cpu().numpy().T
        is_reported = scores > look_up_classes(self.thresholds, classes.astype(np.int64))
        is_reported &= id(result.orig_img) not in self.withheld_images
        return result if is_reported.all() else result[torch.from_numpy(is_reported).to(boxes.data.device)]

    def _rescale(self, scores: np.ndarray, classes: np.ndarray, image: np.ndarray) -> np.ndarray:
        old = look_up_classes(self.thresholds, classes.astype(np.int64)).clip(_MARGIN, 1 - _MARGIN)
        new = self.start_score
        rescaled = np.where(scores <= old, scores / old * new, new + (scores - old) / (1 - old) * (1 - new))
        max_score = new - _MARGIN / 2 if id(image) in self.withheld_images else 1
        return rescaled.clip(max=max_score).astype(np.float32)

    def _update_tracker(self, update: Callable[..., Any], boxes: Any, image: np.ndarray, **kwargs: Any) -> np.ndarray:
        rescaled_boxes = type(boxes)(boxes.data.copy(), boxes.orig_shape)
        rescaled_boxes.data[:, -2] = self._rescale(boxes.conf, boxes.cls, image)
        if "conf_thresh" in kwargs:
            kwargs["conf_thresh"] = min(TRACK_CONF, self.start_score)
        recovered = kwargs.get("dets_del")  # the boxes that only a looser NMS keeps
        if recovered:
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
