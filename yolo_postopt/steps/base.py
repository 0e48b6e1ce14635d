"""The interface of a step, and the registry of all steps."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator, TypeAdapter

from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import SizeFrame
from yolo_postopt.utils.errors import PostoptError, create_unknown_name_error
from yolo_postopt.utils.validation import Fraction, Name, StrictModel, normalize_name

STEP_TYPES: dict[str, type["Step"]] = {}
# Three in four kept boxes score less than this. A study gains nothing by moving them or letting them suppress.
LOW_CONFIDENCE_SCORE = 0.01
_FRACTION = TypeAdapter(Fraction)


@dataclass(frozen=True)
class Range:
    """The values from `low` to `high` in increments of `step`. A study tries `initial` first, else the middle."""

    low: float
    high: float
    step: float
    _: KW_ONLY
    initial: float | None = None


Domain = Range | tuple[Any, ...]


@dataclass(frozen=True, kw_only=True)
class CompileContext:
    """What a step may depend on besides its own parameters.

    Attributes:
        class_map: The model's class names and ids.
        view_weights: One weight per view, summing to 1.
        default_iou: Ultralytics' IoU threshold for NMS in the mode that is being compiled.
        size_frame: How the sizes of boxes are measured.
    """

    class_map: ClassMap
    view_weights: np.ndarray
    default_iou: float
    size_frame: SizeFrame


def validate_iou(value: Any) -> Any:
    """Validate one fraction or a fraction per class. A plain union would report one error per alternative."""
    adapter = TypeAdapter(dict[Name, Fraction]) if isinstance(value, Mapping) else _FRACTION
    return adapter.validate_python(value)


Iou = Annotated[float | dict[str, float], PlainValidator(validate_iou), PlainSerializer(lambda value: value)]


class Step(StrictModel):
    """One operation of a recipe. Its fields are its parameters; its class variables declare its properties.

    Stored Optuna trials are keyed by the `repr` of their steps. A released step must therefore keep its class name
    and the order of its fields, and a new field needs `repr=False`.

    Attributes:
        name: The step's key in a recipe file.
        summary: One sentence for the comment in a saved recipe.
        search_order: A study chains steps in ascending order of this number.
        search_spaces: By method name, the domain of each parameter that a study searches.
        is_default: Whether a study tries it without `methods=`.
        initial_values: The first values that a study tries for other steps' parameters, if this step is next.
        is_suppressor: Whether it removes duplicates within a class. A study uses exactly one such step.
        is_pairwise: Whether its effect on a box can be attributed to one other box, as `inspect` does.
        is_top_down: Whether a box only affects boxes that score lower, and no score rises.
        is_sequential: Whether its number of iterations depends on the boxes, so that no static graph supports it.
        moves_boxes: Whether it always changes coordinates.
        reads_candidates: Whether it also reads the raw candidates, whatever their score.
        needs_multiple_classes: Whether it has no effect on a single class.
        fitted_fields: The fields that a study fits to data. A step with any has an estimator in `study/estimators`.
    """

    name: ClassVar[str]
    summary: ClassVar[str]
    search_order: ClassVar[int]
    search_spaces: ClassVar[dict[str, dict[str, Domain]]] = {}
    is_default: ClassVar[bool] = True
    initial_values: ClassVar[dict[str, Any]] = {}
    is_suppressor: ClassVar[bool] = False
    is_pairwise: ClassVar[bool] = False
    is_top_down: ClassVar[bool] = False
    is_sequential: ClassVar[bool] = False
    moves_boxes: ClassVar[bool] = False
    reads_candidates: ClassVar[bool] = False
    needs_multiple_classes: ClassVar[bool] = False
    fitted_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        STEP_TYPES[cls.name] = cls

    @classmethod
    def get_fixed_parameters(cls, view_count: int) -> dict[str, Any]:
        """Return the parameters of `search_spaces` that have only one useful value for this many views."""
        return {}

    @property
    def is_agnostic(self) -> bool:
        """Whether it treats all boxes as one class."""
        return bool(getattr(self, "agnostic", False))

    @property
    def is_ultralytics_nms(self) -> bool:
        """Whether it must reproduce Ultralytics' NMS exactly."""
        return False

    @property
    def changes_coordinates(self) -> bool:
        """Whether it moves boxes with these parameters."""
        return self.moves_boxes

    @property
    def needs_image_size(self) -> bool:
        """Whether its output depends on `Candidates.image_sizes`."""
        return False

    def simulate_fit(self) -> Self:
        """Return a step that takes as long as this one will with its `fitted_fields`."""
        return self

    def get_fallback(self) -> "Fallback | None":
        """Return what the untuned classes of its recipe get in place of Ultralytics' NMS, if anything."""
        return None

    def has_parameter(self, name: str) -> bool:
        return name in type(self).model_fields

    def replace(self, **parameters: Any) -> Self:
        """Return a validated copy with these parameters replaced."""
        return self.model_validate(self.model_dump(exclude_unset=True) | parameters)

    def override_iou(self, iou: float, is_nms_free: bool) -> Self:
        """Return the step as Ultralytics' argument `iou=` adjusts it."""
        return self.replace(iou=iou)

    def get_min_input_score(self, min_output_score: float) -> float:
        """Return the score up to which an input box cannot affect any output above `min_output_score`."""
        return min_output_score if self.is_top_down else 0.0

    def compile(self, context: CompileContext) -> Any:
        """Return the plain data that `apply` needs. By default, that is the class table of `iou`."""
        iou = self.iou  # type: ignore[attr-defined]
        default = type(self).model_fields["iou"].default
        iou_by_class = iou if isinstance(iou, dict) else {"default": iou}
        return context.class_map.build_table(iou_by_class, default)

    def apply(self, detections: Detections, candidates: Candidates, compiled: Any) -> Detections:
        """Return the step's output for a batch, sorted by descending score. `compiled` is the result of `compile`."""
        raise NotImplementedError


class Fallback(NamedTuple):
    """The steps and the threshold of the classes that a study has not tuned."""

    steps: tuple[Step, ...]
    conf: float


def _parse_step(entry: Any) -> Step:
    if isinstance(entry, Step):
        return entry
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise PostoptError("a step is one name with its parameters, such as 'nms: {iou: 0.7}'")
    ((name, parameters),) = entry.items()
    step_type = STEP_TYPES.get(normalize_name(name))
    if step_type is None:
        raise create_unknown_name_error("step", name, STEP_TYPES)
    return step_type.model_validate(parameters or {})


def _serialize_step(step: Step) -> dict[str, Any]:
    return {step.name: step.model_dump(mode="json", exclude_unset=True)}


AnyStep = Annotated[Step, PlainValidator(_parse_step), PlainSerializer(_serialize_step)]
