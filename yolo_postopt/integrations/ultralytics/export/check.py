"""Running an export as Ultralytics alone does, beside predict with its recipe."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from ultralytics.utils import ASSETS

from yolo_postopt.evaluation.agreement import Agreement, Tolerance
from yolo_postopt.graph.joining import run_openvino_in_32_bits
from yolo_postopt.inference.preprocessing import convert_channels, stack_inputs
from yolo_postopt.integrations.ultralytics.data.images import list_split_files, read_model_input
from yolo_postopt.integrations.ultralytics.export.baseline import BaselinePredictor
from yolo_postopt.integrations.ultralytics.model.adapter import RECIPE_METADATA_KEY
from yolo_postopt.integrations.ultralytics.model.loading import load_data
from yolo_postopt.integrations.ultralytics.model.raw_output import unwrap_predictions
from yolo_postopt.integrations.ultralytics.versions import create_incompatibility_error
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import create_progress_bar, suppress_info_messages
from yolo_postopt.utils.selection import select_evenly

MAX_CHECKED_IMAGES = 200
_MIN_SAMPLE_BOXES = 5
_ASCENT_STEP_COUNT = 30
_ASCENT_STEP_SIZE = 3 / 255
_ASCENT_ANCHOR_COUNT = 100
_ASCENT_SCORE = 0.6


def list_check_files(data: object, split: str) -> list[str]:
    """Return evenly spaced images of the split. They need no labels."""
    sources = load_data(data, split).get(split)
    if not sources:
        raise PostoptError(f"data={data} has no split '{split}'")
    files = list_split_files(sources)
    return [files[index] for index in select_evenly(len(files), MAX_CHECKED_IMAGES)]


def _maximize_scores(module: torch.nn.Module, image: np.ndarray) -> np.ndarray:
    """Return `image` after a gradient ascent on the highest class scores, so that any model finds objects in it."""
    tensor = torch.from_numpy(stack_inputs([image])).float() / 255
    class_count = len(module.names)
    for _ in range(_ASCENT_STEP_COUNT):
        scores = unwrap_predictions(module(tensor.requires_grad_()))[0, 4 : 4 + class_count].amax(0)
        scores = scores.topk(min(_ASCENT_ANCHOR_COUNT, len(scores))).values
        if scores.median() > _ASCENT_SCORE or not scores.requires_grad:
            break
        (gradient,) = torch.autograd.grad(scores.clamp(min=1e-30).log().sum(), tensor)
        tensor = (tensor.detach() + _ASCENT_STEP_SIZE * gradient.sign()).clamp(0, 1)
    pixels = (tensor[0].detach() * 255).round().byte().permute(1, 2, 0).numpy()
    return np.ascontiguousarray(pixels[..., ::-1] if image.shape[2] == 3 else pixels)


def _create_sample_images(baseline: BaselinePredictor) -> list[np.ndarray]:
    """Return Ultralytics' sample images and, if the model finds little in them, versions in which it finds more."""
    images = [read_model_input(file, 3) for file in sorted(ASSETS.glob("*.jpg"))]
    images = [
        convert_channels(image if baseline.channels == 3 else image[..., 0], baseline.channels) for image in images
    ]
    if sum(len(baseline.predict(image)) for image in images) >= _MIN_SAMPLE_BOXES:
        return images
    with torch.inference_mode(False), torch.enable_grad():
        module = deepcopy(baseline.model.model).cpu().float().eval().requires_grad_(False)
        module.end2end = False
        module.model[-1].shape = None  # its cached anchors are inference tensors, which have no gradient
        size = baseline.spec.input_spec.imgsz[::-1]
        return images + [_maximize_scores(module, np.atleast_3d(cv2.resize(image, size))) for image in images]


def convert_results(results: Any) -> Detections:
    """Return the boxes and keypoints of one image's `Results`."""
    rows = (results.boxes if results.obb is None else results.obb).data.float().numpy(force=True)
    detections = Detections(np.array([0, len(rows)]), boxes=rows[:, :-2], scores=rows[:, -2], classes=rows[:, -1])
    if results.keypoints is not None:
        detections.keypoints = results.keypoints.data.float().numpy(force=True)
    return detections


def compare_export(
    path: Path,
    baseline: BaselinePredictor,
    *,
    files: Sequence[str] | None,
    tolerance: Tolerance,
    batch_size: int,
    client_arguments: Mapping[str, Any],
) -> Agreement:
    """Compare the export with `baseline` on `files`, or on sample images.

    The export runs with Ultralytics' defaults, apart from `client_arguments`. `tolerance` is in pixels of the input.
    """
    spec = baseline.spec
    if spec.is_dynamic and not spec.pads_input:
        batch_size = 1  # Ultralytics pads a batch of mixed shapes differently
    images = iter(_generate_images(baseline, files))
    client = _load_client(path, baseline, client_arguments)
    agreement = Agreement(tolerance)
    while batch := list(islice(images, batch_size)):
        full_batch = list(islice(cycle(batch), batch_size))
        for image, results in zip(batch, client(source=full_batch), strict=False):
            scale = max(np.divide(image.shape[:2], spec.input_spec.imgsz))
            expected = convert_results(baseline.predict(image))
            expected.scores = spec.convert_scores(expected.scores)
            agreement = agreement.add_image(expected, convert_results(results), scale)
    return agreement


def _generate_images(baseline: BaselinePredictor, files: Sequence[str] | None) -> Iterable[np.ndarray]:
    if files is None:
        return _create_sample_images(baseline)
    images = (read_model_input(file, baseline.channels) for file in files)
    return create_progress_bar("Checking the export", images, len(files))


def _load_client(path: Path, baseline: BaselinePredictor, client_arguments: Mapping[str, Any]) -> Any:
    """Return Ultralytics' own predictor for the export at `path`."""
    client = baseline.predictor.base(overrides={**baseline.settings, "rect": True, **client_arguments})
    with suppress_info_messages(), ExitStack() as stack:
        if path.is_dir():
            stack.enter_context(run_openvino_in_32_bits())
        client.setup_model(str(path), verbose=False)
    if RECIPE_METADATA_KEY not in client.model.metadata:
        raise create_incompatibility_error("export with a recipe", "its exporter drops the recipe's metadata")
    return client
