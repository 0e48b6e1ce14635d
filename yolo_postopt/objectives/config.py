"""The options that define an objective and its constraints. Each `Doc` is the text of `--help` and of the manual."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter
from typing_extensions import Doc

from yolo_postopt.evaluation.protocols.overlaps import MIN_MATCH_IOU
from yolo_postopt.objectives.names import OBJECTIVE_OPTIONS, get_objective_name, validate_objective_options
from yolo_postopt.recipe.counting import DEFAULT_MATCH_IOU, CountingRules
from yolo_postopt.recipe.origin import Level
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.options import Options
from yolo_postopt.utils.validation import CaseInsensitive, Name, Positive, normalize_name, parse_list

_DEFAULT_SETTINGS = {"level": "box", "match_iou": DEFAULT_MATCH_IOU}


def _parse_class_mapping(text: str) -> dict[str, str]:
    """Parse `{scratch:10,default:1}`, which is what remains of a mapping after the shell has removed its quotes."""
    entries = parse_list(text.strip().strip("{}"))
    pairs = [entry.rpartition(":") for entry in entries if entry]
    if not all(name for name, _, _ in pairs):
        raise PostoptError(f"expected {{CLASS:NUMBER,...}}, with a point in decimals, got '{text[:60]}'")
    mapping = {name.strip(" '\""): number for name, _, number in pairs}
    if len(mapping) < len(pairs):
        raise PostoptError("a class is named more than once")
    return mapping


def _accept_per_class(number_type: Any) -> PlainValidator:
    """Return the validator of an option that is a number, or a number by class."""

    def validate_value(value: Any) -> Any:
        if isinstance(value, str) and ":" in value:
            value = _parse_class_mapping(value)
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


class ObjectiveConfig(Options):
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

    def inherit_rules(self, rules: CountingRules) -> "ObjectiveConfig":
        """Return the objective options of `rules`, overridden by those of this object that are not None."""
        recorded = dict(rules.objective_options)
        recorded_objective = recorded.get("objective")
        if self.objective not in (None, recorded_objective) or recorded_objective == "custom":
            # The recorded objective does not apply, so it is reset to the default, with its own options.
            dependent_names = OBJECTIVE_OPTIONS.get(recorded_objective or "", ())
            recorded |= dict.fromkeys(("objective", *dependent_names))
        explicit = {name: value for name, value in self._get_objective_values().items() if value is not None}
        return ObjectiveConfig.parse(recorded | explicit | {"match_iou": rules.match_iou})

    def to_objective_settings(self) -> dict[str, Any]:
        """Return `objective`, and the other options of `ObjectiveConfig` that are not defaults, as JSON values."""
        values = self._get_objective_values()
        settings = {name: value for name, value in values.items() if value not in (None, _DEFAULT_SETTINGS.get(name))}
        return settings | {"objective": get_objective_name(self.objective)}

    def _get_objective_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ObjectiveConfig.list_options()}
