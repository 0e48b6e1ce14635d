"""Loading the kernels of a recipe before its first image. Numba loads or compiles each one on its first call."""

import sys
from contextlib import suppress
from functools import lru_cache

import numpy as np

from yolo_postopt.inference.decoding import ForwardOutput, decode_outputs
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.ops.boxes import merge_truncated_boxes
from yolo_postopt.ops.warm_up import load_network_kernels
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.steps.refine import Refine
from yolo_postopt.structures.candidates import CandidateFilter, Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import create_letterbox
from yolo_postopt.structures.model_spec import DEFAULT_MIN_SCORE, InputSpec, ModelSpec, OutputSpec
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.jit import share_compilation

_NETWORK_ARGUMENT = "network"  # tells the second process to compile the kernels of the refiner's network
_SIDE = 64
_BOXES = np.array([[8, 8, 16, 16], [32, 32, 48, 48]], np.float32)
_SCORES = np.array([0.9, 0.005], np.float32)  # a step may treat a low score differently


@lru_cache(maxsize=32)
def load_kernels(recipe: RecipeConfig) -> None:
    """Run `recipe` on synthetic boxes, so that its kernels are loaded before the first image.

    If they must be compiled, a second process meanwhile compiles those that share no helper with the steps' kernels.
    """
    has_refine_step = any(isinstance(step, Refine) for step in recipe.steps)
    arguments = [_NETWORK_ARGUMENT] if has_refine_step else []
    with share_compilation(__name__, *arguments):
        with suppress(PostoptError):  # it may need the model's class names; any other error recurs in the actual run
            _run_steps(recipe)
        _decode_output()


def _run_steps(recipe: RecipeConfig) -> None:
    plan = compile_recipe(recipe, ModelSpec(recipe.names), Mode.INSPECT)
    untuned_ids = plan.untuned_classes.class_ids if plan.untuned_classes else ()
    tuned_id = min(set(range(len(untuned_ids) + 1)) - set(untuned_ids))
    image_sizes = np.full((1, 2), _SIDE, np.float32)
    for class_id in (tuned_id, *untuned_ids[:1]):
        run_plan(plan, Candidates.from_detections(_create_detections(class_id), image_sizes))
    if any(view.tile for view in recipe.views):
        merge_truncated_boxes(_create_detections(tuned_id), _BOXES, (_SIDE, _SIDE))


def _create_detections(class_id: int) -> Detections:
    return Detections(np.array([0, len(_BOXES)]), boxes=_BOXES, scores=_SCORES, classes=np.full(len(_BOXES), class_id))


def _decode_output() -> None:
    transform = create_letterbox((0, 0, _SIDE, _SIDE), InputSpec((_SIDE, _SIDE)))
    values = np.vstack([*_BOXES.T, _SCORES])
    output = ForwardOutput(image=0, view_index=0, spec=OutputSpec(class_count=1), transform=transform, values=values)
    decode_outputs([output], CandidateFilter(DEFAULT_MIN_SCORE, multi_label=True))


if __name__ == "__main__":
    if _NETWORK_ARGUMENT in sys.argv:
        load_network_kernels()
    _decode_output()
