"""The typed results of a study. An alias is a field's key in `results.json`, where that differs from its name."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, computed_field

from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.evaluation.statistics import STATISTICS, StatisticsConfig
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.objectives.results import ConstraintResult, ResultModel
from yolo_postopt.recipe.origin import Level

RESULTS_VERSION = 1
Verdict = Literal["gain", "uncertain", "none", "infeasible"]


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
    """One class under one recipe. `count_error` and `count_bias` are in boxes per image."""

    map: float
    precision: float
    recall: float
    f1: float
    image_precision: float
    image_recall: float
    count_error: float
    count_bias: float


class ClassResult(ResultModel):
    """One class under the baseline and the saved recipe.

    Attributes:
        conf: The class's threshold in the saved recipe.
        expected: By metric, the out-of-fold value with the interval for a new set of as many images.
    """

    id: int
    name: str
    ground_truth_count: int = Field(serialization_alias="labels")
    conf: float
    baseline: ClassMetrics
    tuned: ClassMetrics
    expected: dict[str, Estimate] | None = None


class ConclusionResult(ResultModel):
    """The conclusion of a study. The study sets `outcome` and `shows_gain`, and `report/verdict.py` adds the text.

    Attributes:
        shows_gain: Whether `expected_gain` applies to the saved recipe.
        guarantee: The sentence of `text` that certifies the constraints.
        trade_offs: The sentences at the end of `text` on what the recipe gives up.
    """

    heading: str = ""
    text: str = ""
    outcome: Outcome
    shows_gain: bool
    guarantee: str | None = None
    trade_offs: str = ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def exit_status(self) -> int:
        return self.outcome.exit_status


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
    """The baseline and the saved recipe on the holdout.

    Attributes:
        image_count: The number of images that were scored.
        seen_image_count: The number of images that were left out, as the study or the training saw them.
        gain: By metric, the gain of the tuned recipe, even if it was rejected.
    """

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
    """The post-processing time per image, in milliseconds."""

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
    stock_objective: float = Field(exclude=True)  # with constraints, `baseline.objective` is the constrained baseline's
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
    settings: dict[str, Any] = Field(default_factory=dict)
    fingerprints: dict[str, str] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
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
