"""Deriving a study's search space of views from its options and its detector, and capturing those views."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.export_limits import STATIC_FORMAT, select_candidate_limit
from yolo_postopt.recipe.views import View
from yolo_postopt.structures.image_transform import create_letterbox
from yolo_postopt.structures.model_spec import InputSpec
from yolo_postopt.study.capture_provider import CaptureProvider, ModelDescription, ResultFilesDescription
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.spaces.view_space import FileSearchSpace, ViewSearchSpace
from yolo_postopt.utils.errors import PostoptError

_AUGMENTATIONS: tuple[dict[str, Any], ...] = (
    {"flip": "lr"},
    {"flip": "ud"},
    {"rotate": 180},
    {"rotate": 90},
    {"scale": 0.83, "flip": "lr"},
    {"scale": 1.2},
    {"scale": 1.2, "flip": "lr"},
    {"scale": 1.4, "flip": "ud"},
)


def validate_views(provider: CaptureProvider, config: TuningConfig) -> None:
    """Raise `PostoptError` if `config` does not fit the detector, or one of its views cannot run."""
    view_space = plan_views(provider.describe_detector(), config)
    provider.validate_config(view_space.create_inference_config())


def capture_views(
    provider: CaptureProvider, config: TuningConfig, stored_settings: Mapping[str, Any] | None = None
) -> tuple[Capture, ViewSearchSpace]:
    """Return the capture of the tuning split with all views that a study tries, and the search space of those views.

    `stored_settings` are those of the Optuna study that is resumed, if any.
    """
    detector = provider.describe_detector()
    view_space = plan_views(detector, config, stored_settings)
    inference_config = view_space.create_inference_config()
    capture = provider.load_capture(inference_config)
    if view_space.max_passes > 1:
        view_space = replace(view_space, forward_milliseconds=provider.measure_forward_milliseconds(inference_config))
    if isinstance(detector, ModelDescription) and config.format is None:
        input_shapes = _list_input_shapes(capture, detector.input_spec)
        if len(input_shapes) == 1:  # an export with that shape has the same inputs as the study
            view_space = replace(view_space, template=view_space.template.replace_input(export_imgsz=input_shapes[0]))
    return capture, view_space


def plan_views(
    detector: ModelDescription | ResultFilesDescription,
    config: TuningConfig,
    stored_settings: Mapping[str, Any] | None = None,
) -> ViewSearchSpace:
    """Return the views that a study tries, or raise `PostoptError` if `config` does not fit `detector`."""
    if isinstance(detector, ResultFilesDescription):
        return _plan_file_views(detector)
    return _plan_model_views(detector, config, pad=_select_padding(config, stored_settings))


def _select_padding(config: TuningConfig, stored_settings: Mapping[str, Any] | None) -> int | None:
    """Return None for a study that was stored without `pad`, as its trials refer to views with and without padding."""
    if stored_settings and "pad" not in stored_settings:
        return None
    return config.pad or 0


def _plan_file_views(files: ResultFilesDescription) -> ViewSearchSpace:
    return FileSearchSpace(
        files.template,
        views=(View(),) * files.file_count,
        eligible_view_indices=tuple(range(files.file_count)),
        max_passes=files.file_count,
    )


def _plan_model_views(model: ModelDescription, config: TuningConfig, *, pad: int | None) -> ViewSearchSpace:
    """Return the views of all members. With `pad=None`, each is tried unpadded and padded by half the stride."""
    model_count = 1 + len(model.member_paths)
    _validate_options(model, config)
    paddings = _list_paddings(model.input_spec, pad)
    augmentations = _list_augmentations(model) if (config.passes or 1) > 1 else []
    eligible_views = []
    for model_path in [None, *map(str, model.member_paths)]:
        eligible_views += [View(model=model_path, pad=padding or None) for padding in paddings]
        eligible_views += [View(model=model_path, pad=pad or None, **changes) for changes in augmentations]
    views = tuple(dict.fromkeys([View(), *eligible_views]))
    return ViewSearchSpace(
        _create_template(model, config.format),
        views=views,
        eligible_view_indices=tuple(map(views.index, eligible_views)),
        max_passes=config.passes or model_count,
        uses_each_model_once=config.passes is None,
        baseline_has_max_det=model.baseline_has_max_det,
        has_masks=model.has_masks,
    )


def _validate_options(model: ModelDescription, config: TuningConfig) -> None:
    model_count = 1 + len(model.member_paths)
    if config.format and model_count > 1:
        raise PostoptError(f"format={config.format} exports one model, so it cannot tune an ensemble")
    if config.format and model.has_masks and (config.passes or 1) > 1:
        raise PostoptError(f"format={config.format} supports the masks of one pass only, so it needs passes=1")
    if config.passes is not None and config.passes < model_count:
        raise PostoptError(f"passes={config.passes} is too few for an ensemble of {model_count} models")


def _create_template(model: ModelDescription, export_format: str | None) -> Recipe:
    """Return the model's template, with the input that an export in `export_format` has."""
    max_candidates = select_candidate_limit(model.max_object_count) if export_format == STATIC_FORMAT else None
    return model.template.replace_input(rect=export_format is None, max_candidates=max_candidates)


def _list_paddings(input_spec: InputSpec, pad: int | None) -> list[int]:
    if pad is not None:
        return [pad]
    can_pad = not input_spec.is_fixed and input_spec.resize_mode == "letterbox"
    return [0, input_spec.stride // 2] if can_pad else [0]


def _list_augmentations(model: ModelDescription) -> list[dict[str, Any]]:
    augmentations = list(_AUGMENTATIONS)
    if model.input_spec.is_fixed:
        augmentations = [changes for changes in augmentations if "scale" not in changes]
    if not model.can_flip:
        augmentations = [changes for changes in augmentations if "flip" not in changes]
    return augmentations


def _list_input_shapes(capture: Capture, input_spec: InputSpec) -> list[tuple[int, int]]:
    """Return the distinct shapes that the images of `capture` have as inputs of the network."""
    image_sizes = np.unique(capture.candidates.image_sizes.astype(int), axis=0).tolist()
    return list({create_letterbox((0, 0, width, height), input_spec).input_shape for width, height in image_sizes})
