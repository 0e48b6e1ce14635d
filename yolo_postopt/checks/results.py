"""The typed results of `check` with labels and of `compare`. An alias is a field's key in the stored file."""

from pydantic import Field, computed_field

from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.objectives.results import ResultModel
from yolo_postopt.recipe.origin import Level
from yolo_postopt.study.results import ClassMetrics, ClassResult, ConstraintResult, Metrics


class CheckResult(ResultModel):
    """The outcome of `check`. `failures` has a sentence per failed test, and `undecided` per test without evidence."""

    failures: list[str]
    undecided: list[str]
    notes: list[str]
    image_count: int = Field(serialization_alias="images")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> Outcome:
        if self.failures:
            return Outcome.NOT_MET
        return Outcome.UNDECIDED if self.undecided else Outcome.MET

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.outcome is Outcome.MET


class AcceptanceResult(CheckResult):
    """`check` with labels. `baseline` is Ultralytics' NMS, at the thresholds of `origin.stock_conf` if any."""

    failed_classes: list[str]
    background_image_count: int = Field(serialization_alias="background_images")
    objective: str
    level: Level
    constraints: list[ConstraintResult]
    recorded: dict[str, float]
    is_baseline_constrained: bool = Field(serialization_alias="constrained_baseline")
    baseline: Metrics
    tuned: Metrics
    classes: list[ClassResult]


class ComparedClass(ClassMetrics):
    id: int
    name: str
    ground_truth_count: int = Field(serialization_alias="labels")
    gain: dict[str, Estimate]


class ComparisonRow(ResultModel):
    """One row of `compare.json`. Each `gain` is over the first row."""

    postprocess: str
    model: str
    objective: float
    map: float
    map50: float
    f1: float
    precision: float
    recall: float
    image_precision: float
    image_recall: float
    duplicates: float
    double_labels: float
    gain: dict[str, Estimate]
    constraints: list[ConstraintResult]
    classes: list[ComparedClass]
    milliseconds: float
    passes: int
    forward_ms: float
