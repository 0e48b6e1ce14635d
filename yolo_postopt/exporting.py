"""What `postprocess=` does in Ultralytics' `export`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from yolo_postopt.evaluation.agreement import FULL_PRECISION, REDUCED_PRECISION, Agreement, Tolerance
from yolo_postopt.graph.joining import MIN_OPSET
from yolo_postopt.graph.spec import GraphSpec
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.export_limits import STATIC_FORMAT, find_unsupported_part, parse_export_format
from yolo_postopt.integrations.ultralytics.arguments import validate_values
from yolo_postopt.integrations.ultralytics.export import check as export_check
from yolo_postopt.integrations.ultralytics.export.baseline import BaselinePredictor
from yolo_postopt.integrations.ultralytics.export.exporter import run_exporter
from yolo_postopt.integrations.ultralytics.model.origin import warn_about_other_weights
from yolo_postopt.integrations.ultralytics.upstream import disable_analytics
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
    static_option = explicit.pop("static", None)
    data = explicit.pop("data", None)
    arguments = validate_values(explicit)
    export_format = parse_export_format(arguments.format)
    _validate_arguments(arguments, export_format, static_option)
    batch_size = explicit.get("batch", 1)
    if not isinstance(batch_size, int) or batch_size < 1:
        raise PostoptError(f"batch must be an integer of at least 1, got {batch_size}")
    is_static = bool(static_option) or export_format == STATIC_FORMAT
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
        baseline = BaselinePredictor.from_model(model, recipe, explicit, is_static=is_static)
    is_reduced = arguments.quantize == 16 or export_format == STATIC_FORMAT or baseline.predictor.device.type != "cpu"
    check = _ExportCheck(
        baseline=baseline,
        files=export_check.list_check_files(data, arguments.split) if data else None,
        split=arguments.split,
        tolerance=REDUCED_PRECISION if is_reduced else FULL_PRECISION,
        batch_size=batch_size,
        has_explicit_max_det="max_det" in explicit,
        tune_command=tune_command,
    )
    path = run_exporter(baseline, explicit, check.validate_export)

    if client_arguments := baseline.list_client_arguments():
        values = {key: str(value).replace(" ", "") for key, value in client_arguments.items()}
        command = format_command("yolo predict", model=path, **values)
        LOGGER.warning(f"A client needs these arguments to report all of the recipe's boxes: {command}")
    if export_format == "onnx" and not is_static:
        LOGGER.info("OpenCV's dnn refuses this file, as it cannot run its loops. Export with static=True for OpenCV.")
    _log_caveats(recipe, baseline.spec, tune_command)
    return path


@dataclass(frozen=True, kw_only=True)
class _ExportCheck:
    """The comparison of an export with `baseline`, on the `files` of a split or else on sample images."""

    baseline: BaselinePredictor
    files: list[str] | None
    split: str
    tolerance: Tolerance
    batch_size: int
    has_explicit_max_det: bool
    tune_command: str

    def validate_export(self, path: Path) -> None:
        """Raise `CheckError` if the export at `path` differs from predict."""
        client_arguments = self.baseline.list_client_arguments()
        # A client is assumed to raise its limit only if the caller has chosen that limit.
        omitted_limit = None if self.has_explicit_max_det else client_arguments.pop("max_det", None)
        agreement, image_description = self._compare(path, client_arguments)
        summary = _format_agreement(agreement, image_description)
        if not agreement.is_sufficient:
            hint = _explain_difference(self.baseline.spec, self.tune_command)
            if omitted_limit:
                hint += (
                    f" A client reports fewer boxes by default; pass max_det={omitted_limit} both here and to the "
                    "client."
                )
            raise CheckError(f"the export differs from predict, so it was not saved. {summary}{hint}")
        LOGGER.info(summary if self.files else f"{summary} data= checks it on your own images.")
        if not agreement.box_count:
            LOGGER.warning("No box was found, so no box was compared. Pass data= with images that have objects.")

    def _compare(self, path: Path, client_arguments: Mapping[str, Any]) -> tuple[Agreement, str]:
        """Return the agreement, and a description of the images that it was measured on."""
        compare = partial(
            export_check.compare_export,
            path,
            self.baseline,
            tolerance=self.tolerance,
            batch_size=self.batch_size,
            client_arguments=client_arguments,
        )
        with disable_analytics():
            agreement = compare(files=self.files)
            if self.files is None:
                return agreement, "sample images"
            if agreement.box_count:
                return agreement, f"split '{self.split}'"
            return compare(files=None), f"sample images, as split '{self.split}' has no box"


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


def _format_agreement(agreement: Agreement, image_description: str) -> str:
    return (
        f"Agreement with predict on {image_description}: "
        f"{agreement.equal_image_count} of {agreement.image_count} images, "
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
    config = recipe.input_config
    has_fixed_shape = spec.pads_input or not spec.is_dynamic
    if recipe.is_tuned and config.rect and config.export_imgsz is None and has_fixed_shape:
        consequence = ", which voids its guarantee" if recipe.origin and recipe.origin.has_guarantee else ""
        log = LOGGER.warning if consequence else LOGGER.info
        log(
            "The recipe was not tuned on one input shape, and this export pads every image to the same "
            f"one{consequence}. To measure its gain on that shape:\n  {tune_command}"
        )
    moving_steps = [step for step in recipe.steps if step.changes_coordinates]
    if spec.output_spec.task == "segment" and moving_steps:
        LOGGER.warning(
            f"The step {moving_steps[0].name} moves boxes. A client crops each mask with the moved box, and predict "
            f"with the original one. For predict's masks, tune with:\n  {tune_command}"
        )
