"""The options of each command. Each `Doc` is the text of `--help`, of the docstring and of the manual."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, SkipValidation
from typing_extensions import Doc

from yolo_postopt.inference.deployment import RecipeSource
from yolo_postopt.integrations.ultralytics.versions import require_ultralytics
from yolo_postopt.objectives.config import MatchIou, ObjectiveConfig, ObjectiveName
from yolo_postopt.study.config import SplitOptions, TuningConfig
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike
from yolo_postopt.utils.options import Options
from yolo_postopt.utils.validation import Fraction, Name

_FORWARDED = SkipValidation()  # an argument of Ultralytics, which validates it
_UNVALIDATED = SkipValidation()  # validated where it is used
_Recipe = Annotated[
    RecipeSource,
    _UNVALIDATED,
    Doc("A recipe file, a preset's name, an MLflow runs:/ or models:/ URI, or in Python a Recipe."),
]
_MAX_MODEL_NAME_LENGTH = 256
_INVALID_MODEL_NAME = re.compile(r"[/\\:@,?#%]|^[. ]| $")


def _validate_model_name(name: str) -> str:
    """Accept what MLflow's registry accepts, if a `models:/` URI in a list of recipes can refer to it."""
    if name.lower() in ("true", "false"):
        raise PostoptError(f"expected the name of a registered model, got {name}")
    if _INVALID_MODEL_NAME.search(name) or not name.isprintable() or len(name) > _MAX_MODEL_NAME_LENGTH:
        raise PostoptError(
            f"'{name[:60]}' is not a valid name: it must have at most {_MAX_MODEL_NAME_LENGTH} printable characters, "
            "none of /\\:@,?#%, no leading dot, and no space at either end"
        )
    return name


class OutputOptions(Options):
    _: KW_ONLY
    project: Annotated[str | Path | None, Doc("The parent of the output directory, by default runs/postopt.")] = None
    name: Annotated[Name | None, Doc("The output directory's name, by default that of the command.")] = None
    exist_ok: Annotated[bool, Doc("Whether to write into an existing directory, instead of numbering a new one.")] = (
        False
    )


class NetworkOptions(Options):
    """The arguments of Ultralytics that set a model up."""

    _: KW_ONLY
    imgsz: Annotated[int | Sequence[int] | None, _FORWARDED, Doc("The input size, by default the model's.")] = None
    device: Annotated[Any, _FORWARDED, Doc("The device of the network, such as cpu or 0.")] = None
    quantize: Annotated[
        int | str | None,
        _FORWARDED,
        Doc("16 for half precision on a GPU. A precision that the model does not run at is refused."),
    ] = None
    dnn: Annotated[bool | None, _FORWARDED, Doc("Whether to run an ONNX model with OpenCV.")] = None
    nms: Annotated[bool | None, _FORWARDED, Doc("False selects the NMS-free head of a model that has one.")] = None
    task: Annotated[str | None, _FORWARDED, Doc("The task of an export without metadata.")] = None
    max_det: Annotated[int | None, _FORWARDED, Doc("The maximum number of detections per image.")] = None

    @classmethod
    def resolve_unknown_arguments(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        with require_ultralytics():
            from yolo_postopt.integrations.ultralytics.arguments import is_ultralytics_argument, rename_deprecated

        arguments = rename_deprecated(arguments)
        for name in arguments.keys() - cls.list_options().keys():
            if is_ultralytics_argument(name):
                forwarded_names = ", ".join(cls.list_forwarded())
                raise PostoptError(
                    f"{name}= does not apply here. Of Ultralytics' arguments, these do: {forwarded_names}"
                )
        return arguments

    @classmethod
    def list_forwarded(cls) -> list[str]:
        """Return the names of the options that are arguments of Ultralytics."""
        return [
            name for name, option in cls.list_options().items() if any(item is _FORWARDED for item in option.metadata)
        ]

    def get_ultralytics_arguments(self) -> dict[str, Any]:
        """Return the forwarded options that are set, after Ultralytics has validated them."""
        with require_ultralytics():
            from yolo_postopt.integrations.ultralytics.arguments import validate_values

        values = {name: getattr(self, name) for name in self.list_forwarded()}
        arguments = {name: value for name, value in values.items() if value is not None}
        validate_values(arguments)
        return arguments


class CaptureOptions(NetworkOptions):
    """The arguments of Ultralytics that set a model up, and those that select and load the data."""

    _: KW_ONLY
    classes: Annotated[
        int | str | Sequence[int | str] | None, _FORWARDED, Doc("The classes to evaluate, by id or name.")
    ] = None
    single_cls: Annotated[bool | None, _FORWARDED, Doc("Whether to treat all classes as one.")] = None
    fraction: Annotated[float | list[float] | None, _FORWARDED, Doc("The fraction of the split to use.")] = None
    batch: Annotated[int | None, _FORWARDED, Doc("The batch size of the data loader.")] = None
    workers: Annotated[int | None, _FORWARDED, Doc("The number of processes of the data loader.")] = None
    overlap_mask: Annotated[bool | None, _FORWARDED, Doc("As in Ultralytics, for a segment model.")] = None
    mask_ratio: Annotated[int | None, _FORWARDED, Doc("As in Ultralytics, for a segment model.")] = None
    channels_last: Annotated[bool | None, _FORWARDED, Doc("As in Ultralytics.")] = None
    verbose: Annotated[bool | None, _FORWARDED, Doc("As in Ultralytics.")] = None


class LoggingOptions(Options):
    _: KW_ONLY
    mlflow: Annotated[
        bool | None, Doc("Whether to log to MLflow. By default, Ultralytics' mlflow setting decides.")
    ] = None


class StudyLoggingOptions(Options):
    """What a study logs besides its results."""

    _: KW_ONLY
    log_images: Annotated[bool, Doc("Whether the report that goes to MLflow includes your images.")] = False
    log_model: Annotated[bool, Doc("Whether to log the weights and the recipe as a model that MLflow can serve.")] = (
        False
    )
    register_model: Annotated[
        Annotated[Name, AfterValidator(_validate_model_name)] | None,
        Doc("A name in MLflow's model registry, to which that model is added as a version. It implies log_model."),
    ] = None

    @property
    def model_option(self) -> str | None:
        """The name of the option that requests a logged model, if any does."""
        if self.register_model:
            return "register_model"
        return "log_model" if self.log_model else None


class StudyOptions(TuningConfig, OutputOptions, LoggingOptions, StudyLoggingOptions, CaptureOptions):
    """All options of `tune` but its inputs."""

    _: KW_ONLY
    plots: Annotated[bool, Doc("Whether to write report.html.")] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model_option and self.mlflow is False:
            raise PostoptError(f"{self.model_option}= logs to MLflow, so it cannot be used with mlflow=False")


class TuneOptions(StudyOptions):
    model: Annotated[
        Any, Doc("A model file or an Ultralytics model; several, as a list or as a,b, for an ensemble.")
    ] = None
    data: Annotated[PathLike | None, _UNVALIDATED, Doc("The data YAML, as for yolo val.")] = None
    _: KW_ONLY
    predictions: Annotated[
        PathLike | Sequence[PathLike] | None,
        _UNVALIDATED,
        Doc("In place of model: one or several files of COCO-format results."),
    ] = None
    labels: Annotated[
        PathLike | None, _UNVALIDATED, Doc("In place of data: the COCO-format labels for predictions.")
    ] = None


class InheritedObjectiveOptions(ObjectiveConfig):
    """Objective options that default to the recipes' own. `inherit_rules` merges the two, and validates them."""

    _: KW_ONLY
    objective: Annotated[
        ObjectiveName | None,
        Doc("As for tune. This, its options, the constraints, match_iou and classes are by default the recipe's."),
    ] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        """Skip the validation of `ObjectiveConfig`, as the options are incomplete until they are merged."""


class CompareOptions(InheritedObjectiveOptions, SplitOptions, OutputOptions, LoggingOptions, CaptureOptions):
    model: Annotated[Any, Doc("A model file or an Ultralytics model; or one per recipe, as a list or as a,b.")]
    data: Annotated[PathLike, _UNVALIDATED, Doc("The data YAML, as for yolo val.")]
    postprocess: Annotated[
        str | Sequence[RecipeSource],
        _UNVALIDATED,
        Doc("Recipes or presets, as a list or as a,b. The first is the reference."),
    ]


class CheckOptions(InheritedObjectiveOptions, SplitOptions, OutputOptions, LoggingOptions, CaptureOptions):
    model: Annotated[Any, Doc("A model file or an Ultralytics model.")]
    postprocess: _Recipe
    _: KW_ONLY
    data: Annotated[PathLike | None, _UNVALIDATED, Doc("The data YAML, for a check with labels.")] = None
    source: Annotated[
        PathLike | None, _UNVALIDATED, Doc("In place of data: a directory of images or a video, without labels.")
    ] = None

    def __post_init__(self) -> None:
        if (self.data is None) == (self.source is None):
            raise PostoptError("check needs either data=, which has labels, or source=, which has none")
        if self.source is not None:
            names = [*ObjectiveConfig.list_options(), "split", "groups", "fraction"]
            changed_names = self.list_changed_options(names)
            if changed_names:
                raise PostoptError(f"{changed_names[0]}= needs labels, so it works with data= and not with source=")
            if self.classes is not None:
                raise PostoptError("classes= cannot be used with source=: the reference is for the study's classes")


class InspectOptions(OutputOptions, NetworkOptions):
    model: Annotated[Any, Doc("A model file or an Ultralytics model.")]
    source: Annotated[PathLike, _UNVALIDATED, Doc("An image, or a directory of images.")]
    postprocess: _Recipe = "nms"
    labels: Annotated[
        PathLike | None,
        _UNVALIDATED,
        Doc("A directory of label files, or one file. By default, they are found as Ultralytics finds them."),
    ] = None
    _: KW_ONLY
    conf: Annotated[Fraction | None, Doc("One threshold in place of the recipe's.")] = None
    match_iou: Annotated[
        MatchIou | None, Doc("The overlap with a label that makes a box correct, by default the recipe's or 0.5.")
    ] = None
    classes: Annotated[
        int | str | Sequence[int | str] | None, _FORWARDED, Doc("The classes, by id or name; by default the recipe's.")
    ] = None
    iou: Annotated[float | None, _FORWARDED, Doc("The IoU threshold, for a preset of one step.")] = None
    agnostic_nms: Annotated[bool | None, _FORWARDED, Doc("Whether a preset of one step ignores classes.")] = None


class ApplyOptions(Options):
    predictions: Annotated[
        PathLike | Sequence[PathLike], _UNVALIDATED, Doc("One or several files of COCO-format results.")
    ]
    postprocess: _Recipe
    labels: Annotated[
        PathLike, _UNVALIDATED, Doc("A COCO-format file with the images and categories. It needs no annotations.")
    ]
    output: Annotated[
        PathLike | None, _UNVALIDATED, Doc("The file to create, by default runs/postopt/apply/predictions.json.")
    ] = None
    conf: Annotated[Fraction | None, Doc("One threshold in place of the recipe's; 0 keeps every box.")] = None
    max_det: Annotated[Annotated[int, Field(ge=1)] | None, Doc("The maximum number of detections per image.")] = None


class UploadOptions(StudyLoggingOptions):
    study: Annotated[PathLike, _UNVALIDATED, Doc("The directory of a finished study.")]
    _: KW_ONLY
    model: Annotated[
        Any, Doc("For log_model: the tuned model or models, if they are not at the paths that the study recorded.")
    ] = None
