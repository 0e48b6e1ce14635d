"""The options that control a study. Each `Doc` is the text of `--help` and of the manual."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator
from typing_extensions import Doc

from yolo_postopt.inference.export_limits import EXPORT_FORMATS, STATIC_FORMAT, parse_export_format
from yolo_postopt.objectives.config import ObjectiveConfig
from yolo_postopt.recipe.views import Padding
from yolo_postopt.study.spaces.step_space import SearchSpace, list_defaults, list_methods
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.options import Options
from yolo_postopt.utils.validation import CaseInsensitive, Fraction, Name, Positive, parse_list

MAX_PASS_COUNT = 16
DEFAULT_TRIAL_COUNT = 300
# `methods` records the content of `space`. The others do not affect a trial, and an address may contain a password.
_UNRECORDED_OPTIONS = ("storage", "study_name", "ray", "space")


def _validate_groups(value: Any) -> str | bool | None:
    if value is None or isinstance(value, bool):
        return value
    try:
        return re.compile(str(value)).pattern
    except re.error as error:
        raise PostoptError(f"'{value}' is not a regular expression: {error}") from None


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


class TuningConfig(ObjectiveConfig, SplitOptions):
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
        self.create_search_space()  # validates `methods` and `space`

    @property
    def max_trials(self) -> int:
        return self.trials or DEFAULT_TRIAL_COUNT

    def create_search_space(self, stored_settings: Mapping[str, Any] | None = None) -> SearchSpace:
        """Return the steps and ranges to search. `stored_settings` are the settings of a study that is resumed."""
        path = None if self.space is None else Path(self.space)
        stored = stored_settings["methods"] if stored_settings else None
        return SearchSpace.load(self.methods, path, is_static=self.format == STATIC_FORMAT, stored=stored)

    def to_settings(self, stored_settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the options that determine the trials, as JSON values."""
        omitted = (*_UNRECORDED_OPTIONS, *ObjectiveConfig.list_options())
        values = {name: getattr(self, name) for name in TuningConfig.list_options() if name not in omitted}
        settings = {name: value for name, value in values.items() if value is not None}
        if not stored_settings or "pad" in stored_settings:  # a study that was stored without it also searches padding
            settings["pad"] = self.pad or 0
        methods = self.create_search_space(stored_settings).to_dict()
        return settings | self.to_objective_settings() | {"trials": self.max_trials, "methods": methods}
