"""The typed results of `check` with labels and of `compare`. An alias is a field's key in the stored file."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from pydantic import Field, InstanceOf, computed_field

from yolo_postopt.checks.findings import Finding
from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.objectives.results import ConstraintResult, ResultModel
from yolo_postopt.recipe.origin import Level
from yolo_postopt.study.results import ClassMetrics, ClassResult, Metrics


class CheckResult(ResultModel):
    """The outcome of `check`.

    Attributes:
        failures: A finding per failed test.
        undecided: A finding per test that has too little evidence.
        notes: Findings that do not affect the outcome.
    """

    failures: list[InstanceOf[Finding]] = Field(exclude=True)
    undecided: list[InstanceOf[Finding]] = Field(exclude=True)
    notes: list[InstanceOf[Finding]] = Field(exclude=True)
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

    def prepend_findings(self, *, undecided: Sequence[Finding] = (), notes: Sequence[Finding] = ()) -> Self:
        """Return a copy with these findings before its own."""
        return self.model_copy(update={"undecided": [*undecided, *self.undecided], "notes": [*notes, *self.notes]})

    def to_dict_with_findings(self, format_finding: Callable[[Finding], str]) -> dict[str, Any]:
        """Return the stored form, in which each finding is the text that `format_finding` returns for it."""
        return {
            "failures": list(map(format_finding, self.failures)),
            "undecided": list(map(format_finding, self.undecided)),
            "notes": list(map(format_finding, self.notes)),
            **self.to_dict(),
        }


class AcceptanceResult(CheckResult):
    """The result of `check` with labels. `baseline` is Ultralytics' NMS, at any thresholds of `origin.stock_conf`."""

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
    """The metrics of one class in a row of `compare.json`."""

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
