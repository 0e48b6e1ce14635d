"""The options that control a study. Each `Doc` is the text of `--help` and of the manual."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter
from typing_extensions import Doc

from yolo_postopt.evaluation.protocols.overlaps import MIN_MATCH_IOU
from yolo_postopt.inference.export_limits import EXPORT_FORMATS, STATIC_FORMAT, parse_export_format
from yolo_postopt.objectives.names import OBJECTIVE_OPTIONS, get_objective_name, validate_objective_options
from yolo_postopt.recipe.counting import DEFAULT_MATCH_IOU, CountingRules
from yolo_postopt.recipe.origin import Level
from yolo_postopt.recipe.views import Padding
from yolo_postopt.study.search.step_space import SearchSpace, list_defaults, list_methods
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.options import Options
from yolo_postopt.utils.validation import CaseInsensitive, Fraction, Name, Positive, normalize_name, parse_list

MAX_PASS_COUNT, DEFAULT_TRIAL_COUNT = 16, 300
# `methods` records the content of `space`. The others do not affect a trial, and an address may contain a password.
_UNRECORDED_OPTIONS = ("storage", "study_name", "ray", "space")


def _validate_groups(value: Any) -> str | bool | None:
    if value is None or isinstance(value, bool):
        return value
    try:
        return re.compile(str(value)).pattern
    except re.error as error:
        raise PostoptError(f"'{value}' is not a regular expression: {error}") from None


def _accept_per_class(number_type: Any) -> PlainValidator:
    """Return the validator of an option that is a number, or a number by class."""

    def validate_value(value: Any) -> Any:
        if isinstance(value, str) and ":" in value:  # `{scratch:10,default:1}`, after the shell has removed the quotes
            pairs = [pair.rpartition(":") for pair in filter(None, parse_list(value.strip().strip("{}")))]
            if not all(name for name, _, _ in pairs):
                raise PostoptError(f"expected {{CLASS:NUMBER,...}}, with a point in decimals, got '{value[:60]}'")
            value = {name.strip(" '\""): number for name, _, number in pairs}
            if len(value) < len(pairs):
                raise PostoptError("a class is named more than once")
        if isinstance(value, bool | tuple):  # `0,95` is parsed as a tuple
            raise PostoptError(f"expected a number, with a point in decimals, or {{CLASS:NUMBER,...}}, got {value}")
        if isinstance(value, Mapping) and not value:
            raise PostoptError("expected at least one class")
        value_type = dict[Name, number_type] if isinstance(value, Mapping) else number_type | None
        return TypeAdapter(value_type, config={"allow_inf_nan": False}).validate_python(value)

    return PlainValidator(validate_value)


Cost = Annotated[float | Mapping[str, float] | None, _accept_per_class(Positive)]
Target = Annotated[float | Mapping[str, float] | None, _accept_per_class(Annotated[float, Field(gt=0, le=1)])]
MatchIou = Annotated[float, Field(ge=MIN_MATCH_IOU, le=0.95)]
ObjectiveName = Annotated[
    str | Callable[[dict[str, float]], float],
    BeforeValidator(lambda value: value if callable(value) else normalize_name(value)),
]


class SplitOptions(Options):
    """The images to evaluate on, and how they are resampled."""

    _: KW_ONLY
    split: Annotated[str, Doc("The split of the data to use: at least 5 images, with labels.")] = "val"
    groups: Annotated[
        str | bool | None,
        PlainValidator(_validate_groups),
        Doc(
            "A regular expression: images whose names give the same captured text are related, and are resampled "
            "together. False treats all as independent. By default, related images are detected."
        ),
    ] = None
    seed: Annotated[int, Field(ge=0, lt=2**32), Doc("The seed of all random choices.")] = 0


class ObjectiveOptions(Options):
    """What a recipe is measured by, and what it must satisfy."""

    _: KW_ONLY
    objective: Annotated[
        ObjectiveName,
        Doc(f"What to optimize: {', '.join(OBJECTIVE_OPTIONS)}; in Python also a function of the metrics."),
    ] = "balanced"
    beta: Annotated[Positive | None, Doc("For objective=fbeta: above 1 favors recall, below 1 precision.")] = None
    miss_cost: Annotated[
        Cost, Doc('For objective=cost: the cost of a false negative, 1 if omitted. Per class: "{dent:20,default:5}".')
    ] = None
    false_alarm_cost: Annotated[Cost, Doc("For objective=cost: the cost of a false positive, as for miss_cost.")] = None
    min_recall: Annotated[
        Target, Doc('The required recall of all classes together, from 0 to 1. Per class: "{dent:0.95,default:0.8}".')
    ] = None
    min_precision: Annotated[Target, Doc("The required precision, as for min_recall.")] = None
    level: Annotated[
        Annotated[Level, CaseInsensitive] | None,
        Doc("What the objective and the constraints count: box, the default, or image: whether an image has a box."),
    ] = None
    match_iou: Annotated[
        MatchIou | None,
        Doc("The overlap with a label that makes a box correct, by default 0.5. It applies to every metric but mAP."),
    ] = None

    def __post_init__(self) -> None:
        validate_objective_options(self.objective, vars(self))

    def inherit_rules(self, rules: CountingRules) -> "ObjectiveOptions":
        """Return the options of `rules`, with those of this object that are not None in their place."""
        recorded = dict(rules.objective_options)
        recorded_objective = recorded.get("objective")
        if self.objective not in (None, recorded_objective) or recorded_objective == "custom":
            recorded |= dict.fromkeys(("objective", *OBJECTIVE_OPTIONS.get(recorded_objective or "", ())))
        explicit = {
            name: value for name in ObjectiveOptions.list_options() if (value := getattr(self, name)) is not None
        }
        return ObjectiveOptions.parse(recorded | explicit | {"match_iou": rules.match_iou})

    def to_objective_settings(self) -> dict[str, Any]:
        """Return the options of this class that are not defaults, and `objective`, as JSON values."""
        values = {name: getattr(self, name) for name in ObjectiveOptions.list_options()}
        defaults = {"level": "box", "match_iou": DEFAULT_MATCH_IOU}
        settings = {name: value for name, value in values.items() if value not in (None, defaults.get(name))}
        return settings | {"objective": get_objective_name(self.objective)}


class TuningConfig(ObjectiveOptions, SplitOptions):
    """What a study optimizes and how it searches."""

    _: KW_ONLY
    holdout: Annotated[
        str | None, Doc("A second split, on which the finished recipe is scored once. It can change the verdict.")
    ] = None
    trials: Annotated[
        Annotated[int, Field(ge=1, le=100_000)] | None,
        Doc(
            f"The number of recipes to try. By default {DEFAULT_TRIAL_COUNT}, or fewer if no searched recipe comes "
            "close to being selected. Ctrl-C keeps the best so far."
        ),
    ] = None
    sampler: Annotated[
        Literal["tpe", "grid", "random"],
        CaseInsensitive,
        Doc("How trials are proposed: tpe, random or grid. A grid with more points than trials is sampled."),
    ] = "tpe"
    methods: Annotated[
        Sequence[str] | None,
        BeforeValidator(parse_list),
        Doc(
            f"The methods to try, by default {', '.join(list_defaults())}; vote only without refine. Not by "
            f"default: {', '.join(sorted(list_methods().keys() - list_defaults()))}. Stock NMS is always trial 0."
        ),
    ] = None
    space: Annotated[str | Path | None, Doc("A YAML file with the methods to try and their ranges.")] = None
    passes: Annotated[
        Annotated[int, Field(ge=1, le=MAX_PASS_COUNT)] | None,
        Doc("The maximum number of forward passes per image, by default 1 per model. Above 1, flips are tried too."),
    ] = None
    pad: Annotated[
        Padding | None,
        Doc("The padding around the image in pixels, by default 0. It can raise alarms on empty images."),
    ] = None
    image_conf: Annotated[
        Fraction | None,
        Doc(
            "An image gets no box unless the network's own best score in it is above this. By default 0.25, as with "
            "stock NMS, or 0 if the objective or a constraint asks for more recall."
        ),
    ] = None
    format: Annotated[
        Annotated[str, BeforeValidator(parse_export_format)] | None,
        Doc(f"Search only what this export supports, on its input shape: {', '.join(EXPORT_FORMATS)}."),
    ] = None
    max_ms: Annotated[
        Positive | None, Doc("The maximum post-processing time per image in milliseconds, measured on this machine.")
    ] = None
    storage: Annotated[
        str | None, Doc("An Optuna database URL, to resume the study or share it between processes.")
    ] = None
    study_name: Annotated[
        Name | None, Doc("The study's name in storage. By default, it is derived from the model and data.")
    ] = None
    ray: Annotated[str | None, Doc("The address of a Ray cluster for the forward passes, such as auto.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.holdout == self.split:
            raise PostoptError(f"holdout={self.holdout} must be another split than the one that is tuned on")
        self.create_search_space()

    @property
    def max_trials(self) -> int:
        return self.trials or DEFAULT_TRIAL_COUNT

    def create_search_space(self, stored_settings: Mapping[str, Any] | None = None) -> SearchSpace:
        """`stored_settings` are those of a study that is resumed."""
        path = None if self.space is None else Path(self.space)
        stored = stored_settings["methods"] if stored_settings else None
        return SearchSpace(self.methods, path, is_static=self.format == STATIC_FORMAT, stored=stored)

    def to_settings(self, stored_settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the options that determine the trials, as JSON values."""
        omitted = (*_UNRECORDED_OPTIONS, *ObjectiveOptions.list_options())
        names = (name for name in TuningConfig.list_options() if name not in omitted)
        settings = {name: value for name in names if (value := getattr(self, name)) is not None}
        if not stored_settings or "pad" in stored_settings:  # a study that was stored without it also searches padding
            settings["pad"] = self.pad or 0
        methods = self.create_search_space(stored_settings).to_dict()
        return settings | self.to_objective_settings() | {"trials": self.max_trials, "methods": methods}
