"""The typed results of a study. An alias is a field's key in `results.json`, where that differs from its name."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, computed_field, model_serializer

from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.evaluation.statistics import STATISTICS, StatisticsConfig
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.recipe.origin import Level

RESULTS_VERSION = 1
Verdict = Literal["gain", "uncertain", "none", "infeasible"]


class ResultModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, as JSON values."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class Metrics(ResultModel):
    """A recipe on one set of images. `misses` and `false_alarms` count false negatives and false positives."""

    map: float
    map50: float
    f1: float
    precision: float
    recall: float
    image_precision: float
    image_recall: float
    misses: float
    false_alarms: float
    duplicates: float
    double_labels: float
    count_error: float
    objective: float
    calibration_error: float


class ClassMetrics(ResultModel):
    map: float
    precision: float
    recall: float
    f1: float
    image_precision: float
    image_recall: float
    count_error: float
    count_bias: float


class ClassResult(ResultModel):
    """`expected` is by metric, out of fold, with the interval for a new set of as many images."""

    id: int
    name: str
    ground_truth_count: int = Field(serialization_alias="labels")
    conf: float
    baseline: ClassMetrics
    tuned: ClassMetrics
    expected: dict[str, Estimate] | None = None


class ConclusionResult(ResultModel):
    """`shows_gain` is whether `expected_gain` applies to the saved recipe. `trade_offs` ends `text`."""

    heading: str
    text: str
    outcome: Outcome
    shows_gain: bool
    guarantee: str | None
    trade_offs: str

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exit_status(self) -> int:
        return self.outcome.exit_status


class ConstraintResult(ResultModel):
    """One constraint on one set of images.

    Attributes:
        class_name: None for all classes together.
        bound: The lower confidence bound. The constraint is met if this reaches `target`.
        upper_bound: The upper confidence bound, on images that test a finished recipe.
        value: The measured metric; None if there is nothing to measure it on.
        missing_image_count: About how many more images would certify the constraint, if `value` stays the same.
        missing_label_count: The number of the constraint's ground-truth boxes in those images.
    """

    metric: str
    class_name: str | None = Field(serialization_alias="class")
    level: Level
    target: float
    bound: float
    upper_bound: float | None = None
    outcome: Outcome
    value: float | None
    missing_image_count: int | None = Field(default=None, serialization_alias="more_images")
    missing_label_count: int | None = Field(default=None, serialization_alias="more_labels")

    @computed_field(alias="met")  # type: ignore[prop-decorator]
    @property
    def is_met(self) -> bool:
        return self.outcome is Outcome.MET

    @property
    def is_reached(self) -> bool:
        """Whether the measured value is at least the target, whatever the noise."""
        return self.value is not None and self.value >= self.target

    @model_serializer(mode="wrap")
    def _keep_class(self, serialize: Any, info: Any) -> dict[str, Any]:
        return {"metric": self.metric, "class" if info.by_alias else "class_name": None} | serialize(self)


class FloorResult(ResultModel):
    """The first constraint, and as `baseline` Ultralytics' NMS at thresholds that are solved for all constraints.

    `baseline_conf` is its shared threshold.
    """

    metric: str
    target: float = Field(serialization_alias="wanted")
    bound: float
    is_met: bool = Field(serialization_alias="met")
    background_fraction: float = Field(serialization_alias="background_share")
    baseline_conf: float
    baseline: Metrics


class SweepResult(ResultModel):
    """Ultralytics' NMS with thresholds that are solved for the objective. `expected_gain` is the recipe's over it."""

    conf: float
    class_conf: dict[str, float]
    metrics: Metrics
    expected_gain: dict[str, Estimate]


class HoldoutResult(ResultModel):
    """`gain` is that of the tuned recipe, even if it was rejected. Seen images are left out of `image_count`."""

    split: str
    image_count: int = Field(serialization_alias="images")
    seen_image_count: int = Field(default=0, serialization_alias="seen_images")
    baseline: Metrics
    tuned: Metrics
    gain: dict[str, Estimate]
    constrained_baseline: Metrics | None = Field(serialization_alias="floor_baseline")
    sweep: Metrics | None
    constraints: list[ConstraintResult]
    classes: list[ClassResult]


class PassResult(ResultModel):
    """The best views for one number of forward passes."""

    passes: int
    views: list[str]
    forward_ms: float
    objective: float
    map: float
    f1: float


class Timings(ResultModel):
    baseline: float
    tuned: float


class StudyResults(ResultModel):
    """The content of `results.json`. docs/reference/results.md describes each key."""

    version: int = RESULTS_VERSION
    objective: str
    level: Level
    is_image_objective: bool = Field(exclude=True)
    match_iou: float
    lower_is_better: bool
    verdict: Verdict
    conclusion: ConclusionResult
    formula: str
    image_count: int = Field(serialization_alias="images")
    group_count: int = Field(serialization_alias="groups")
    background_image_count: int = Field(serialization_alias="background_images")
    training_image_count: int = Field(serialization_alias="training_images")
    searched_image_count: int = Field(serialization_alias="searched_images")
    ground_truth_count: int = Field(serialization_alias="labels")
    untuned_classes: list[str]
    trial_count: int = Field(serialization_alias="trials")
    best_trial: int
    is_interrupted: bool = Field(serialization_alias="interrupted")
    is_stopped_early: bool = Field(serialization_alias="stopped_early")
    baseline: Metrics
    stock_objective: float = Field(exclude=True)  # with constraints, `baseline.objective` is that of `floor`
    tuned: Metrics
    expected: dict[str, Estimate]
    expected_gain: dict[str, Estimate]
    padding_gain: dict[str, float | None]
    milliseconds: Timings
    grid_size: int | None
    constraints: list[ConstraintResult]
    floor: FloorResult | None
    sweep: SweepResult | None
    holdout: HoldoutResult | None
    passes: list[PassResult] | None
    classes: list[ClassResult]
    statistics: StatisticsConfig = STATISTICS
    # Where the capture came from, which `tune` adds.
    command: str = ""
    settings: dict[str, Any] = {}
    fingerprints: dict[str, str] = {}
    versions: dict[str, str] = {}


@dataclass(frozen=True)
class TrialResult:
    """One row of `trials.csv`."""

    number: int
    method: str
    views: list[str]
    selection_score: float
    metrics: dict[str, float]
    is_allowed: bool
    seconds: float
    parameters: dict[str, Any]


class CheckResult(ResultModel):
    """The outcome of `check`. `failures` has a sentence per failed test, and `undecided` per test without evidence."""

    failures: list[str]
    undecided: list[str]
    notes: list[str]
    image_count: int = Field(serialization_alias="images")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def outcome(self) -> Outcome:
        return Outcome.NOT_MET if self.failures else Outcome.UNDECIDED if self.undecided else Outcome.MET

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
