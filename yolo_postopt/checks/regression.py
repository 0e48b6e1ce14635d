"""The tests of a recipe against its recorded metrics and against Ultralytics' NMS.

Each test fails only beyond noise, and the tests of a family share its false-alarm rate by Bonferroni's correction.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import ndtr, stdtrit

from yolo_postopt.checks.findings import ClassFinding, HarmedClass, LowerClassMetric, LowerPrecision, WorseObjective
from yolo_postopt.evaluation.metrics.counts import MetricArrays
from yolo_postopt.evaluation.metrics.image_counts import ImageCounts
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Evaluation
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.definitions import Objective
from yolo_postopt.recipe.origin import ClassExpectation, Origin
from yolo_postopt.structures.class_map import ClassMap

_OVERALL_TEST_RATE = STATISTICS.check_objective_rate / 3  # two tests of the objective, and one of precision
_TESTS_PER_CLASS = 3
_CRITICAL_VALUES = np.arange(1.8, 5, 0.01)
_ROUNDING = 1e-3  # the relative error of a recorded value


@dataclass(frozen=True, kw_only=True)
class RegressionTests:
    """A recipe and Ultralytics' NMS on the same resamples, of which the first is the original set of images.

    Attributes:
        image_counts: The recipe's counts per image.
        record: The part of the recipe's origin that was measured with the options of this check.
        names: The class names.
    """

    tuned: ResampledMetrics
    baseline: ResampledMetrics
    image_counts: ImageCounts
    resamples: ResamplingWeights
    record: Origin
    names: Sequence[str]

    @classmethod
    def from_evaluations(
        cls,
        *,
        tuned: Evaluation,
        baseline: Evaluation,
        resamples: ResamplingWeights,
        record: Origin,
        names: Sequence[str],
    ) -> Self:
        return cls(
            tuned=ResampledMetrics(tuned, resamples),
            baseline=ResampledMetrics(baseline, resamples),
            image_counts=ImageCounts.from_matches(tuned.thresholded_matches, resamples),
            resamples=resamples,
            record=record,
            names=names,
        )

    def find_objective_failures(self, objective: Objective, *, includes_baseline: bool) -> Iterator[WorseObjective]:
        """Test the objective against its recorded value and, with `includes_baseline`, against Ultralytics' NMS."""
        values = objective.summarize_scores(self.tuned)["objective"]
        baseline_values = objective.summarize_scores(self.baseline)["objective"]
        expectations = []  # the expected value, the standard error of the difference, and whether it is recorded
        if "objective" in self.record.expected:
            recorded, recorded_error = self.record.expected["objective"]
            expectations.append((recorded, np.hypot(recorded_error, values[1:].std()), True))
        if includes_baseline:
            expectations.append((baseline_values[0], (values - baseline_values)[1:].std(), False))

        critical_value = self._compute_critical_value(_OVERALL_TEST_RATE)
        for expected, error, is_recorded in expectations:
            loss = objective.sign * (expected - values[0])
            if loss > critical_value * error + _ROUNDING * abs(expected):
                yield WorseObjective(
                    objective_name=objective.name,
                    is_image_level=objective.is_image_level,
                    value=values[0],
                    expected=expected,
                    is_recorded=is_recorded,
                )

    def find_precision_failures(self) -> Iterator[LowerPrecision]:
        """Test the overall precision. No other test counts the false positives of a class that has no labels here."""
        counts = self.tuned.counts
        values = counts.compute_metrics()["precision"]
        recorded, recorded_error = self.record.expected.get("precision", (0.0, 0.0))
        noise = self._compute_critical_value(_OVERALL_TEST_RATE) * np.hypot(recorded_error, values[1:].std())
        if recorded - values[0] > max(noise, STATISTICS.harmful_f1_loss):
            false_positives = (counts.detections - counts.true_positives)[0]
            worst_class = self.names[false_positives.argmax()] if false_positives.any() else None
            yield LowerPrecision(value=values[0], recorded=recorded, worst_class=worst_class)

    def find_class_failures(self) -> Iterator[ClassFinding]:
        """Test each labeled class: its recall and precision against the record, and its F1 against Ultralytics' NMS."""
        class_ids = self.resamples.ground_truth_counts[0].nonzero()[0].tolist()
        critical_value = self._compute_critical_value(STATISTICS.check_class_rate / (_TESTS_PER_CLASS * len(class_ids)))
        for class_id in class_ids:
            if class_id in self._class_records:
                yield from self._find_lower_class_metrics(class_id, critical_value)
            yield from self._find_class_harm(class_id, critical_value)

    def _find_lower_class_metrics(self, class_id: int, critical_value: float) -> Iterator[LowerClassMetric]:
        record = self._class_records[class_id]
        for metric, sample_size, recorded in (
            ("recall", self._recall_sample_sizes[class_id], record.recall),
            ("precision", self._precision_sample_sizes[class_id], record.precision),
        ):
            value = self._tuned_class_metrics[metric][0, class_id]
            is_collapse = metric == "recall" and value < STATISTICS.collapse_ratio * recorded[0]
            limit = self._collapse_critical_value if is_collapse else critical_value
            if _compute_drop(value, sample_size, recorded) > limit:
                yield LowerClassMetric(
                    class_name=self.names[class_id], metric=metric, value=value, recorded=recorded[0]
                )

    def _find_class_harm(self, class_id: int, critical_value: float) -> Iterator[HarmedClass]:
        tuned = self._tuned_class_metrics
        baseline = self._baseline_class_metrics
        gains = (tuned["f1"] - baseline["f1"])[:, class_id]
        # A study may give up a class's F1 for its objective, so only a loss beyond the recorded one counts.
        record = self._class_records.get(class_id)
        allowed_gain, recorded_error = record.f1_gain if record and record.f1_gain[0] < 0 else (0.0, 0.0)
        margin = max(critical_value * np.hypot(gains[1:].std(), recorded_error), STATISTICS.harmful_f1_loss)
        has_enough_labels = self.resamples.effective_counts[0, class_id] >= STATISTICS.harm_min_count
        if has_enough_labels and gains[0] < allowed_gain - margin:
            yield HarmedClass(
                class_name=self.names[class_id],
                tuned={metric: values[0, class_id] for metric, values in tuned.items()},
                baseline={metric: values[0, class_id] for metric, values in baseline.items()},
            )

    def _compute_critical_value(self, false_alarm_rate: float) -> float:
        degrees_of_freedom = max(self.resamples.groups.max(), 1)
        return float(stdtrit(degrees_of_freedom, 1 - false_alarm_rate))

    @cached_property
    def _tuned_class_metrics(self) -> MetricArrays:
        return self.tuned.compute_class_metrics()

    @cached_property
    def _baseline_class_metrics(self) -> MetricArrays:
        return self.baseline.compute_class_metrics()

    @cached_property
    def _class_records(self) -> dict[int, ClassExpectation]:
        class_map = ClassMap(self.names)
        return {class_map.get_id(key): record for key, record in self.record.expected_classes.items()}

    @cached_property
    def _recall_sample_sizes(self) -> dict[int, float]:
        """The effective sample size of each recorded class's recall.

        A collapsed recall cannot show its own design effect. If nothing has changed, a group with the class is worth
        as much evidence as it was in the study.
        """
        group_counts = self.image_counts.measure_proportion("recall", self.resamples.groups).min_sample_size
        label_counts = self.resamples.effective_counts[0]
        return {
            class_id: min(record.recall[1] * group_counts[class_id] / record.groups, label_counts[class_id])
            for class_id, record in self._class_records.items()
        }

    @cached_property
    def _precision_sample_sizes(self) -> np.ndarray:
        return self.image_counts.measure_proportion("precision", self.resamples.groups).sample_size

    @cached_property
    def _collapse_critical_value(self) -> float:
        return _compute_collapse_critical_value(self._class_records, self._recall_sample_sizes)


def _compute_drop(value: float, sample_size: float, recorded: tuple[float, float]) -> float:
    """Return by how many standard errors a proportion is below `recorded`, a proportion with its sample size.

    Both sample sizes are effective ones. Half of the usual continuity correction balances the false-alarm rate against
    the power for few labels.
    """
    recorded_value, recorded_size = recorded
    if min(sample_size, recorded_size) < STATISTICS.check_min_sample_size:
        return 0.0
    drop = recorded_value - value
    if drop <= STATISTICS.harmful_f1_loss:
        return 0.0
    pooled = (value * sample_size + recorded_value * recorded_size) / (sample_size + recorded_size)
    weight = 1 / sample_size + 1 / recorded_size
    return float((drop - weight / 4) / np.sqrt(pooled * (1 - pooled) * weight))


def _compute_collapse_critical_value(
    records: Mapping[int, ClassExpectation], sample_sizes: Mapping[int, float]
) -> float:
    """Return the lowest critical value at which the tests for a collapsed recall keep their false-alarm rate.

    A class needs a share of that rate only as far as its recall can collapse by chance.
    """

    def compute_drops(recall_ratio: float) -> np.ndarray:
        """Return by class the drop of a recall that is `recall_ratio` times the recorded one."""
        return np.array(
            [
                _compute_drop(recall_ratio * record.recall[0], sample_sizes[class_id], record.recall)
                for class_id, record in records.items()
            ]
        )

    min_failing_drops = np.maximum(_CRITICAL_VALUES[:, None], compute_drops(STATISTICS.collapse_ratio))
    can_fail = compute_drops(0.0) > min_failing_drops
    false_alarm_rates = np.where(can_fail, ndtr(-min_failing_drops), 0).sum(axis=1)
    return float(_CRITICAL_VALUES[(false_alarm_rates <= STATISTICS.check_collapse_rate).argmax()])
