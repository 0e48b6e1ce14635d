"""An Ultralytics model with its data as the source of a study's captures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.groups import match_groups
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.integrations.ultralytics.data.images import read_display_image
from yolo_postopt.integrations.ultralytics.data.split_content import SplitContent, find_training_images
from yolo_postopt.integrations.ultralytics.model import loading
from yolo_postopt.integrations.ultralytics.model.origin import compute_weights_fingerprint
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner
from yolo_postopt.recipe.views import View
from yolo_postopt.sources.base import CaptureSource, ImageReader, Provenance
from yolo_postopt.sources.model_split import ModelSplit
from yolo_postopt.study.capture_provider import InferenceConfig, ModelDescription, SplitRole
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.shell import format_command


@dataclass(frozen=True)
class _HoldoutSplit:
    """A holdout, and the indices of its images that neither the study nor the training has seen."""

    content: SplitContent
    unseen_images: np.ndarray

    @property
    def seen_image_count(self) -> int:
        return len(self.content.split.files) - len(self.unseen_images)


@dataclass(frozen=True, kw_only=True)
class ModelSource(CaptureSource):
    """A model or an ensemble with its tuning split and any holdout. Create it with `load`.

    Attributes:
        weights_fingerprint: The fingerprint of the main model's weights as they were loaded.
        export_format: The value of `format=`, which selects the next command.
    """

    model_split: ModelSplit
    holdout: _HoldoutSplit | None
    weights_fingerprint: str | None
    export_format: str | None

    @classmethod
    def load(cls, models: Sequence[Any], data: object, *, config: TuningConfig, arguments: Mapping[str, Any]) -> Self:
        """Load and validate the models and the splits that `config` names. The network does not run on the images.

        Args:
            models: The main model and any further ensemble members, as paths or Ultralytics models.
            data: The path of the data YAML.
            config: The options of the study.
            arguments: The arguments that are forwarded to Ultralytics.
        """
        model_split = ModelSplit.load(
            models=models,
            data=data,
            split_name=config.split,
            groups=config.groups,
            arguments=arguments,
            required_precision=arguments.get("quantize"),
            objective_config=config,
            ray_address=config.ray,
        )
        holdout = _read_holdout(model_split, config.holdout, config.groups) if config.holdout else None
        if config.format:
            loading.validate_exportable(model_split.model)
        return cls(
            model_split=model_split,
            holdout=holdout,
            weights_fingerprint=compute_weights_fingerprint(model_split.model),
            export_format=config.format,
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.model_split.names

    @property
    def identity(self) -> dict[str, Any]:
        return self.model_split.identity

    def count_training_images(self) -> int:
        return self.model_split.training_image_count

    def describe_detector(self) -> ModelDescription:
        model_split = self.model_split
        output_spec = model_split.adapter.output_spec
        return ModelDescription(
            template=model_split.create_template(),
            input_spec=model_split.adapter.input_spec,
            member_paths=model_split.member_paths,
            has_masks=output_spec.task == "segment",
            can_flip=output_spec.task != "pose" or output_spec.flip_idx is not None,
            baseline_has_max_det=model_split.baseline_has_max_det,
            max_object_count=model_split.split.max_object_count,
        )

    def validate_config(self, config: InferenceConfig) -> None:
        MultiViewRunner.from_views(self.model_split.adapter, config.views)  # rejects members and views that cannot run

    def load_capture(self, config: InferenceConfig) -> Capture:
        if config.split is SplitRole.HOLDOUT:
            return self.load_holdout(config.views)
        return self.model_split.capture_views(config.views)

    def load_holdout(self, views: Sequence[View]) -> Capture:
        """Return the capture of the holdout's unseen images."""
        assert self.holdout is not None
        capture = self.model_split.capture_content(views, self.holdout.content)
        return capture.select_images(self.holdout.unseen_images) if self.holdout.seen_image_count else capture

    def measure_forward_milliseconds(self, config: InferenceConfig) -> dict[int, float]:
        return self.model_split.measure_views(config.views)

    def get_provenance(self) -> Provenance:
        return Provenance(
            settings=self.model_split.settings,
            classes=self.model_split.classes,
            weights_fingerprint=self.weights_fingerprint,
            seen_holdout_image_count=self.holdout.seen_image_count if self.holdout else 0,
        )

    def get_image_reader(self) -> ImageReader:
        return read_display_image

    def format_next_command(self, recipe_path: Path) -> str:
        model_split = self.model_split
        model_name = model_split.model.model_name
        data_name = model_split.data_name
        if self.export_format:
            return format_command(
                "yolo export", model=model_name, format=self.export_format, data=data_name, postprocess=recipe_path
            )
        split = model_split.split
        arguments = {"split": "test" if model_split.data.get("test") else split.name}
        if split.classes is not None:
            arguments["classes"] = str(split.classes).replace(" ", "")
        return format_command("yolo val", model=model_name, data=data_name, **arguments, postprocess=recipe_path)


def _read_holdout(model_split: ModelSplit, name: str, groups: str | bool | None) -> _HoldoutSplit:
    """Read the split `name`, or raise `PostoptError` if too few of its images are labeled and unseen."""
    content = model_split.read_other_split(name, False if isinstance(groups, str) else groups)
    files = content.split.files
    if not content.split.ground_truth_count:
        raise PostoptError(f"split '{name}' has no labels, so it cannot be the holdout")

    is_copy = model_split.content.find_copies_in(content, compare_pixels=groups is not False)
    if model_split.is_repeated_as_train(name):
        LOGGER.warning(f"The data's train repeats holdout={name}, so it is not known whether the model has seen it")
        is_trained_on = np.zeros(len(files), np.bool_)
    else:
        is_trained_on = find_training_images(model_split.data, files, content.digests)
    unseen_images = np.flatnonzero(~is_copy & ~is_trained_on)
    has_enough_images = len(unseen_images) >= min(STATISTICS.fold_count, len(files))
    if not (has_enough_images and content.signatures.box_counts[unseen_images].any()):
        raise PostoptError(
            f"holdout={name} shares {is_copy.sum()} images with split '{model_split.split.name}' and "
            f"{is_trained_on.sum()} with the training set, whatever their names, which leaves too few of its "
            f"{len(files)}. A holdout must be unseen; groups=False compares bytes only"
        )

    if isinstance(groups, str):  # it may match no name of the holdout
        group_ids = match_groups([*files, *model_split.split.files], groups)
        content = replace(content, groups=group_ids[: len(files)])
    return _HoldoutSplit(content, unseen_images)
