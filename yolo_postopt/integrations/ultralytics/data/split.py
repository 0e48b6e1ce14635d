"""A split of the data, read through the same validator, loader and label code as in `yolo val`."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from ultralytics.engine.model import Model

from yolo_postopt.integrations.ultralytics.compatibility import detect_ap_integration, validate_matching
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.integrations.ultralytics.modes.factories import get_default_class
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.model_spec import DEFAULT_MAX_DET
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import create_progress_bar

_MAX_DET_HEADROOM = 2  # times the largest number of objects in one image


class Split:
    """The split `name` of `data`, for a model and Ultralytics' `arguments`.

    Attributes:
        classes: The evaluated class ids; None for all.
        max_det: The limit for a tuned recipe.
        baseline_max_det: The limit for Ultralytics' NMS, which keeps its default unless val would raise it.
    """

    def __init__(
        self, model: Model, adapter: ModelAdapter, data: dict[str, Any], name: str, arguments: Mapping[str, Any]
    ) -> None:
        self.model, self.adapter, self.data, self.name, self.arguments = model, adapter, data, name, arguments
        args = {**model.overrides, **arguments, "imgsz": max(adapter.input_spec.imgsz), "split": name, "rect": False}
        self.has_explicit_classes = args.get("classes") is not None
        self.classes = ClassMap(adapter.names).resolve_selection(args["classes"]) if self.has_explicit_classes else None
        if self.classes is None and data["nc"] < len(adapter.names) and not args.get("single_cls"):
            self.classes = list(range(data["nc"]))  # boxes of classes that the data lacks are no false positives
        self.validator = self._create_validator(args | {"classes": self.classes, "mode": "val"})
        self._has_started_loader = False
        self.dataset, self.ap_integration = self.validator.dataloader.dataset, detect_ap_integration()
        self.single_cls, self.files = bool(self.validator.args.single_cls), list(self.dataset.im_files)
        counts = [len(label["cls"]) for label in self.dataset.labels]
        self.ground_truth_count, self.max_object_count = sum(counts), max(counts)
        self.max_det = int(args.get("max_det") or max(DEFAULT_MAX_DET, _MAX_DET_HEADROOM * self.max_object_count))
        self.baseline_max_det = DEFAULT_MAX_DET if self.validator.args.max_det == DEFAULT_MAX_DET else self.max_det

    def _create_validator(self, args: dict[str, Any]) -> Any:
        with tempfile.TemporaryDirectory() as unused_directory:
            validator = get_default_class(self.model, "validator")(save_dir=Path(unused_directory), args=args)
        validate_matching(validator)
        if not self.data.get(self.name):
            raise PostoptError(f"the data has no split '{self.name}'")
        # Without `names`, the loader keeps labels of classes that the model lacks, so that a study can reject them.
        validator.data, validator.stride = self.data, self.adapter.input_spec.stride
        validator.device, validator.training = torch.device("cpu"), False
        if self.adapter.device.type in ("cpu", "mps"):
            validator.args.workers = 0
        try:
            validator.dataloader = validator.get_dataloader(self.data[self.name], validator.args.batch)
        except (FileNotFoundError, RuntimeError, ValueError) as error:
            raise PostoptError(f"split '{self.name}': {error}") from None
        validator.init_metrics(self.adapter.model)
        return validator

    @cached_property
    def label_bytes(self) -> list[bytes]:
        """Each image's labels as they were parsed, for a fingerprint."""
        keys = ("cls", "bboxes", "keypoints")
        per_image = ([*(label.get(key) for key in keys), *label["segments"]] for label in self.dataset.labels)
        return [b"|".join(array.tobytes() for array in arrays if array is not None) for arrays in per_image]

    def generate_batches(self, images: Sequence[int] | None = None) -> Iterable[dict[str, Any]]:
        """Yield preprocessed batches: of all images with a progress bar, or of these `images` without one."""
        batches, size = self.validator.dataloader, self.validator.args.batch
        if images is None:
            if self._has_started_loader:  # it would continue where an abandoned pass has stopped
                batches.reset()
            self._has_started_loader = True
            batches = create_progress_bar(f"Capturing {self.name}", batches)
        else:
            ranges = (images[start : start + size] for start in range(0, len(images), size))
            batches = (self.dataset.collate_fn([self.dataset[image] for image in indices]) for indices in ranges)
        return map(self.validator.preprocess, batches)
