"""Running a recipe on synthetic candidates."""

import numpy as np

from helpers.scenes import create_clustered_boxes
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.ops.validation import validate_detections
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.model_spec import ModelSpec


def create_candidates(seed):
    """Return clustered boxes as the candidates of one 640x480 image."""
    detections = validate_detections(*create_clustered_boxes(seed))
    return Candidates.from_detections(detections, np.array([[640, 480]], np.float32))


def compile_plan(recipe, names=None, mode=Mode.PREDICT):
    """Return the plan of `recipe`, without clipping, for a model with these class `names`."""
    return compile_recipe(recipe, ModelSpec(names and tuple(names), clips_boxes=False), mode)


def run_recipe(recipe, candidates, mode=Mode.VAL):
    """Return the unclipped detections. The default `mode` applies no confidence thresholds."""
    return run_plan(compile_plan(recipe, mode=mode), candidates)
