"""Selecting a trial, and estimating what that selection gains on new images."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from yolo_postopt.evaluation.metrics.average_precision import compute_average_precision
from yolo_postopt.evaluation.metrics.counts import MetricArrays
from yolo_postopt.evaluation.replay import Evaluation
from yolo_postopt.evaluation.resampling import Estimate, ResamplingWeights
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.objectives.names import is_fraction
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.study.cross_validation import CrossValidationResult, CrossValidator, TrialConfig
from yolo_postopt.study.search.optimizer import Trial, list_view_trials, remove_double_label_credit
from yolo_postopt.utils.threads import map_in_threads

ESTIMATED_METRICS = ("objective", "map", "map50", "f1", "precision", "recall", "image_precision", "image_recall")


class TrialSelector:
    """Selects among the allowed `trials`, penalizing selection bias and complexity.

    Attributes:
        best_trial: The selected trial.
        pretrained_credit: By how much a trial with a pretrained step may measure worse, and still be expected to gain.
        get_result: Returns a `TrialConfig`'s result with exact fits.
        get_search_result: The same, except that a pretrained step stays as the search has scored it.
    """

    def __init__(self, validator: CrossValidator, trials: Sequence[Trial], seed: int) -> None:
        self._predefined_configs = {trial.config for trial in trials if trial.is_predefined}
        self._searched_count = len({trial.config for trial in trials} - self._predefined_configs)
        self._validator, self._trials = validator, (trials := [trial for trial in trials if trial.is_allowed])
        self._bootstrap = ResamplingWeights.from_bootstrap(validator.capture, seed)
        self.get_result = cache(
            lambda config: validator.evaluate_trial(config, exact=True, hypothesis_count=self.count_hypotheses(config))
        )
        self.get_search_result = cache(
            lambda config: (validator.evaluate_trial if config.recipe.has_pretrained_step else self.get_result)(config)
        )
        self._get_bootstrap_metrics = cache(
            lambda config: self._compute_bootstrap_metrics(self._get_out_of_fold(config))
        )
        self._get_bootstrap_objective = cache(self._resample_objective)
        self._scores = np.array([trial.selection_scores for trial in trials])
        self._is_predefined = is_predefined = np.array([trial.is_predefined for trial in trials])
        self._has_best_views = self._find_best_views()
        self._double_label_penalties = np.array([trial.double_label_penalties for trial in trials])
        if validator.objective.constraints:  # each trial must be scored at its share of the error budget
            self._rescore_finalists(
                [{row, *is_predefined.nonzero()[0]} for row in self._find_best_rows(~is_predefined)]
            )
        complexities = np.array([len(trial.config.recipe.steps) + len(trial.config.view_indices) for trial in trials])
        deviations = (
            STATISTICS.selection_bias_deviations * ~is_predefined + STATISTICS.complexity_deviations * complexities
        )
        self._selection_penalties = (self._estimate_standard_error() + 1e-9) * deviations
        is_pretrained, self.pretrained_credit = (
            np.array([trial.config.recipe.has_pretrained_step for trial in trials]),
            0.0,
        )
        if not validator.objective.constraints and is_pretrained.any():
            self.pretrained_credit = self._compute_credit(trials[self._find_best_rows(is_pretrained)[0]].config)
            self._selection_penalties -= self.pretrained_credit * is_pretrained
            selected_rows = enumerate(self._select_rows())
            self._rescore_finalists(
                [{row, *self._list_predefined_finalists(resample)} for resample, row in selected_rows]
            )
        self.best_trial = trials[self._select_rows()[0]]

    def count_hypotheses(self, config: TrialConfig | None = None) -> int:
        """Return the divisor of the error budget of the constraints for a trial, by default for a predefined one.

        Each predefined trial has one share of the budget, and all searched trials divide one more.
        """
        is_searched = config is not None and config not in self._predefined_configs
        return (len(self._predefined_configs) + 1) * (max(self._searched_count, 1) if is_searched else 1)

    def _find_best_views(self) -> np.ndarray:
        """Return by trial and resample whether it has the best views, if mAP ranks them. The baseline always does."""
        trials = self._trials
        is_eligible = np.ones(self._scores.shape, np.bool_)
        comparable = list_view_trials(trials)
        if not self._validator.objective.ranks_views_by_map or not comparable:
            return is_eligible
        for resample, best_index in enumerate(np.argmax([trial.view_scores for trial in comparable], axis=0)):
            view_indices = comparable[best_index].config.view_indices
            is_eligible[:, resample] = [
                trial.config.view_indices == view_indices or trial.number == 0 for trial in trials
            ]
        return is_eligible

    def _find_best_rows(self, mask: np.ndarray) -> np.ndarray:
        """Return per resample the row of the best trial among those of `mask`."""
        return np.where(mask[:, None] & self._has_best_views, self._scores, -np.inf).argmax(axis=0)

    def _list_predefined_finalists(self, resample: int) -> list[int]:
        """Return the rows of the predefined trials that have the best views for their number of passes."""
        view_indices = [trial.config.view_indices for trial in self._trials]
        is_candidate = self._is_predefined & self._has_best_views[:, resample]
        rows = sorted(is_candidate.nonzero()[0].tolist(), key=lambda row: self._scores[row, resample])
        best_view_indices = {len(view_indices[row]): view_indices[row] for row in rows}.values()
        return [row for row in rows if view_indices[row] in best_view_indices]

    def _rescore_finalists(self, rows_by_resample: Sequence[set[int]]) -> None:
        """Give each resample's finalists their exact results, and exclude the rest."""
        self._scores[:] = -np.inf
        for resample, rows in enumerate(rows_by_resample):
            for row in rows:
                result = self.get_result(self._trials[row].config)
                self._scores[row, resample] = result.selection_scores[resample]
                self._double_label_penalties[row, resample] = result.double_label_penalties[resample]

    def _get_out_of_fold(self, config: TrialConfig) -> Evaluation:
        return self._validator.get_out_of_fold_evaluation(self.get_result(config))

    def _compute_bootstrap_metrics(self, evaluation: Evaluation) -> MetricArrays:
        capture, objective = self._validator.capture, self._validator.objective
        halves = [ResamplingWeights.from_capture(capture, half) for half in np.array_split(self._bootstrap.weights, 2)]
        first, second = map_in_threads(lambda half: objective.compute_metrics(evaluation, half), halves)
        return {name: np.concatenate([first[name], second[name]]) for name in first}

    def _estimate_standard_error(self) -> float:
        """Return that of the difference between the best predefined trial and the best searched trial."""
        if self._is_predefined.all() or not self._is_predefined.any():
            return 0.0
        rows = self._find_best_rows(self._is_predefined)[0], self._compute_scores(~self._is_predefined)[:, 0].argmax()
        first, second = (self._get_bootstrap_objective(self._trials[row].config) for row in rows)
        return float(np.std(first - second))

    def _resample_objective(self, config: TrialConfig) -> np.ndarray:
        """Return the objective of each bootstrap resample. Only a finalist has its pretrained step fitted for this."""
        if not config.recipe.has_pretrained_step or self._validator.objective.constraints:
            return self._get_bootstrap_metrics(config)["objective"]
        evaluation = self._validator.get_out_of_fold_evaluation(self.get_search_result(config))
        return self._compute_bootstrap_metrics(evaluation)["objective"]

    def _compute_credit(self, config: TrialConfig) -> float:
        """Return the measured loss at which the posterior mean of a normal model of the gain is 0, within its noise."""
        objective = self._validator.objective
        if not is_fraction(objective.name):  # the gain of other objectives has no known scale
            return 0.0
        gains = (
            self._get_bootstrap_objective(config)
            - self._compute_bootstrap_metrics(self._validator.baseline)["objective"]
        )
        mean, deviation = STATISTICS.pretrained_gain
        return float(min(mean * gains.var() / deviation**2, STATISTICS.max_credit_deviations * gains.std()))

    def _compute_scores(self, mask: np.ndarray | bool = True) -> np.ndarray:
        """Return the scores that rank the trials of `mask`, and minus infinity for the others."""
        scores = remove_double_label_credit(self._scores, self._double_label_penalties, self._is_predefined)
        return np.where(np.reshape(mask, (-1, 1)) & self._has_best_views, scores, -np.inf)

    def _select_rows(self) -> np.ndarray:
        """Return per resample the row of the selected trial."""
        return (self._compute_scores() - self._selection_penalties[:, None]).argmax(axis=0)

    def estimate_gain(self, baseline: Evaluation) -> dict[str, Estimate]:
        """For each fold, select a trial without it, and credit that trial only with its gain on the fold.

        AP on a fifth of the images is not the AP of all, so a fold's gain is its jackknife pseudo-value: the trial's
        gain on all images, minus how much better it scores without that fold than without the others.
        """
        validator = self._validator
        objective, resamples, fold_count = validator.objective, validator.resamples, len(validator.resamples) - 1
        configs = [self._trials[row].config for row in self._select_rows()[1:]]
        before, bootstrap_before = (
            objective.compute_metrics(baseline, resamples),
            self._compute_bootstrap_metrics(baseline),
        )
        after = {config: objective.compute_metrics(self._get_out_of_fold(config), resamples) for config in set(configs)}
        estimates = {}
        for name in ESTIMATED_METRICS:
            gains = np.array([after[config][name] - before[name] for config in configs])
            optimism = (fold_count - 1) * np.mean(gains[:, 1:].diagonal() - gains[:, 1:].mean(axis=1))
            value = (gains[:, 0].mean() - optimism) * objective.get_sign(name)
            variances = [
                np.var(self._get_bootstrap_metrics(config)[name] - bootstrap_before[name]) for config in configs
            ]
            variance = (np.mean(variances) + gains[:, 0].var()) * STATISTICS.interval_inflation**2
            estimates[name] = Estimate.from_variance(value, variance, validator.capture.count_groups())
        return estimates

    def tune_class_ious(self, config: TrialConfig) -> TrialConfig:
        """Give a class its own `iou` in the first step where that clearly improves its AP, and the objective too."""
        if (
            not config.recipe.steps or config.recipe.has_pretrained_step
        ):  # such a step ranks the duplicates of each class
            return config
        validator, (first_step, *other_steps) = self._validator, config.recipe.steps
        iou = getattr(first_step, "iou", None) if "iou" in first_step.model_fields_set else None
        is_frequent = validator.resamples.effective_counts[0] >= STATISTICS.class_iou_min_count
        if not isinstance(iou, float) or iou <= 0.2 or len(is_frequent) < 2 or not is_frequent.any():
            return config

        def replace_iou(value: object) -> TrialConfig:
            steps = [first_step.model_copy(update={"iou": value}), *other_steps]
            return TrialConfig(config.recipe.replace(steps=steps), config.view_indices)

        def compute_class_ap(result: CrossValidationResult) -> np.ndarray:
            return compute_average_precision(result.all_matches, self._bootstrap).mean(axis=2)

        class_map, reference = ClassMap(validator.capture.names), compute_class_ap(self.get_result(config))
        per_class: dict[str, float] = {}
        for value in (round(iou - 0.15, 4), round(min(iou + 0.1, 0.95), 4)):
            gains = compute_class_ap(validator.evaluate_trial(replace_iou(value))) - reference
            min_gains = STATISTICS.class_iou_deviations * gains.std(axis=0) + STATISTICS.class_iou_min_gain
            class_ids = (is_frequent & (gains.mean(axis=0) > min_gains)).nonzero()[0]
            per_class |= dict.fromkeys(map(class_map.get_key, class_ids), value)
        refined = replace_iou({"default": iou, **per_class})
        if per_class and self.get_result(refined).selection_scores[0] > self.get_result(config).selection_scores[0]:
            return refined
        return config
