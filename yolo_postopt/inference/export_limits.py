"""What an exported graph supports."""

import math

from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.validation import normalize_name

STATIC_FORMAT = "engine"
EXPORT_FORMATS = ("onnx", "openvino", "torchscript", STATIC_FORMAT)
MAX_STATIC_TOP_K = 3_840  # TensorRT's limit
MAX_STATIC_CANDIDATES = 3_584
_MIN_STATIC_CANDIDATES = 1_024
_CANDIDATE_BLOCK = 256  # the candidate limit is a multiple of this
_CANDIDATES_PER_OBJECT = 10  # Ultralytics' loss assigns this many anchors to each object


def parse_export_format(name: object) -> str:
    """Return the entry of `EXPORT_FORMATS` for Ultralytics' `format=`."""
    normalized = normalize_name(name)
    if normalized in ("tensorrt", "trt"):
        return STATIC_FORMAT
    if normalized not in EXPORT_FORMATS:
        raise PostoptError(
            f"the formats that support a recipe are {', '.join(EXPORT_FORMATS)}, not '{name}'. "
            "For another runtime, convert the result of format=onnx static=True"
        )
    return normalized


def select_candidate_limit(object_count: int) -> int:
    """Return the number of candidates that a static graph reads, for images with up to `object_count` objects."""
    limit = math.ceil(object_count * _CANDIDATES_PER_OBJECT / _CANDIDATE_BLOCK) * _CANDIDATE_BLOCK
    return min(max(limit, _MIN_STATIC_CANDIDATES), MAX_STATIC_CANDIDATES)


def find_unsupported_part(recipe: RecipeConfig, task: str, *, is_static: bool) -> str | None:
    """Return the part of `recipe` that no graph reproduces exactly, and why; None if there is none."""
    config = recipe.input_config
    for view in recipe.views:
        if view.model:
            return f"the view with model={view.model} needs another network"
        if view.tile:
            return "the view with 'tile' needs the original image, and a graph only receives its resized copy"
        if view.scale != 1 and recipe.is_tuned and config.rect:
            return f"the view with scale={view.scale:g} was tuned on the original image, which a graph does not receive"
        if task == "segment" and (len(recipe.views) > 1 or view.flip or view.rotate or view.scale != 1):
            return "'views' need masks of their own, and the output has one set of mask prototypes"
    for step in recipe.steps:
        if step.is_sequential and is_static:
            return f"the step {step.name} is sequential, and a static graph has no loop"
    size_dependent_part = recipe.find_size_dependent_part()
    if size_dependent_part and config.size_reference is None:
        return f"{size_dependent_part} measures boxes against the original image, whose size a graph does not know"
    if is_static and (config.max_candidates or 0) > MAX_STATIC_CANDIDATES:
        return f"max_candidates={config.max_candidates} is above a static graph's limit of {MAX_STATIC_CANDIDATES}"
    return None
