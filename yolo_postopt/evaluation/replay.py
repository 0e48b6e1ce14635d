"""Running recipes over a capture, on all cores."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import numpy as np

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.matching import Matches, match_detections
from yolo_postopt.inference.plan import Mode, Plan
from yolo_postopt.inference.postprocessor import run_plan, select_candidates
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.selection import select_evenly
from yolo_postopt.utils.threads import CPU_COUNT, map_in_threads

_MIN_CHUNK_CANDIDATES = 20_000
_MAX_CHUNK_CANDIDATES = 400_000
_TIMED_IMAGE_COUNT = 24
_TIMING_REPEATS = 3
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


def _split_images(capture: Capture) -> list[tuple[int, int]]:
    """Return the `(start, stop)` of consecutive ranges of images that have about equally many candidates."""
    offsets = capture.candidates.detections.offsets
    candidate_count = offsets[-1]
    min_chunk_count = candidate_count // _MAX_CHUNK_CANDIDATES + 1
    parallel_chunk_count = min(CPU_COUNT, candidate_count // _MIN_CHUNK_CANDIDATES)
    chunk_count = max(min_chunk_count, parallel_chunk_count)
    boundaries = offsets.searchsorted(np.linspace(0, candidate_count, chunk_count + 1)[1:-1])
    return list(pairwise(np.unique([0, *boundaries, len(capture)])))


def _measure_seconds(plan: Plan, candidates: Candidates) -> float:
    """Return the duration of one run of `plan`, without the benefit of what earlier runs have cached."""
    uncached = candidates.replace_detections(candidates.detections)
    start = time.perf_counter()
    run_plan(plan, uncached)
    return time.perf_counter() - start


class Replay:
    """Runs recipes over a capture in chunks of images. The recipes' views are those of the capture at `view_indices`.

    With `keeps_chunks`, the chunks and their spatial indices stay in memory for further recipes.
    """

    def __init__(
        self, capture: Capture, view_indices: tuple[int, ...] = BASELINE_VIEW_INDICES, *, keeps_chunks: bool = False
    ) -> None:
        self.capture = capture
        self._view_indices = view_indices
        self._keeps_chunks = keeps_chunks

    @cached_property
    def _kept_chunks(self) -> list[Chunk]:
        return map_in_threads(self._load_chunk, _split_images(self.capture))

    def _load_chunk(self, image_range: tuple[int, int]) -> Chunk:
        start, stop = image_range
        capture = self.capture.select_images(np.arange(start, stop))
        return Chunk(capture.select_views(self._view_indices), start)

    def map_chunks(self, function: Callable[[Chunk], _Result]) -> list[_Result]:
        """Apply `function` to all chunks concurrently, and return the results in the order of the images."""
        if self._keeps_chunks:
            return map_in_threads(function, self._kept_chunks)
        return map_in_threads(lambda image_range: function(self._load_chunk(image_range)), _split_images(self.capture))

    def run(self, plan: Plan) -> Detections:
        """Return the plan's output for all images."""
        outputs = self.map_chunks(lambda chunk: run_plan(plan, chunk.capture.candidates))
        return Detections.concatenate(outputs) if outputs else self.capture.candidates.detections

    def match(self, recipe: RecipeConfig, mode: Mode = Mode.VAL) -> Matches:
        """Return the matches of the recipe's output, by descending score."""
        plan = self.capture.compile(recipe, mode)
        chunk_matches = self.map_chunks(lambda chunk: chunk.match(run_plan(plan, chunk.capture.candidates)))
        return Matches.merge(chunk_matches)

    def match_both_modes(self, recipe: RecipeConfig) -> tuple[Matches, Matches]:
        """Return the unthresholded matches in val and in predict, which are the same if `multi_label` is fixed."""
        val_matches = self.match(recipe)
        if recipe.input_config.multi_label is not None:
            return val_matches, val_matches
        return val_matches, self.match(recipe, Mode.PREDICT_CURVE)

    def evaluate(self, recipe: RecipeConfig) -> Evaluation:
        """Return what val and predict give for a finished recipe."""
        val_matches, predict_matches = self.match_both_modes(recipe)
        score_thresholds = self.capture.compile(recipe, Mode.PREDICT).score_thresholds
        return Evaluation(val_matches, predict_matches.apply_thresholds(score_thresholds))

    def measure_milliseconds(self, recipe: RecipeConfig) -> float:
        """Return the mean post-processing time for one image at a time, as in predict."""
        plan = self.capture.compile(recipe, Mode.PREDICT)
        seconds = []
        for image in select_evenly(len(self.capture), _TIMED_IMAGE_COUNT):
            chunk = self._load_chunk((image, image + 1))
            candidates = select_candidates(plan, chunk.capture.candidates)
            seconds.append(min(_measure_seconds(plan, candidates) for _ in range(_TIMING_REPEATS)))
        return float(np.mean(seconds) * 1000)
