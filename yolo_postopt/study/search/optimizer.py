"""The Optuna search: the baseline first, then the views, then the steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.steps.base import Domain, Range, Step
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.estimators.base import get_step_tags
from yolo_postopt.study.evaluator import Evaluator, TrialConfig
from yolo_postopt.study.search.records import (
    Record,
    TrialRecorder,
    compute_trial_key,
    get_optuna_value,
    get_view_scores,
)
from yolo_postopt.study.search.sampling import BoundedHistory, list_finished_trials
from yolo_postopt.study.search.storage import get_stored_settings
from yolo_postopt.study.search.trials import Trial, remove_double_label_credit
from yolo_postopt.study.spaces.step_space import Point, SearchSpace, Suggest, enumerate_grid, find_nearest_value
from yolo_postopt.study.spaces.view_space import ViewSearchSpace
from yolo_postopt.utils.errors import PostoptError

TrialCallback = Callable[[Trial], None]


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """The finished trials in order of their numbers, and how the search ended.

    Attributes:
        is_interrupted: Whether Ctrl-C ended it.
        is_stopped_early: Whether it ended because no searched trial came close to being selected.
        grid_size: The number of points of the grid; None unless the grid sampler has enumerated them.
    """

    trials: Sequence[Trial]
    is_interrupted: bool
    is_stopped_early: bool
    grid_size: int | None


class Search:
    """Adds trials to an Optuna study, which other processes may share, until it has `config.max_trials`."""

    def __init__(
        self,
        *,
        evaluator: Evaluator,
        view_space: ViewSearchSpace,
        config: TuningConfig,
        optuna_study: optuna.Study,
        on_trial: TrialCallback | None = None,
    ) -> None:
        self._evaluator = evaluator
        self._view_space = view_space
        self._config = config
        self._optuna_study = optuna_study
        self._on_trial = on_trial
        self._recorder = TrialRecorder(evaluator, view_space, config.max_ms)
        self._history = BoundedHistory(optuna_study)
        self._is_stopped_early = False
        self._grid_size: int | None = None

    @cached_property
    def _step_space(self) -> SearchSpace:
        """The methods to try. Unless the user has named them, those that cannot pay off in this study are removed."""
        config = self._config
        space = config.create_search_space(get_stored_settings(self._optuna_study))
        if config.methods or config.space:
            return space
        has_one_pass = self._view_space.max_passes == 1
        corrects_boxes = any(get_step_tags(method.step_type).corrects_boxes for method in space.optional_methods)
        # Before a step that corrects boxes, moving the boxes adds nothing.
        # A moved box does not improve the mask that is scored, and an export's client would crop the mask with it.
        # A suppressor that moves boxes must read every candidate in turn, which is slow in a graph.
        space.remove_box_moving_methods(
            optional=corrects_boxes or (has_one_pass and self._view_space.has_masks),
            suppressors=has_one_pass and config.format is not None,
        )
        return space

    @cached_property
    def _predefined_points(self) -> list[Point]:
        return self._step_space.list_predefined_points()

    def run(self) -> SearchResult:
        """Search until done or until Ctrl-C. Raise `PostoptError` if no trial is allowed."""
        is_interrupted = False
        try:
            self._run_baseline()
            self._search_steps(self._select_views())
        except KeyboardInterrupt:
            if not self._list_finished():
                raise
            is_interrupted = True
        trials = self._load_trials()
        self._validate_any_allowed(trials)
        return SearchResult(
            trials=trials,
            is_interrupted=is_interrupted,
            is_stopped_early=self._is_stopped_early,
            grid_size=self._grid_size,
        )

    def _list_finished(self) -> list[FrozenTrial]:
        return list_finished_trials(self._optuna_study)

    def _is_done(self) -> bool:
        return len(self._list_finished()) >= self._config.max_trials

    def _load_trials(self) -> list[Trial]:
        """Return the first `max_trials` to finish, so that every process of a shared study selects among the same."""
        finished = sorted(self._list_finished(), key=lambda trial: (trial.datetime_complete, trial.number))
        counted = sorted(finished[: self._config.max_trials], key=lambda trial: trial.number)
        return [self._recorder.load_trial(trial) for trial in counted]

    def _validate_any_allowed(self, trials: Sequence[Trial]) -> None:
        if any(trial.is_allowed for trial in trials):
            return
        if np.isfinite(self._recorder.min_milliseconds):
            raise PostoptError(
                f"no trial satisfies max_ms={self._config.max_ms:g}; the fastest of {len(trials)} took "
                f"{self._recorder.min_milliseconds:.2g} ms per image"
            )
        raise PostoptError(
            f"none of the {len(trials)} trials satisfies pad= and max_ms= and uses all files; raise trials="
        )

    def _select_views(self) -> tuple[int, ...]:
        """Greedily add the view that helps most, under the first predefined recipe."""
        view_space = self._view_space
        if view_space.fixed_view_indices is not None:
            return view_space.fixed_view_indices
        selected: tuple[int, ...] = ()
        best_scores = {}
        while len(selected) < view_space.max_passes:
            scores = {}
            for view_indices in view_space.list_extensions(selected):
                if not self._is_done():
                    record = self._run_point(self._predefined_points[0], view_indices)
                    scores[view_indices] = get_view_scores(record)[0]
            if not scores:
                break
            selected = max(scores, key=scores.__getitem__)
            best_scores[selected] = scores[selected]
        return max(best_scores, key=best_scores.__getitem__, default=view_space.eligible_view_indices[:1])

    def _search_steps(self, view_indices: tuple[int, ...]) -> None:
        """Run the points of the grid, or else the fixed points and then the sampler's proposals."""
        if self._config.sampler == "grid":
            self._run_points(self._list_grid_points(view_indices), view_indices)
            return
        self._run_points(self._predefined_points + self._step_space.list_suppressor_points(), view_indices)
        for _ in range(self._config.max_trials):
            if self._is_done():
                return
            if self._should_stop_search():
                self._is_stopped_early = True
                return
            self._run_sampled(view_indices)

    def _list_grid_points(self, view_indices: tuple[int, ...]) -> list[Point]:
        """Return the points in random order, so that a search that is cut short is unbiased."""
        points = list(enumerate_grid(partial(self._suggest_parameters, view_indices=view_indices)))
        self._grid_size = len(points)
        order = np.random.default_rng(self._config.seed).permutation(len(points))
        return [points[index] for index in order]

    def _should_stop_search(self) -> bool:
        """Whether a search of the default length may stop, because no searched trial is close to being selected.

        One is selected if it leads the predefined trials by `selection_bias_deviations` standard errors. Here the error
        is the jackknife's over the folds. Under constraints a score also encodes infeasibility, and has no such error.
        """
        if self._config.trials or self._config.storage or self._evaluator.objective.constraints:
            return False
        records = [trial.user_attrs for trial in self._list_finished() if trial.user_attrs["allowed"]]
        is_predefined = np.array([record["usual"] for record in records])
        if not is_predefined.any() or (~is_predefined).sum() < STATISTICS.min_searched_trials:
            return False
        scores = np.array([record["merit"] for record in records])
        penalties = np.array([record["double_label_price"] for record in records])
        scores = remove_double_label_credit(scores, penalties, is_predefined)
        lead, *fold_leads = _get_best_row(scores[~is_predefined]) - _get_best_row(scores[is_predefined])
        standard_error = np.sqrt((len(fold_leads) - 1) * np.var(fold_leads))
        return bool(lead <= STATISTICS.futility_deviations * standard_error)

    def _suggest_parameters(
        self, suggest: Suggest, view_indices: tuple[int, ...]
    ) -> tuple[list[Step], dict[str, float]]:
        """Return a trial's steps and member weights."""
        is_single_class = self._evaluator.count_classes() == 1 or self._view_space.template.input_config.single_cls
        steps = self._step_space.suggest_steps(suggest, len(view_indices), is_single_class=is_single_class)
        members = list(dict.fromkeys(map(self._view_space.get_member, view_indices)))
        return steps, self._step_space.suggest_weights(suggest, members)

    def _suggest_config(self, suggest: Suggest, view_indices: tuple[int, ...]) -> TrialConfig:
        steps, weights = self._suggest_parameters(suggest, view_indices)
        return TrialConfig(self._view_space.create_recipe(steps, view_indices, weights), view_indices)

    def _run_baseline(self) -> None:
        steps = self._view_space.create_baseline().steps
        config = TrialConfig(self._view_space.create_recipe(steps, BASELINE_VIEW_INDICES, {}))
        self._run_fixed(config, self._view_space.get_baseline_parameters(), distributions={}, is_predefined=True)

    def _run_points(self, points: Sequence[Point], view_indices: tuple[int, ...]) -> None:
        for point in points:
            if self._is_done():
                return
            self._run_point(point, view_indices)

    def _run_point(self, point: Point, view_indices: tuple[int, ...]) -> Record:
        """Run the search space's nearest recipe to `point`."""
        parameters = {}
        distributions = {}

        def suggest(name: str, domain: Domain) -> Any:
            distributions[name] = _to_distribution(domain)
            parameters[name] = find_nearest_value(domain, point.get(name))
            return parameters[name]

        config = self._suggest_config(suggest, view_indices)
        is_predefined = point in self._predefined_points
        return self._run_fixed(config, parameters, distributions=distributions, is_predefined=is_predefined)

    def _run_fixed(
        self, config: TrialConfig, parameters: Point, *, distributions: dict[str, Any], is_predefined: bool
    ) -> Record:
        """Evaluate a fixed trial unless the study has it. `add_trial` takes a third of the time of `enqueue_trial`."""
        key = compute_trial_key(config)
        for trial in self._list_finished():
            if trial.user_attrs["key"] == key:
                return self._recorder.get_comparable_record(trial)
        record = self._recorder.create_record(config, parameters, is_predefined=is_predefined)
        self._add_trial(record, {name: parameters[name] for name in distributions}, distributions)
        return record

    def _run_sampled(self, view_indices: tuple[int, ...]) -> None:
        trial = self._history.ask()
        parameters = {}

        def suggest(name: str, domain: Domain) -> Any:
            if isinstance(domain, Range):
                distribution = _to_distribution(domain)
                value = trial.suggest_float(name, distribution.low, distribution.high, step=distribution.step)
                parameters[name] = find_nearest_value(domain, value)
            else:
                parameters[name] = trial.suggest_categorical(name, domain)
            return parameters[name]

        config = self._suggest_config(suggest, view_indices)
        record = self._recorder.create_record(config, parameters, is_predefined=False)
        self._history.tell(trial, get_optuna_value(record))
        self._add_trial(record, trial.params, trial.distributions)

    def _add_trial(self, record: Record, sampled_parameters: Point, distributions: dict[str, Any]) -> None:
        trial = optuna.trial.create_trial(
            params=sampled_parameters, distributions=distributions, value=get_optuna_value(record), user_attrs=record
        )
        self._optuna_study.add_trial(trial)
        if self._on_trial:
            self._on_trial(self._recorder.load_trial(trial))


def _get_best_row(scores: np.ndarray) -> np.ndarray:
    """Return the scores, by resample, of the trial that is best on all data."""
    return scores[scores[:, 0].argmax()]


def _to_distribution(domain: Domain) -> Any:
    if isinstance(domain, Range):
        high = find_nearest_value(domain, domain.high)
        return optuna.distributions.FloatDistribution(domain.low, high, step=domain.step)
    return optuna.distributions.CategoricalDistribution(domain)
