"""The `refine` step. `study/estimators/refine.py` adapts it, and `scripts/train_prior.py` makes its prior."""

import base64
from functools import cache
from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import AfterValidator, Field

from yolo_postopt.ops.network import CLASS_TERM_COUNT, WEIGHT_COUNT
from yolo_postopt.ops.refinement import (
    MAX_SKIPPED_SCORE,
    SKIPPED_SCORE_FACTOR,
    STORED_WEIGHT_COUNTS,
    Adaptation,
    Prior,
    Refiner,
    apply_refiner,
    pad_weights,
)
from yolo_postopt.steps.base import CompileContext, Fallback, Step
from yolo_postopt.steps.nms import Nms
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_MIN_SCORE
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.validation import Name

# Recipes refer to a prior by its number, so a released file never changes: a retrained prior gets the next number.
PRIOR_DIRECTORY = Path(__file__).with_name("priors")
LATEST_PRIOR = 2
# The IoU threshold of NMS in the preset `auto`, on which stored recipes rely for their untuned classes. The network
# ranks duplicates better than NMS does, so NMS removes only near-copies.
PRIOR_NMS_IOU = 0.95
WEIGHT_TYPE = np.dtype("<f2")
_ALL_SCALES = (-100.0, 100.0)


@cache
def load_prior(number: int) -> Prior:
    """Return the pretrained network with this number, from the installed files."""
    path = PRIOR_DIRECTORY / f"{number}.npz"
    if not path.is_file():
        if number <= LATEST_PRIOR:
            raise PostoptError(f"the installation lacks the file '{path}'")
        raise PostoptError(f"this release has the priors up to {LATEST_PRIOR}, not {number}; upgrade yolo-postopt")
    with np.load(path) as arrays:
        return Prior.from_stored(**arrays)


def encode_weights(weights: np.ndarray) -> str:
    """Return `weights` as a recipe stores them: 16-bit floats in Base64."""
    return base64.b64encode(weights.astype(WEIGHT_TYPE).tobytes()).decode()


def _decode_weights(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), WEIGHT_TYPE).astype(np.float32)


def _validate_prior(number: int) -> int:
    load_prior(number)
    return number


def _validate_weights(text: str) -> str:
    try:
        weights = _decode_weights(text)
    except ValueError:
        weights = np.empty(0)
    if len(weights) not in STORED_WEIGHT_COUNTS or not np.isfinite(weights).all():
        raise PostoptError(f"expected {WEIGHT_COUNT} finite 16-bit numbers in Base64, got {len(weights)} values")
    return text


Coefficient = Annotated[float, Field(ge=-1e3, le=1e3)]
ClassTerms = Annotated[tuple[Coefficient, ...], Field(min_length=CLASS_TERM_COUNT, max_length=CLASS_TERM_COUNT)]


class Refine(Step):
    """Refinement of scores and edges by a pretrained network, or with `weights` by its adaptation to labels."""

    name = "refine"
    summary = "A small network gives each box a calibrated score and corrects its edges. Do not edit."
    search_order = 65
    search_spaces: ClassVar = {"refine": {"prior": (LATEST_PRIOR,)}}
    initial_values: ClassVar = {"nms.iou": PRIOR_NMS_IOU, "diou-nms.iou": 0.9, "wbf.iou": 0.85}
    reads_candidates = True
    fitted_fields = ("class_terms", "scale_range", "weights")

    prior: Annotated[int, Field(ge=1), AfterValidator(_validate_prior)] = 1
    move: bool = True
    agnostic: bool = False
    class_terms: dict[Name, ClassTerms] = Field(default_factory=dict, repr=False)
    scale_range: tuple[Coefficient, Coefficient] | None = Field(default=None, repr=False)
    weights: Annotated[str, AfterValidator(_validate_weights)] | None = Field(default=None, repr=False)

    @property
    def changes_coordinates(self) -> bool:
        return self.move

    @property
    def needs_image_size(self) -> bool:
        return bool(self.class_terms or self.scale_range)

    def simulate_fit(self) -> Self:
        return self.replace(scale_range=_ALL_SCALES)

    def get_fallback(self) -> Fallback:
        steps = Nms(iou=PRIOR_NMS_IOU), Refine(prior=self.prior, move=self.move)
        return Fallback(steps, load_prior(self.prior).conf)

    def get_min_input_score(self, min_output_score: float) -> float:
        max_skipped_output = DEFAULT_MIN_SCORE + SKIPPED_SCORE_FACTOR * MAX_SKIPPED_SCORE
        return MAX_SKIPPED_SCORE if min_output_score > max_skipped_output else 0.0

    def compile(self, context: CompileContext) -> Refiner:
        prior = load_prior(self.prior)
        return Refiner(
            prior=prior._replace(weights=prior.fold(prior.weights)),
            adaptation=self._compile_adaptation(prior, context),
            view_weights=context.view_weights,
            size_frame=context.size_frame,
            moves_boxes=self.move,
        )

    def _compile_adaptation(self, prior: Prior, context: CompileContext) -> Adaptation | None:
        if not (self.weights or self.needs_image_size):
            return None
        weights = pad_weights(_decode_weights(self.weights)) if self.weights else prior.weights
        return Adaptation(
            weights=prior.fold(weights),
            class_terms=context.class_map.build_table(self.class_terms, np.zeros(CLASS_TERM_COUNT)),
            scale_range=self.scale_range or _ALL_SCALES,
        )

    def apply(self, detections: Detections, candidates: Candidates, compiled: Refiner) -> Detections:
        return apply_refiner(detections, candidates, compiled)
