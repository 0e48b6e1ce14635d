"""An Ultralytics model with its data as the source of a capture."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.groups import match_groups
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.export_limits import STATIC_FORMAT, select_candidate_limit
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.integrations.ultralytics.compatibility import PREDICT_IOU
from yolo_postopt.integrations.ultralytics.data.capturing import (
    capture_split,
    measure_forward_milliseconds,
    read_ground_truth,
)
from yolo_postopt.integrations.ultralytics.data.images import read_display_image
from yolo_postopt.integrations.ultralytics.data.sharding import capture_on_cluster
from yolo_postopt.integrations.ultralytics.data.split import Split
from yolo_postopt.integrations.ultralytics.data.split_content import SplitContent, find_training_images
from yolo_postopt.integrations.ultralytics.model import loading
from yolo_postopt.integrations.ultralytics.model.origin import compute_weights_fingerprint
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner
from yolo_postopt.objectives.constraints import validate_constrained_classes
from yolo_postopt.recipe.views import CanvasView, InputConfig, View
from yolo_postopt.sources import label_checks
from yolo_postopt.sources.base import CaptureSource, validate_name_limits, validate_split_size
from yolo_postopt.sources.cache import load_or_create_capture
from yolo_postopt.structures.image_transform import create_letterbox
from yolo_postopt.structures.model_spec import DEFAULT_IOU, DEFAULT_MAX_DET
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.search.view_space import ViewSearchSpace
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import compute_fingerprint
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.shell import format_command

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


class ModelSource(CaptureSource):
    """`models` are the main model and any further ensemble members. `arguments` are forwarded to Ultralytics."""

    def __init__(self, models: Sequence[Any], data: object, config: TuningConfig, arguments: Mapping[str, Any]) -> None:
        self._config, self._arguments, self._data_name = config, arguments, str(data)
        self.read_image = read_display_image
        members = loading.resolve_member_paths(models[1:])
        self.model = loading.load_model(models[0], arguments.get("task"))
        self._data = loading.load_data(data, config.split)
        self.adapter = adapter = loading.load_adapter(
            self.model, {**arguments, "data": self._data.get("yaml_file")}, self._data.get("flip_idx")
        )
        adapter.validate_precision(self._get_required_precision())
        adapter.warn_about_built_in_nms()
        self.names = adapter.names
        validate_name_limits(self.names)
        self._content = self._read_split(config.split, config.groups)
        self.split = self._content.split
        self.classes = None if self.split.classes is None else tuple(self.split.classes)
        validate_constrained_classes(config, self.names, self.split.classes, is_single_class=self.split.single_cls)
        self._do_names_agree = self._validate_class_names()
        validate_split_size(len(self.split.files), self.split.ground_truth_count, config.split)
        self._holdout = self._read_holdout(config.holdout) if config.holdout else None
        self.training_image_count = int(find_training_images(self._data, self.split.files, self._content.digests).sum())
        adapter.reserve_detections(self.split.max_det)
        self._members = members
        self._view_space = self._create_view_space(config.pad or 0)

        recorded = {key: arguments[key] for key in _CAPTURE_ARGUMENTS if key in arguments} | {
            "imgsz": list(adapter.input_spec.imgsz)
        }
        self.identity = recorded | {
            "model": loading.compute_model_fingerprint(self.model, members),
            "data": self._content.compute_fingerprint(),
        }
        self.weights_fingerprint = compute_weights_fingerprint(self.model)
        model_names = ",".join(str(getattr(model, "model_name", model)) for model in (self.model, *models[1:]))
        self.settings = {"model": model_names, "data": self._data_name, "task": adapter.output_spec.task, **recorded}
        if adapter.precision != 32 or "quantize" in recorded:
            self.settings["quantize"] = adapter.precision

    def _get_required_precision(self) -> int | str | None:
        return self._arguments.get("quantize")

    def resume_study(self, stored_settings: Mapping[str, Any]) -> None:
        if "pad" not in stored_settings:  # its trials refer to views with and without padding
            self._view_space = self._create_view_space(None)

    def _create_view_space(self, pad: int | None) -> ViewSearchSpace:
        members = self._members
        split, input_spec, output_spec = self.split, self.adapter.input_spec, self.adapter.output_spec
        if export_format := self._config.format:
            self._validate_exportable(members)
        input_config = InputConfig(
            imgsz=input_spec.imgsz,
            channels=self.adapter.channels,
            quantize=16 if self.adapter.is_half else None,
            stride=input_spec.stride,
            nms_free=output_spec.is_nms_free,
            single_cls=split.single_cls,
            flip_idx=output_spec.flip_idx,
            predict_iou=None if PREDICT_IOU == DEFAULT_IOU else PREDICT_IOU,
            rect=export_format is None,
            size_reference=max(input_spec.imgsz) if input_spec.resize_mode == "letterbox" else None,
            max_candidates=select_candidate_limit(split.max_object_count) if export_format == STATIC_FORMAT else None,
        )
        max_det = None if split.max_det == DEFAULT_MAX_DET else split.max_det
        template = Recipe(steps=(), input=input_config, names=self.names, max_det=max_det)
        can_flip = output_spec.task != "pose" or output_spec.flip_idx is not None
        space = ViewSearchSpace.from_model(template, input_spec, members, self._config.passes, pad, can_flip=can_flip)
        MultiViewRunner(self.adapter, space.views)  # rejects members and views that cannot run
        has_max_det = split.baseline_max_det == split.max_det
        return replace(space, baseline_has_max_det=has_max_det, has_masks=output_spec.task == "segment")

    def _validate_exportable(self, members: Sequence[Path]) -> None:
        loading.validate_exportable(self.model)
        if members:
            raise PostoptError(f"format={self._config.format} exports one model, so it cannot tune an ensemble")
        if self.adapter.output_spec.task == "segment" and (self._config.passes or 1) > 1:
            raise PostoptError(
                f"format={self._config.format} supports the masks of one pass only, so it needs passes=1"
            )

    def _resolve_views(self, views: Sequence[View]) -> Sequence[View]:
        return list(map(CanvasView.from_view, views)) if self._config.format else views

    def _record_input_shape(self, capture: Capture, space: ViewSearchSpace) -> ViewSearchSpace:
        """If all images have one input shape, make that the shape of an export."""
        spec, sizes = self.adapter.input_spec, np.unique(capture.candidates.image_sizes.astype(int), axis=0).tolist()
        shape, *other_shapes = {create_letterbox((0, 0, width, height), spec).input_shape for width, height in sizes}
        if other_shapes or self._config.format:
            return space
        return replace(space, template=space.template.replace_input(export_imgsz=shape))

    def _read_split(self, name: str, groups: str | bool | None) -> SplitContent:
        """Ultralytics applies a single `fraction` to `train` only; here it selects from the split that is tuned on."""
        arguments, fraction = self._arguments, self._arguments.get("fraction")
        if fraction is not None and not isinstance(fraction, list):
            if name == self._config.split and name not in ("train", "val", "test"):
                raise PostoptError(
                    f"fraction={fraction} applies to the splits train, val and test only, not to '{name}'"
                )
            arguments = {**arguments, "fraction": [fraction] * 3 if name == self._config.split else 1.0}
        return SplitContent.read(Split(self.model, self.adapter, self._data, name, arguments), groups)

    def _validate_class_names(self) -> bool:
        if self.split.single_cls:
            return False
        labeled_ids = np.unique(np.concatenate([label["cls"] for label in self.split.dataset.labels])).astype(int)
        data_names = list(map(str, self._data["names"].values()))
        return label_checks.validate_class_names(
            self.names, data_names, labeled_ids.tolist(), is_selection=self.split.has_explicit_classes
        )

    def is_repeated_as_train(self, split_name: str) -> bool:
        """Return whether `train` only repeats that split, as in data that comes without its training images."""
        return split_name != "train" and self._data.get("train") == self._data.get(split_name)

    def _read_holdout(self, name: str) -> tuple[SplitContent, np.ndarray]:
        """Return the split, and the indices of its images that neither the study nor the training has seen."""
        groups = self._config.groups
        holdout = self._read_split(name, False if isinstance(groups, str) else groups)
        files = holdout.split.files
        if not holdout.split.ground_truth_count:
            raise PostoptError(f"split '{name}' has no labels, so it cannot be the holdout")
        is_copy = self._content.find_copies_in(holdout, compare_pixels=groups is not False)
        is_trained_on = np.zeros(len(files), np.bool_)
        if self.is_repeated_as_train(name):
            LOGGER.warning(f"The data's train repeats holdout={name}, so it is not known whether the model has seen it")
        else:
            is_trained_on = find_training_images(self._data, files, holdout.digests)
        unseen_images = np.flatnonzero(~is_copy & ~is_trained_on)
        is_usable = len(unseen_images) >= min(STATISTICS.fold_count, len(files))
        if not (is_usable and holdout.signatures.box_counts[unseen_images].any()):
            raise PostoptError(
                f"holdout={name} shares {is_copy.sum()} images with split '{self.split.name}' and "
                f"{is_trained_on.sum()} with the training set, whatever their names, which leaves too few of its "
                f"{len(files)}. A holdout must be unseen; groups=False compares bytes only"
            )
        self.seen_holdout_image_count = len(files) - len(unseen_images)
        if isinstance(groups, str):  # it may match no name of the holdout
            holdout = replace(holdout, groups=match_groups([*files, *self.split.files], groups)[: len(files)])
        return holdout, unseen_images

    def _create_cache_key(self, views: Sequence[View], content: SplitContent) -> dict[str, Any]:
        adapter = self.adapter
        has_masks = adapter.output_spec.task == "segment"  # a capture holds their overlaps with the labels instead
        return self.identity | {
            "data": content.compute_fingerprint() if has_masks else compute_fingerprint(content.digests),
            "selected_classes": content.split.classes,
            "views": [view.model_dump(mode="json") for view in self._resolve_views(views)],
            "network": [
                adapter.output_spec,
                adapter.input_spec,
                adapter.names,
                adapter.device.type,
                adapter.is_half,
                adapter.max_det,
            ],
            "files": content.split.files,
            "sigmas": self._data.get("kpt_oks_sigmas"),
            "versions": [version(name) for name in _CAPTURE_LIBRARIES],
        }

    def _capture(self, views: Sequence[View], content: SplitContent) -> Capture:
        split, address = content.split, self._config.ray
        resolved_views = self._resolve_views(views)

        label_fingerprint = compute_fingerprint(split.label_bytes)

        def generate_batches(directory: Path) -> Iterable[Capture]:
            if address:
                batches = capture_on_cluster(address, split, resolved_views, directory)
            else:
                batches = capture_split(split, resolved_views)
            return (replace(batch, label_fingerprint=label_fingerprint) for batch in batches)

        capture = load_or_create_capture(self._create_cache_key(views, content), generate_batches, split.name)
        if capture.label_fingerprint != label_fingerprint:
            capture = replace(capture, ground_truth=read_ground_truth(split))
        return replace(capture, classes=None if split.single_cls else self.classes, groups=content.groups)

    def capture_views(self, views: Sequence[View]) -> Capture:
        """Return the tuning split with these views, or raise `PostoptError` if its labels do not fit the model."""
        capture, name = self._capture(views, self._content), f"data={self._data_name}"
        if not self._do_names_agree:
            label_checks.validate_image_pairing(capture, 0, name, "The labels do not seem to belong to this model.")
        label_checks.validate_class_pairing(capture, 0, name)
        return capture

    def measure_views(self, views: Sequence[View]) -> dict[int, float]:
        """Return by source the milliseconds of its forward passes."""
        return measure_forward_milliseconds(self.split, self._resolve_views(views))

    def validate_recipe(self, recipe: Recipe) -> None:
        """Raise `PostoptError` unless `recipe` fits the model, and prepare the model for its `max_det`."""
        self.adapter.reserve_detections(recipe.max_det)
        compile_recipe(self.adapter.adapt_recipe(recipe, {}), self.adapter.create_model_spec(), Mode.VAL)
        MultiViewRunner(self.adapter, recipe.resolve_views())

    def load_capture(self) -> tuple[Capture, ViewSearchSpace]:
        space = self._view_space
        capture = self.capture_views(space.views)
        if space.max_passes > 1:
            space = replace(space, forward_milliseconds=self.measure_views(space.views))
        return capture, self._record_input_shape(capture, space)

    def load_holdout(self, sources: Sequence[int]) -> Capture:
        assert self._holdout is not None
        content, unseen_images = self._holdout
        capture = self._capture([self._view_space.views[source] for source in sources], content)
        return capture.select_images(unseen_images) if self.seen_holdout_image_count else capture

    def format_next_command(self, recipe_path: Path) -> str:
        if export_format := self._config.format:
            model = self.model.model_name
            return format_command(
                "yolo export", model=model, format=export_format, data=self._data_name, postprocess=recipe_path
            )
        split = "test" if self._data.get("test") and self._config.split != "test" else self._config.split
        classes = {} if self.split.classes is None else {"classes": str(self.split.classes).replace(" ", "")}
        return format_command(
            "yolo val",
            model=self.model.model_name,
            data=self._data_name,
            split=split,
            **classes,
            postprocess=recipe_path,
        )
