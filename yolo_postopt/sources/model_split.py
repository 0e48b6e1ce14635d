"""An Ultralytics model on a labeled split of its data: loading, label validation, cached capture and timing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.ultralytics.data.capturing import (
    capture_split,
    measure_forward_milliseconds,
    read_ground_truth,
)
from yolo_postopt.integrations.ultralytics.data.sharding import capture_on_cluster
from yolo_postopt.integrations.ultralytics.data.split import Split
from yolo_postopt.integrations.ultralytics.data.split_content import SplitContent, find_training_images
from yolo_postopt.integrations.ultralytics.model import loading
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.integrations.ultralytics.probes.features import require_feature
from yolo_postopt.integrations.ultralytics.upstream import get_predict_iou
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.objectives.constraints import validate_constrained_classes
from yolo_postopt.recipe.views import InputConfig, View
from yolo_postopt.sources import label_checks
from yolo_postopt.sources.base import validate_name_limits, validate_split_size
from yolo_postopt.sources.cache import get_shard_directory, load_or_create_capture
from yolo_postopt.structures.model_spec import DEFAULT_IOU, DEFAULT_MAX_DET
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import compute_fingerprint

# The arguments of Ultralytics that change the candidates or the ground truth.
_CAPTURE_ARGUMENTS = (
    "imgsz",
    "quantize",
    "nms",
    "classes",
    "single_cls",
    "fraction",
    "dnn",
    "overlap_mask",
    "mask_ratio",
    "max_det",
)
_CAPTURE_LIBRARIES = ("yolo-postopt", "ultralytics", "torch")
_STANDARD_SPLITS = ("train", "val", "test")


@dataclass(frozen=True, kw_only=True)
class ModelSplit:
    """A loaded model with a validated split, which can be captured for any views. Create it with `load`.

    Attributes:
        model: The main Ultralytics model.
        member_paths: The files of the further members of an ensemble.
        model_names: The names of all models, separated by commas.
        data: The content of the data YAML.
        data_name: The value of `data=`.
        arguments: The arguments that are forwarded to Ultralytics.
        content: The split, with the digests and groups of its images.
        training_image_count: The number of the split's images that have a byte copy in the data's `train` split.
        do_names_agree: Whether a class name confirms that the labels belong to the model.
        ray_address: The address of the Ray cluster that runs the forward passes; None for this process.
    """

    model: Any
    adapter: ModelAdapter
    member_paths: Sequence[Path]
    model_names: str
    data: dict[str, Any]
    data_name: str
    arguments: Mapping[str, Any]
    content: SplitContent
    training_image_count: int
    do_names_agree: bool
    ray_address: str | None

    @classmethod
    def load(
        cls,
        *,
        models: Sequence[Any],
        data: object,
        split_name: str,
        groups: str | bool | None,
        arguments: Mapping[str, Any],
        required_precision: int | str | None,
        objective_config: ObjectiveConfig,
        ray_address: str | None = None,
    ) -> Self:
        """Load a model and a split, and validate that they fit each other. The network does not run on the images.

        Args:
            models: The main model and any further ensemble members, as paths or Ultralytics models.
            data: The path of the data YAML.
            split_name: The split to capture.
            groups: The value of `groups=`.
            arguments: The arguments that are forwarded to Ultralytics.
            required_precision: The value of `quantize=` that the model must run at; None for any.
            objective_config: The objective, whose constrained classes must be among the evaluated ones.
            ray_address: The value of `ray=`.

        Raises:
            PostoptError: If the model, the data or an argument is invalid.
        """
        members = models[1:]
        member_paths = loading.resolve_member_paths(members)
        model = loading.load_model(models[0], arguments.get("task"))
        require_feature("tune", model.task)
        dataset = loading.load_data(data, split_name)

        adapter = loading.load_adapter(model, {**arguments, "data": dataset.get("yaml_file")}, dataset.get("flip_idx"))
        adapter.validate_precision(required_precision)
        adapter.warn_about_built_in_nms()
        validate_name_limits(adapter.names)

        split = Split.load(
            model=model,
            adapter=adapter,
            data=dataset,
            name=split_name,
            arguments=_apply_fraction(arguments, split_name),
        )
        content = SplitContent.read(split, groups)
        validate_constrained_classes(objective_config, adapter.names, split.classes, is_single_class=split.single_cls)
        do_names_agree = _validate_class_names(split)
        validate_split_size(len(split.files), split.ground_truth_count, split_name)
        adapter.reserve_detections(split.max_det)

        return cls(
            model=model,
            adapter=adapter,
            member_paths=member_paths,
            model_names=",".join(str(getattr(item, "model_name", item)) for item in (model, *members)),
            data=dataset,
            data_name=str(data),
            arguments=arguments,
            content=content,
            training_image_count=int(find_training_images(dataset, split.files, content.digests).sum()),
            do_names_agree=do_names_agree,
            ray_address=ray_address,
        )

    @property
    def split(self) -> Split:
        return self.content.split

    @property
    def names(self) -> tuple[str, ...]:
        """The model's class names."""
        return self.adapter.names

    @property
    def classes(self) -> tuple[int, ...] | None:
        """The evaluated class ids; None for all."""
        return None if self.split.classes is None else tuple(self.split.classes)

    @property
    def baseline_has_max_det(self) -> bool:
        """Whether the `max_det` of a tuned recipe also applies to Ultralytics' NMS."""
        return self.split.baseline_max_det == self.split.max_det

    @cached_property
    def identity(self) -> dict[str, Any]:
        """The arguments that determine a capture, and the fingerprints `model` and `data`.

        The first access reads the files of the ensemble members, so validate those before it.
        """
        fingerprints = {
            "model": loading.compute_model_fingerprint(self.model, self.member_paths),
            "data": self.content.compute_fingerprint(),
        }
        return self._select_capture_arguments() | fingerprints

    @property
    def settings(self) -> dict[str, Any]:
        """What a results file records about the model and the data."""
        settings = {"model": self.model_names, "data": self.data_name, "task": self.adapter.output_spec.task}
        settings |= self._select_capture_arguments()
        precision: Any = self.adapter.precision
        if precision != 32 or "quantize" in settings:
            settings["quantize"] = precision
        return settings

    def _select_capture_arguments(self) -> dict[str, Any]:
        selected = {name: self.arguments[name] for name in _CAPTURE_ARGUMENTS if name in self.arguments}
        return selected | {"imgsz": list(self.adapter.input_spec.imgsz)}

    def is_repeated_as_train(self, split_name: str) -> bool:
        """Return whether `train` only repeats `split_name`, as in data that comes without its training images."""
        return split_name != "train" and self.data.get("train") == self.data.get(split_name)

    def create_template(self) -> Recipe:
        """Return a recipe without steps that has the model's input configuration, class names and `max_det`."""
        input_spec = self.adapter.input_spec
        output_spec = self.adapter.output_spec
        predict_iou = get_predict_iou()
        input_config = InputConfig(
            imgsz=input_spec.imgsz,
            channels=self.adapter.channels,
            quantize=16 if self.adapter.is_half else None,
            stride=input_spec.stride,
            nms_free=output_spec.is_nms_free,
            single_cls=self.split.single_cls,
            flip_idx=output_spec.flip_idx,
            predict_iou=None if predict_iou == DEFAULT_IOU else predict_iou,
            rect=True,
            size_reference=max(input_spec.imgsz) if input_spec.resize_mode == "letterbox" else None,
            max_candidates=None,
        )
        max_det = None if self.split.max_det == DEFAULT_MAX_DET else self.split.max_det
        return Recipe(steps=(), input=input_config, names=self.names, max_det=max_det)

    def read_other_split(self, split_name: str, groups: str | bool | None) -> SplitContent:
        """Read a second split of the data, such as a holdout. A single `fraction` does not apply to it."""
        arguments = self.arguments
        if _has_single_fraction(arguments):
            arguments = {**arguments, "fraction": 1.0}
        return SplitContent.read(
            Split.load(model=self.model, adapter=self.adapter, data=self.data, name=split_name, arguments=arguments),
            groups,
        )

    def capture_views(self, views: Sequence[View]) -> Capture:
        """Return the capture of the split for `views`, or raise `PostoptError` if its labels do not fit the model."""
        capture = self.capture_content(views, self.content)
        name = f"data={self.data_name}"
        if not self.do_names_agree:
            label_checks.validate_image_pairing(capture, 0, name, "The labels do not seem to belong to this model.")
        label_checks.validate_class_pairing(capture, 0, name)
        return capture

    def capture_content(self, views: Sequence[View], content: SplitContent) -> Capture:
        """Return the capture of `content`, this split or one from `read_other_split`, without validating its labels."""
        split = content.split
        label_fingerprint = compute_fingerprint(split.label_bytes)

        def generate_batches(directory: Path) -> Iterable[Capture]:
            if self.ray_address:
                batches = capture_on_cluster(self.ray_address, split, views, get_shard_directory(directory))
            else:
                batches = capture_split(split, views)
            return (replace(batch, label_fingerprint=label_fingerprint) for batch in batches)

        capture = load_or_create_capture(self._create_cache_key(views, content), generate_batches, split.name)
        if capture.label_fingerprint != label_fingerprint:
            capture = replace(capture, ground_truth=read_ground_truth(split))
        return replace(capture, classes=None if split.single_cls else self.classes, groups=content.groups)

    def measure_views(self, views: Sequence[View]) -> dict[int, float]:
        """Return the milliseconds of each view's forward passes, by view index."""
        return measure_forward_milliseconds(self.split, views)

    def _create_cache_key(self, views: Sequence[View], content: SplitContent) -> dict[str, Any]:
        adapter = self.adapter
        has_masks = adapter.output_spec.task == "segment"  # a capture holds their overlaps with the labels instead
        return self.identity | {
            "data": content.compute_fingerprint() if has_masks else compute_fingerprint(content.digests),
            "selected_classes": content.split.classes,
            "views": [view.model_dump(mode="json") for view in views],
            "network": [
                adapter.output_spec,
                adapter.input_spec,
                adapter.names,
                adapter.device.type,
                adapter.is_half,
                adapter.max_det,
            ],
            "files": content.split.files,
            "sigmas": self.data.get("kpt_oks_sigmas"),
            "versions": [version(name) for name in _CAPTURE_LIBRARIES],
        }


def _has_single_fraction(arguments: Mapping[str, Any]) -> bool:
    fraction = arguments.get("fraction")
    return fraction is not None and not isinstance(fraction, list)


def _apply_fraction(arguments: Mapping[str, Any], split_name: str) -> Mapping[str, Any]:
    """Return `arguments` with a single `fraction` applied to `split_name`. Ultralytics applies it to `train` only."""
    if not _has_single_fraction(arguments):
        return arguments
    fraction = arguments["fraction"]
    if split_name not in _STANDARD_SPLITS:
        raise PostoptError(f"fraction={fraction} applies to the splits train, val and test only, not to '{split_name}'")
    return {**arguments, "fraction": [fraction] * len(_STANDARD_SPLITS)}


def _validate_class_names(split: Split) -> bool:
    """Raise `PostoptError` if the data's classes are not the model's. Return whether any name confirms them."""
    if split.single_cls:
        return False
    labeled_ids = np.unique(np.concatenate([label["cls"] for label in split.dataset.labels])).astype(int)
    data_names = list(map(str, split.data["names"].values()))
    return label_checks.validate_class_names(
        split.adapter.names, data_names, labeled_ids.tolist(), is_selection=split.has_explicit_classes
    )
