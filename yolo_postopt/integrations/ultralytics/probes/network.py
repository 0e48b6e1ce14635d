"""The input of the probes: a tiny network with random weights, images of noise, and labels that it partly finds."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import torch
from ultralytics import YOLO
from ultralytics.utils import LOGGER, YAML

from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.utils.attributes import override_attribute
from yolo_postopt.utils.logging import suppress_info_messages

_IMAGE_SIZE = 96
# One image is padded and not resized, and the other is resized too.
_IMAGE_SHAPES = ((56, 96, 3), (192, 144, 3))
_CLASS_COUNT = 2
_KEYPOINT_SHAPE = [2, 3]
_MASK_COEFFICIENT_COUNT = 32
_HEADS: dict[str, list[Any]] = {
    "detect": ["Detect", ["nc"]],
    "segment": ["Segment", ["nc", _MASK_COEFFICIENT_COUNT, 8]],
    "pose": ["Pose", ["nc", "kpt_shape"]],
    "obb": ["OBB", ["nc", 1]],
}
_LABEL_STRIDE = 2  # every other box of the model is a label
_WEIGHT_GAIN = 2.0  # spreads the scores over all thresholds
_DISTANCE_BIN_COUNT = 16  # a head predicts each edge as a distribution over this many distances
_DISTANCE_PENALTY = 3.0
# The device is an object, because older releases hide all GPUs from the process when they parse "cpu".
RUN_ARGUMENTS = {"imgsz": _IMAGE_SIZE, "device": torch.device("cpu"), "verbose": False, "save": False, "plots": False}


@dataclass
class ProbeInput:
    """A model for `task` with its images. All files are written to `directory`."""

    task: str
    directory: Path

    @cached_property
    def model_path(self) -> Path:
        """The YAML file that describes the network: three convolutions, and a head of one level."""
        layout = {
            "nc": _CLASS_COUNT,
            "kpt_shape": _KEYPOINT_SHAPE,
            "backbone": [[-1, 1, "Conv", [8, 3, 2]] for _ in range(3)],
            "head": [[[2], 1, *_HEADS[self.task]]],
        }
        path = self.directory / "probe.yaml"
        YAML.save(path, layout)
        return path

    @cached_property
    def model(self) -> YOLO:
        model = YOLO(self.model_path, task=self.task)
        for layer in model.model.modules():
            if isinstance(layer, torch.nn.Conv2d) and layer.weight.requires_grad:
                _initialize_layer(layer)
        model.model.eval()
        return model

    @cached_property
    def images(self) -> list[np.ndarray]:
        generator = np.random.default_rng(0)
        return [generator.integers(0, 256, shape, np.uint8) for shape in _IMAGE_SHAPES]

    def predict(self, images: list[np.ndarray], *, mode: str = "predict", **arguments: Any) -> list[Any]:
        """Return the results of `predict` or `track`, image by image, as they are before any tracker."""
        results: list[Any] = []

        def record_results(predictor: Any) -> None:  # under the `yolo` command, a call returns nothing
            results.extend(predictor.results)

        callbacks = self.model.callbacks["on_predict_postprocess_end"]
        callbacks.insert(0, record_results)
        for image in images:
            getattr(self.model, mode)(image, **RUN_ARGUMENTS, **arguments)
        self.model.callbacks["on_predict_postprocess_end"].remove(record_results)
        return results

    def validate(self, **arguments: Any) -> Any:
        """Return the metrics of `val`."""
        with upstream.disable_font_download():
            return self.model.val(data=self.data_path, project=self.directory, **RUN_ARGUMENTS, **arguments)

    @cached_property
    def data_path(self) -> str:
        """The data YAML of the images. Their labels are some of the model's own boxes."""
        for name in ("images", "labels"):
            (self.directory / name).mkdir()
        for index, results in enumerate(self.predict(self.images)):
            cv2.imencode(".png", results.orig_img)[1].tofile(self.directory / f"images/{index}.png")
            np.savetxt(self.directory / f"labels/{index}.txt", self._create_labels(results[::_LABEL_STRIDE]), "%g")
        path = self.directory / "data.yaml"
        splits = {"path": str(self.directory), "train": "images", "val": "images"}
        YAML.save(path, splits | {"names": self.model.names, "kpt_shape": _KEYPOINT_SHAPE})
        return str(path)

    def _create_labels(self, results: Any) -> np.ndarray:
        """Return the rows of a label file."""
        boxes = results.obb if self.task == "obb" else results.boxes
        if self.task == "obb":
            coordinates = boxes.xyxyxyxyn.flatten(1)
        elif self.task == "segment":
            coordinates = boxes.xyxyn[:, [0, 1, 2, 1, 2, 3, 0, 3]]
        elif self.task == "pose":
            points = results.keypoints.xyn
            visible_points = torch.cat([points, torch.ones_like(points[..., :1])], 2)
            coordinates = torch.cat([boxes.xywhn, visible_points.flatten(1)], 1)
        else:
            coordinates = boxes.xywhn
        return np.column_stack([boxes.cls, coordinates.clamp(0, 1)])


def _initialize_layer(layer: torch.nn.Conv2d) -> None:
    """Draw the weights of `layer`, so that boxes and keypoints lie near their anchors, and masks are not empty."""
    torch.nn.init.normal_(layer.weight, std=_WEIGHT_GAIN * layer.weight[0].numel() ** -0.5)
    if layer.bias is None:  # only the output layers have one, and their sizes tell them apart
        return
    torch.nn.init.zeros_(layer.bias)
    if layer.out_channels == 4 * _DISTANCE_BIN_COUNT:
        layer.bias.data = -_DISTANCE_PENALTY * (torch.arange(_DISTANCE_BIN_COUNT) - 1.5).abs().repeat(4)
    elif layer.out_channels == _MASK_COEFFICIENT_COUNT:
        layer.bias.data += 2
    elif layer.out_channels == math.prod(_KEYPOINT_SHAPE):
        layer.weight.data *= 0.1
    elif layer.out_channels == _CLASS_COUNT:  # without this offset, one sign of the activations decides all scores
        layer.weight.data -= layer.weight.data.mean(1, keepdim=True)


@contextmanager
def create_probe_input(task: str) -> Iterator[ProbeInput]:
    """Yield the input of a probe. Within the block, a run leaves no message, file, random draw or setting behind."""
    thread_count = torch.get_num_threads()
    random_state = random.getstate()
    with (
        TemporaryDirectory() as directory,
        suppress_info_messages(),  # which hides progress bars too
        override_attribute(LOGGER, "disabled", True),
        upstream.disable_analytics(),
        torch.inference_mode(False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        try:
            yield ProbeInput(task, Path(directory).resolve())
        finally:
            torch.set_num_threads(thread_count)
            random.setstate(random_state)
