"""A split of the data, read through the same validator, loader and label code as in `yolo val`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from ultralytics.engine.model import Model

from yolo_postopt.evaluation.capture import ApIntegration
from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.integrations.ultralytics.model.loading import get_default_class
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.model_spec import DEFAULT_MAX_DET
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import create_progress_bar

_MAX_DET_HEADROOM = 2  # times the largest number of objects in one image


@dataclass(kw_only=True, eq=False)
class Split:
    """The split `name` of `data`, for a model and Ultralytics' `arguments`.

    Attributes:
        validator: Ultralytics' validator, which has the loader and prepares the labels.
        classes: The evaluated class ids; None for all.
        has_explicit_classes: Whether `classes=` has selected them.
        max_det: The limit for a tuned recipe.
    """

    model: Model
    adapter: ModelAdapter
    data: dict[str, Any]
    name: str
    arguments: Mapping[str, Any]
    validator: Any
    classes: list[int] | None
    has_explicit_classes: bool
    max_det: int
    ap_integration: ApIntegration
    _has_started_loader: bool = field(default=False, init=False)

    @classmethod
    def load(
        cls, *, model: Model, adapter: ModelAdapter, data: dict[str, Any], name: str, arguments: Mapping[str, Any]
    ) -> Self:
        """Read the labels of the split, or raise `PostoptError` if `data` has no such split that can be read."""
        settings = {**model.overrides, **arguments}
        classes = _select_classes(settings, adapter.names, data["nc"])
        overrides = {"imgsz": max(adapter.input_spec.imgsz), "split": name, "rect": False, "classes": classes}
        validator = _create_validator(model, adapter, data, settings | overrides | {"mode": "val"})
        max_object_count = max(_count_objects(validator.dataloader.dataset))
        return cls(
            model=model,
            adapter=adapter,
            data=data,
            name=name,
            arguments=arguments,
            validator=validator,
            classes=classes,
            has_explicit_classes=settings.get("classes") is not None,
            max_det=int(settings.get("max_det") or max(DEFAULT_MAX_DET, _MAX_DET_HEADROOM * max_object_count)),
            ap_integration=upstream.detect_ap_integration(),
        )

    @property
    def dataset(self) -> Any:
        return self.validator.dataloader.dataset

    @cached_property
    def files(self) -> list[str]:
        return list(self.dataset.im_files)

    @property
    def single_cls(self) -> bool:
        return bool(self.validator.args.single_cls)

    @property
    def ground_truth_count(self) -> int:
        return sum(_count_objects(self.dataset))

    @property
    def max_object_count(self) -> int:
        """The largest number of objects in one image."""
        return max(_count_objects(self.dataset))

    @property
    def baseline_max_det(self) -> int:
        """The limit for Ultralytics' NMS, which keeps its default unless val would raise it."""
        return DEFAULT_MAX_DET if self.validator.args.max_det == DEFAULT_MAX_DET else self.max_det

    @cached_property
    def label_bytes(self) -> list[bytes]:
        """Each image's labels as they were parsed, for a fingerprint."""
        keys = ("cls", "bboxes", "keypoints")
        per_image = ([*(label.get(key) for key in keys), *label["segments"]] for label in self.dataset.labels)
        return [b"|".join(array.tobytes() for array in arrays if array is not None) for arrays in per_image]

    def generate_batches(self, images: Sequence[int] | None = None) -> Iterable[dict[str, Any]]:
        """Yield preprocessed batches: of all images with a progress bar, or of these `images` without one."""
        batches = self._read_all_batches() if images is None else self._read_batches(images)
        return map(self.validator.preprocess, batches)

    def _read_all_batches(self) -> Iterable[dict[str, Any]]:
        loader = self.validator.dataloader
        if self._has_started_loader:  # it would continue where an abandoned pass has stopped
            loader.reset()
        self._has_started_loader = True
        return create_progress_bar(f"Capturing {self.name}", loader)

    def _read_batches(self, images: Sequence[int]) -> Iterable[dict[str, Any]]:
        batch_size = self.validator.args.batch
        for start in range(0, len(images), batch_size):
            yield self.dataset.collate_fn([self.dataset[image] for image in images[start : start + batch_size]])


def _count_objects(dataset: Any) -> list[int]:
    """Return the number of labeled objects in each image."""
    return [len(label["cls"]) for label in dataset.labels]


def _select_classes(settings: Mapping[str, Any], names: Sequence[str], data_class_count: int) -> list[int] | None:
    if settings.get("classes") is not None:
        return ClassMap(names).resolve_selection(settings["classes"])
    if data_class_count < len(names) and not settings.get("single_cls"):
        return list(range(data_class_count))  # boxes of classes that the data lacks are no false positives
    return None


def _create_validator(model: Model, adapter: ModelAdapter, data: dict[str, Any], settings: Mapping[str, Any]) -> Any:
    split_name = settings["split"]
    validator = upstream.create_validator(get_default_class(model, "validator"), settings)
    upstream.validate_matching(validator)
    if not data.get(split_name):
        raise PostoptError(f"the data has no split '{split_name}'")
    # Without `names`, the loader keeps labels of classes that the model lacks, so that a study can reject them.
    validator.data = data
    validator.stride = adapter.input_spec.stride
    validator.device = torch.device("cpu")
    validator.training = False
    if adapter.device.type in ("cpu", "mps"):
        validator.args.workers = 0
    try:
        validator.dataloader = validator.get_dataloader(data[split_name], validator.args.batch)
    except (FileNotFoundError, RuntimeError, ValueError) as error:
        raise PostoptError(f"split '{split_name}': {error}") from None
    validator.init_metrics(adapter.model)
    return validator
