"""Selecting a trial, and estimating what that selection gains on new data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Generic

import numpy as np

from yolo_postopt.evaluation.metrics.counts import MetricArrays
from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.names import is_fraction
from yolo_postopt.study.estimators.base import get_recipe_tags
from yolo_postopt.study.evaluator import Evaluator, OutputT, ScoresT, TrialConfig
from yolo_postopt.study.search.trials import Trial, list_view_trials, remove_double_label_credit

ESTIMATED_METRICS = ("objective", "map", "map50", "f1", "precision", "recall", "image_precision", "image_recall")
_MIN_STANDARD_ERROR = 1e-9  # so that the simpler of two equal trials is selected


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The trials that a `TrialSelector` has selected.

    Attributes:
        best_trial: The trial that is selected on all data.
        fold_configs: For each fold, the trial that is selected without it.
        pretrained_credit: By how much `best_trial` may measure worse than the baseline, and still be expected to gain.
            It is 0 unless a step of the trial has the tag `has_gain_prior`.
    """

    best_trial: Trial
    fold_configs: Sequence[TrialConfig]
    pretrained_credit: float


@dataclass(frozen=True, kw_only=True)
class _ScoreTable:
    """The allowed trials. Each array has one row per trial and, except for `is_predefined`, one column per resample."""

    trials: Sequence[Trial]
    scores: np.ndarray
    double_label_penalties: np.ndarray
    is_predefined: np.ndarray
    has_best_views: np.ndarray

    @classmethod
    def from_trials(cls, trials: Sequence[Trial], *, ranks_views_by_map: bool) -> "_ScoreTable":
        scores = np.array([trial.selection_scores for trial in trials])
        return cls(
            trials=trials,
            scores=scores,
            double_label_penalties=np.array([trial.double_label_penalties for trial in trials]),
            is_predefined=np.array([trial.is_predefined for trial in trials]),
            has_best_views=_find_best_views(trials) if ranks_views_by_map else np.ones(scores.shape, np.bool_),
        )

    def find_best_rows(self, mask: np.ndarray) -> np.ndarray:
        """Return per resample the row with the highest unadjusted score, among the trials of `mask`."""
        return np.where(mask[:, None] & self.has_best_views, self.scores, -np.inf).argmax(axis=0)

    def compute_ranking_scores(self) -> np.ndarray:
        """Return the scores without credit for fewer double labels; minus infinity for a trial with other views."""
        scores = remove_double_label_credit(self.scores, self.double_label_penalties, self.is_predefined)
        return np.where(self.has_best_views, scores, -np.inf)

    def select_rows(self, penalties: np.ndarray) -> np.ndarray:
        """Return per resample the row of the best trial, after subtracting one of `penalties` from each trial."""
        return (self.compute_ranking_scores() - penalties[:, None]).argmax(axis=0)

    def list_predefined_finalists(self, resample: int) -> list[int]:
        """Return the rows of the predefined trials that have the best views for their number of passes."""
        view_indices = [trial.config.view_indices for trial in self.trials]
        is_eligible = self.is_predefined & self.has_best_views[:, resample]
        ascending_rows = sorted(is_eligible.nonzero()[0].tolist(), key=lambda row: self.scores[row, resample])
        best_views_by_pass_count = {len(view_indices[row]): view_indices[row] for row in ascending_rows}
        return [row for row in ascending_rows if view_indices[row] in best_views_by_pass_count.values()]


def _find_best_views(trials: Sequence[Trial]) -> np.ndarray:
    """Return by trial and resample whether the trial has the views with the best mAP. The baseline always counts."""
    has_best_views = np.ones((len(trials), len(trials[0].selection_scores)), np.bool_)
    view_trials = list_view_trials(trials)
    if not view_trials:
        return has_best_views
    best_indices = np.argmax([trial.view_scores for trial in view_trials], axis=0)
    for resample, best_index in enumerate(best_indices):
        best_views = view_trials[best_index].config.view_indices
        has_best_views[:, resample] = [trial.config.view_indices == best_views or trial.number == 0 for trial in trials]
    return has_best_views


class TrialSelector(Generic[ScoresT, OutputT]):
    """Selects among the allowed `trials`, penalizing selection bias and complexity. It caches what it evaluates.

    Attributes:
        get_exact_result: Returns the result of a `TrialConfig` with exact fits, at its share of the error budget.
        get_search_result: Returns the result of a `TrialConfig` with exact fits, unless a step has the tag
            `defers_fit`. Such a trial is scored as in the search, without that fit.
    """

    def __init__(self, evaluator: Evaluator[ScoresT, OutputT], trials: Sequence[Trial]) -> None:
        self._evaluator = evaluator
        self._trials = trials
        self.get_exact_result = cache(self._evaluate_exactly)
        self.get_search_result = cache(self._evaluate_as_in_search)
        self._get_bootstrap_metrics = cache(self._compute_bootstrap_metrics)
        self._get_bootstrap_objective = cache(self._compute_bootstrap_objective)

    @cached_property
    def _predefined_configs(self) -> set[TrialConfig]:
        return {trial.config for trial in self._trials if trial.is_predefined}

    @cached_property
    def _searched_config_count(self) -> int:
        return len({trial.config for trial in self._trials} - self._predefined_configs)

    def count_hypotheses(self, config: TrialConfig | None = None) -> int:
        """Return the divisor of the error budget of the constraints for a trial, by default for a predefined one.

        Each predefined trial has one share of the budget, and all searched trials divide one more.
        """
        share_count = len(self._predefined_configs) + 1
        if config is None or config in self._predefined_configs:
            return share_count
        return share_count * max(self._searched_config_count, 1)

    def select_trials(self) -> Selection:
        """Select one trial on all data, and one without each fold."""
        objective = self._evaluator.objective
        trials = [trial for trial in self._trials if trial.is_allowed]
        table = _ScoreTable.from_trials(trials, ranks_views_by_map=objective.ranks_views_by_map)
        if objective.constraints:  # each trial must be scored at its share of the error budget
            predefined_rows = table.is_predefined.nonzero()[0]
            searched_rows = table.find_best_rows(~table.is_predefined)
            table = self._rescore_finalists(table, [{row, *predefined_rows} for row in searched_rows])
        penalties = self._compute_selection_penalties(table)

        has_gain_prior = np.array([get_recipe_tags(trial.config.recipe).has_gain_prior for trial in trials])
        credit = 0.0
        if has_gain_prior.any() and not objective.constraints:
            credited_row = table.find_best_rows(has_gain_prior)[0]
            credit = self._compute_pretrained_credit(trials[credited_row].config)
            penalties = np.where(has_gain_prior, penalties - credit, penalties)
            finalist_rows = [
                {row, *table.list_predefined_finalists(resample)}
                for resample, row in enumerate(table.select_rows(penalties))
            ]
            table = self._rescore_finalists(table, finalist_rows)

        best_row, *fold_rows = table.select_rows(penalties)
        return Selection(
            best_trial=trials[best_row],
            fold_configs=[trials[row].config for row in fold_rows],
            pretrained_credit=credit if has_gain_prior[best_row] else 0.0,
        )

    def estimate_gain(
        self, selection: Selection, baseline: OutputT, metric_names: Sequence[str]
    ) -> dict[str, Estimate]:
        """Return by metric the gain over `baseline` that `selection` is expected to have on new data.

        Each fold's trial was selected without that fold, and is credited only with its gain on the fold. AP on a fifth
        of the images is not the AP of all, so a fold's gain is its jackknife pseudo-value: the trial's gain on all
        images, minus how much better it scores without that fold than without the others.
        """
        evaluator = self._evaluator
        configs = selection.fold_configs
        baseline_metrics = evaluator.compute_fold_metrics(baseline)
        baseline_bootstrap = evaluator.compute_bootstrap_metrics(baseline)
        metrics = {config: evaluator.compute_fold_metrics(self._get_exact_output(config)) for config in set(configs)}
        estimates = {}
        for name in metric_names:
            gains = np.array([metrics[config][name] - baseline_metrics[name] for config in configs])
            overall_gains = gains[:, 0]
            fold_gains = gains[:, 1:]
            optimism = (len(configs) - 1) * np.mean(fold_gains.diagonal() - fold_gains.mean(axis=1))
            value = (overall_gains.mean() - optimism) * evaluator.objective.get_sign(name)
            bootstrap_variances = [
                np.var(self._get_bootstrap_metrics(config)[name] - baseline_bootstrap[name]) for config in configs
            ]
            variance = (np.mean(bootstrap_variances) + overall_gains.var()) * STATISTICS.interval_inflation**2
            estimates[name] = Estimate.from_variance(value, variance, evaluator.count_groups())
        return estimates

    def _rescore_finalists(self, table: _ScoreTable, rows_by_resample: Sequence[set[int]]) -> _ScoreTable:
        """Return the table with the exact results of each resample's finalists, and with all other trials excluded."""
        scores = np.full_like(table.scores, -np.inf)
        double_label_penalties = table.double_label_penalties.copy()
        for resample, rows in enumerate(rows_by_resample):
            for row in rows:
                result = self.get_exact_result(table.trials[row].config)
                scores[row, resample] = result.selection_scores[resample]
                double_label_penalties[row, resample] = result.double_label_penalties[resample]
        return replace(table, scores=scores, double_label_penalties=double_label_penalties)

    def _compute_selection_penalties(self, table: _ScoreTable) -> np.ndarray:
        """Return each trial's penalty for having been searched, and for its numbers of steps and views."""
        configs = [trial.config for trial in table.trials]
        complexities = np.array([len(config.recipe.steps) + len(config.view_indices) for config in configs])
        bias_deviations = np.where(table.is_predefined, 0.0, STATISTICS.selection_bias_deviations)
        deviations = bias_deviations + STATISTICS.complexity_deviations * complexities
        return (self._estimate_standard_error(table) + _MIN_STANDARD_ERROR) * deviations

    def _estimate_standard_error(self, table: _ScoreTable) -> float:
        """Return the standard error of the difference between the best predefined and the best searched trial."""
        if table.is_predefined.all() or not table.is_predefined.any():
            return 0.0
        predefined_row = table.find_best_rows(table.is_predefined)[0]
        searched_row = np.where(table.is_predefined, -np.inf, table.compute_ranking_scores()[:, 0]).argmax().item()
        predefined_values = self._get_bootstrap_objective(table.trials[predefined_row].config)
        searched_values = self._get_bootstrap_objective(table.trials[searched_row].config)
        return float(np.std(predefined_values - searched_values))

    def _compute_pretrained_credit(self, config: TrialConfig) -> float:
        """Return the measured loss at which the posterior mean of a normal model of the gain is 0.

        The credit is limited to `max_credit_deviations` standard deviations of the measured gain.
        """
        evaluator = self._evaluator
        if not is_fraction(evaluator.objective.name):  # the gain of other objectives has no known scale
            return 0.0
        values = self._get_bootstrap_objective(config)
        gains = values - evaluator.compute_bootstrap_metrics(evaluator.baseline_output)["objective"]
        mean, deviation = STATISTICS.pretrained_gain
        return float(min(mean * gains.var() / deviation**2, STATISTICS.max_credit_deviations * gains.std()))

    def _evaluate_exactly(self, config: TrialConfig) -> ScoresT:
        return self._evaluator.evaluate_trial(config, exact=True, hypothesis_count=self.count_hypotheses(config))

    def _evaluate_as_in_search(self, config: TrialConfig) -> ScoresT:
        if get_recipe_tags(config.recipe).defers_fit:
            return self._evaluator.evaluate_trial(config)
        return self.get_exact_result(config)

    def _get_exact_output(self, config: TrialConfig) -> OutputT:
        return self._evaluator.get_out_of_fold_output(self.get_exact_result(config))

    def _compute_bootstrap_metrics(self, config: TrialConfig) -> MetricArrays:
        return self._evaluator.compute_bootstrap_metrics(self._get_exact_output(config))

    def _compute_bootstrap_objective(self, config: TrialConfig) -> np.ndarray:
        """Return the objective of each bootstrap resample. A deferred fit is made for it only under constraints."""
        if self._evaluator.objective.constraints or not get_recipe_tags(config.recipe).defers_fit:
            return self._get_bootstrap_metrics(config)["objective"]
        output = self._evaluator.get_out_of_fold_output(self.get_search_result(config))
        return self._evaluator.compute_bootstrap_metrics(output)["objective"]
