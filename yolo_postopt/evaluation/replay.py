"""Running recipes over a capture, on all cores."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.matching import Matches, match_detections
from yolo_postopt.inference.plan import Mode, Plan
from yolo_postopt.inference.postprocessor import run_plan, select_candidates
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.selection import select_evenly
from yolo_postopt.utils.threads import CPU_COUNT, map_in_threads

_MIN_CHUNK_CANDIDATES, _MAX_CHUNK_CANDIDATES = 20_000, 400_000
_TIMED_IMAGE_COUNT, _TIMING_REPEATS = 24, 3
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Evaluation:
    """A recipe's matches: all that val counts for mAP, and those that predict reports at the thresholds."""

    all_matches: Matches
    thresholded_matches: Matches


@dataclass(frozen=True)
class Chunk:
    """Consecutive images of a capture, starting at `first_image`."""

    capture: Capture
    first_image: int

    def match(self, detections: Detections) -> Matches:
        return match_detections(detections, self.capture, self.first_image)


class Replay:
    """A capture in chunks, with `sources` as the views of the recipes.

    With `keeps_chunks`, the chunks and their spatial indices stay in memory for further recipes.
    """

    def __init__(
        self, capture: Capture, view_indices: tuple[int, ...] = BASELINE_VIEW_INDICES, *, keeps_chunks: bool = False
    ) -> None:
        self.capture, self._sources = capture, view_indices
        offsets = capture.candidates.detections.offsets
        total = offsets[-1]
        chunk_count = max(total // _MAX_CHUNK_CANDIDATES + 1, min(CPU_COUNT, total // _MIN_CHUNK_CANDIDATES))
        boundaries = offsets.searchsorted(np.linspace(0, total, chunk_count + 1)[1:-1])
        self._image_ranges = list(pairwise(np.unique([0, *boundaries, len(capture)])))
        self._chunks = map_in_threads(self._load_chunk, self._image_ranges) if keeps_chunks else None

    def _load_chunk(self, image_range: tuple[int, int]) -> Chunk:
        capture = self.capture.select_images(np.arange(*image_range))
        return Chunk(capture.select_views(self._sources), image_range[0])

    def map_chunks(self, function: Callable[[Chunk], _Result]) -> list[_Result]:
        if self._chunks is not None:
            return map_in_threads(function, self._chunks)
        return map_in_threads(lambda image_range: function(self._load_chunk(image_range)), self._image_ranges)

    def run(self, plan: Plan) -> Detections:
        """Return the plan's output for all images."""
        chunks = self.map_chunks(lambda chunk: run_plan(plan, chunk.capture.candidates))
        return Detections.concatenate(chunks) if chunks else self.capture.candidates.detections

    def match(self, recipe: RecipeConfig, mode: Mode = Mode.VAL) -> Matches:
        """Return the matches of the recipe's output, by descending score."""
        plan = self.capture.compile(recipe, mode)
        return Matches.merge(self.map_chunks(lambda chunk: chunk.match(run_plan(plan, chunk.capture.candidates))))

    def match_both_modes(self, recipe: RecipeConfig) -> tuple[Matches, Matches]:
        """Return the unthresholded matches in val and in predict, which are the same if `multi_label` is fixed."""
        in_val = self.match(recipe)
        return in_val, self.match(recipe, Mode.PREDICT_CURVE) if recipe.input_config.multi_label is None else in_val

    def evaluate(self, recipe: RecipeConfig) -> Evaluation:
        """Return what val and predict give for a finished recipe."""
        in_val, in_predict = self.match_both_modes(recipe)
        return Evaluation(
            in_val, in_predict.apply_thresholds(self.capture.compile(recipe, Mode.PREDICT).score_thresholds)
        )

    def measure_milliseconds(self, recipe: RecipeConfig) -> float:
        """Return the mean post-processing time for one image at a time, as in predict."""
        plan, seconds = self.capture.compile(recipe, Mode.PREDICT), []
        for image in select_evenly(len(self.capture), _TIMED_IMAGE_COUNT):
            candidates = select_candidates(plan, self._load_chunk((image, image + 1)).capture.candidates)
            fastest = np.inf
            for _ in range(_TIMING_REPEATS):
                uncached = candidates.replace_detections(candidates.detections)
                start = time.perf_counter()
                run_plan(plan, uncached)
                fastest = min(fastest, time.perf_counter() - start)
            seconds.append(fastest)
        return float(np.mean(seconds) * 1000)
