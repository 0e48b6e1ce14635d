"""What `postprocess=` does in Ultralytics' `export`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from yolo_postopt.evaluation.agreement import FULL_PRECISION, REDUCED_PRECISION, Agreement
from yolo_postopt.graph.joining import MIN_OPSET
from yolo_postopt.graph.spec import GraphSpec
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.export_limits import STATIC_FORMAT, find_unsupported_part, parse_export_format
from yolo_postopt.integrations.ultralytics.analytics import disable_analytics
from yolo_postopt.integrations.ultralytics.arguments import validate_values
from yolo_postopt.integrations.ultralytics.export import check as export_check
from yolo_postopt.integrations.ultralytics.export.baseline import BaselinePredictor
from yolo_postopt.integrations.ultralytics.export.exporter import run_exporter
from yolo_postopt.integrations.ultralytics.model.origin import warn_about_other_weights
from yolo_postopt.structures.model_spec import DEFAULT_CONF
from yolo_postopt.utils.errors import CheckError, PostoptError
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.shell import format_command


def export_model(model: Any, recipe: Recipe, explicit: Mapping[str, Any]) -> str:
    """Export `model` with `recipe` built in, check the result against predict, and return its path.

    Raises:
        PostoptError: If an argument is invalid, or no graph supports the recipe.
        CheckError: If the export differs from predict. No file is written then.
    """
    explicit = dict(explicit)
    is_static, data = explicit.pop("static", None), explicit.pop("data", None)
    arguments = validate_values(explicit)
    export_format = parse_export_format(arguments.format)
    _validate_arguments(arguments, export_format, is_static)
    if not isinstance(batch_size := explicit.get("batch", 1), int) or batch_size < 1:
        raise PostoptError(f"batch must be an integer of at least 1, got {batch_size}")
    is_static = bool(is_static) or export_format == STATIC_FORMAT
    tune_command = format_command(
        "yolo-postopt tune",
        model=model.model_name,
        data=data or "DATA.yaml",
        format=STATIC_FORMAT if is_static else export_format,
    )
    if unsupported_part := find_unsupported_part(recipe, model.task, is_static=is_static):
        raise PostoptError(
            f"this recipe cannot be exported: {unsupported_part}. Tune one that can with:\n  {tune_command}"
        )

    explicit["format"] = export_format
    warn_about_other_weights(recipe, model, model.model_name, data, arguments.split)
    with disable_analytics():
        reference = BaselinePredictor(model, recipe, explicit, is_static=is_static)
    files = export_check.list_check_files(data, arguments.split) if data else None

    client_arguments = reference.list_client_arguments()
    # A client is assumed to raise its limit only if the caller has chosen that limit.
    checked_arguments = {key: value for key, value in client_arguments.items() if key != "max_det" or key in explicit}

    def check_export(path: Path) -> None:
        is_reduced = arguments.quantize == 16 or export_format == STATIC_FORMAT or reference.device.type != "cpu"
        tolerance = REDUCED_PRECISION if is_reduced else FULL_PRECISION
        compare = partial(
            export_check.compare_export, tolerance=tolerance, batch_size=batch_size, client_arguments=checked_arguments
        )
        with disable_analytics():
            agreement = compare(path, reference, files=files)
            source = f"split '{arguments.split}'" if data else "sample images"
            if data and not agreement.box_count:
                agreement = compare(path, reference, files=None)
                source = f"sample images, as {source} has no box"
        summary = _format_agreement(agreement, source)
        if not agreement.is_sufficient:
            hint = _explain_difference(reference.spec, tune_command)
            if checked_arguments != client_arguments:
                limit = client_arguments["max_det"]
                hint += f" A client reports fewer boxes by default; pass max_det={limit} both here and to the client."
            raise CheckError(f"the export differs from predict, so it was not saved. {summary}{hint}")
        LOGGER.info(summary if data else f"{summary} data= checks it on your own images.")
        if not agreement.box_count:
            LOGGER.warning("No box was found, so no box was compared. Pass data= with images that have objects.")

    path = run_exporter(reference, explicit, check_export)
    if client_arguments:
        values = {key: str(value).replace(" ", "") for key, value in client_arguments.items()}
        command = format_command("yolo predict", model=path, **values)
        LOGGER.warning(f"A client needs these arguments to report all of the recipe's boxes: {command}")
    if export_format == "onnx" and not is_static:
        LOGGER.info("OpenCV's dnn refuses this file, as it cannot run its loops. Export with static=True for OpenCV.")
    _log_caveats(recipe, reference.spec, tune_command)
    return path


def _validate_arguments(arguments: Any, export_format: str, is_static: object) -> None:
    if not isinstance(is_static, bool | None):
        raise PostoptError(f"static must be True or False, got {is_static!r}")
    if is_static is False and export_format == STATIC_FORMAT:
        raise PostoptError(f"static=False cannot be used with format={STATIC_FORMAT}, which needs a static graph")
    if arguments.quantize not in (None, 16, 32):
        raise PostoptError(
            f"quantize={arguments.quantize} changes the scores that a recipe's thresholds were tuned on; use 16 or 32, "
            "or export without postprocess=, tune on that file, and run the recipe beside it"
        )
    if arguments.augment:
        raise PostoptError("augment=True cannot be exported; give the recipe views instead")
    if arguments.opset and arguments.opset < MIN_OPSET:
        raise PostoptError(f"opset={arguments.opset} does not support a recipe; use {MIN_OPSET} or later")


def _format_agreement(agreement: Agreement, source: str) -> str:
    return (
        f"Agreement with predict on {source}: {agreement.equal_image_count} of {agreement.image_count} images, "
        f"{agreement.equal_box_count} of {agreement.box_count} boxes."
    )


def _explain_difference(spec: GraphSpec, tune_command: str) -> str:
    if spec.plan.candidate_filter == spec.predict_plan.candidate_filter:
        return ""
    return (
        f" A static graph reads {spec.plan.candidate_filter.max_count} candidates per image at most, and the recipe "
        f"has no such limit. Tune with one:\n  {tune_command}"
    )


def _log_caveats(recipe: Recipe, spec: GraphSpec, tune_command: str) -> None:
    """Name what the check cannot show: how a client, or the export's input, departs from what the study measured."""
    if spec.raises_scores:
        LOGGER.info(
            f"Scores under {DEFAULT_CONF} are raised just above it, so that a client's usual filter keeps them."
        )
    config, has_fixed_shape = recipe.input_config, spec.pads_input or not spec.is_dynamic
    if recipe.is_tuned and config.rect and config.export_imgsz is None and has_fixed_shape:
        consequence = ", which voids its guarantee" if recipe.origin and recipe.origin.has_guarantee else ""
        (LOGGER.warning if consequence else LOGGER.info)(
            "The recipe was not tuned on one input shape, and this export pads every image to the same "
            f"one{consequence}. To measure its gain on that shape:\n  {tune_command}"
        )
    moving_steps = [step for step in recipe.steps if step.changes_coordinates]
    if spec.output_spec.task == "segment" and moving_steps:
        LOGGER.warning(
            f"The step {moving_steps[0].name} moves boxes. A client crops each mask with the moved box, and predict "
            f"with the original one. For predict's masks, tune with:\n  {tune_command}"
        )
