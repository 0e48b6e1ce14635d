"""What `check` with labels can find. `report/acceptance.py` has the sentence for each finding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from yolo_postopt.objectives.results import ConstraintResult


class Finding:
    """One fact that a check reports: as a failure, as a reason why it is undecided, or as a note."""


@dataclass(frozen=True)
class BrokenConstraint(Finding):
    constraint: ConstraintResult


@dataclass(frozen=True)
class UndecidedConstraint(Finding):
    constraint: ConstraintResult


@dataclass(frozen=True, kw_only=True)
class WorseObjective(Finding):
    """The objective is worse than `expected`: the recorded value if `is_recorded`, else that of Ultralytics' NMS."""

    objective_name: str
    is_image_level: bool
    value: float
    expected: float
    is_recorded: bool


@dataclass(frozen=True, kw_only=True)
class LowerPrecision(Finding):
    """The precision is below the recorded one. `worst_class` has the most false positives; None if there are none."""

    value: float
    recorded: float
    worst_class: str | None


@dataclass(frozen=True, kw_only=True)
class ClassFinding(Finding):
    """A regression of one class."""

    class_name: str


@dataclass(frozen=True, kw_only=True)
class LowerClassMetric(ClassFinding):
    """The recall or the precision of a class is below the recorded one."""

    metric: str
    value: float
    recorded: float


@dataclass(frozen=True, kw_only=True)
class HarmedClass(ClassFinding):
    """The F1 of a class is below that of Ultralytics' NMS. `tuned` and `baseline` are its values by metric."""

    tuned: Mapping[str, float]
    baseline: Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class TooFewGroups(Finding):
    """The images form too few independent groups for a test."""

    image_count: int
    group_count: int


@dataclass(frozen=True)
class UntestedObjective(Finding):
    """The images cannot show the objective's false positives, for the reason `cause`."""

    cause: str


class UnrecordedObjective(Finding):
    """The recipe records no value of the objective for the options of this check."""


@dataclass(frozen=True)
class UnlabeledClasses(Finding):
    """Classes with recorded metrics have no labels in the split."""

    class_keys: Sequence[str]


class TuningImages(Finding):
    """The split is the one that the recipe was tuned on."""


class SplitRepeatedAsTrain(Finding):
    """The data's `train` only repeats the split, so it is unknown whether the model was trained on it."""


@dataclass(frozen=True)
class TrainingImages(Finding):
    """Some images of the split are in the training set."""

    image_count: int
