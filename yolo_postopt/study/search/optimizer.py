"""The Optuna search: the baseline first, then the views, then the steps."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import repeat
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.steps.base import Domain, Range
from yolo_postopt.structures.model_spec import DEFAULT_IOU
from yolo_postopt.study.config import TuningConfig
from yolo_postopt.study.cross_validation import INFEASIBLE_SCORE, CrossValidator, TrialConfig
from yolo_postopt.study.search.sampling import BoundedHistory, list_finished_trials
from yolo_postopt.study.search.step_space import Point, Suggest, enumerate_grid, find_nearest_value
from yolo_postopt.study.search.storage import get_stored_settings
from yolo_postopt.study.search.view_space import ViewSearchSpace
from yolo_postopt.utils.files import compute_fingerprint

_RECORDED_METRICS = ("objective", "map", "map50", "f1", "precision", "recall", "duplicates", "double_labels")
_DISALLOWED_VALUE = 3 * INFEASIBLE_SCORE
# A trial's user attributes in Optuna. Their keys are part of the stored format.
_Record = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """A finished trial.

    Attributes:
        selection_scores, double_label_penalties: As in `CrossValidationResult`.
        view_scores: Per resample, what ranks trials that differ in their views only.
        is_allowed: Whether it satisfies `max_ms` and uses only eligible views.
        is_predefined: Whether its steps were chosen before any data was seen.
    """

    number: int
    config: TrialConfig
    parameters: Point
    metrics: dict[str, float]
    selection_scores: np.ndarray
    double_label_penalties: np.ndarray
    view_scores: np.ndarray
    is_allowed: bool
    is_predefined: bool
    seconds: float

    @property
    def method(self) -> str:
        """Such as `nms + vote`."""
        optional_methods = [name for name, value in self.parameters.items() if value is True and "." not in name]
        return " + ".join([self.parameters["method"], *optional_methods])


class Search:
    """Adds trials to an Optuna study, which other processes may share, until it has `config.max_trials`."""

    def __init__(
        self,
        validator: CrossValidator,
        view_space: ViewSearchSpace,
        config: TuningConfig,
        study: optuna.Study,
        on_trial: Callable[[Trial], None],
    ) -> None:
        self._validator, self._view_space, self._config, self._study = validator, view_space, config, study
        self._space, self._on_trial = config.create_search_space(get_stored_settings(study)), on_trial
        if not (config.methods or config.space):
            # A moved box does not improve the mask that is scored, and an export's client would crop the mask with it.
            # Before a pretrained step, moving the boxes adds nothing.
            # A suppressor that moves boxes must read every candidate in turn, which is slow in a graph.
            has_pretrained_step = any(method.step_type.is_pretrained for method in self._space.optional_methods)
            has_one_pass = view_space.max_passes == 1
            self._space.remove_box_moving_methods(
                optional=has_pretrained_step or (has_one_pass and view_space.has_masks),
                suppressors=has_one_pass and config.format is not None,
            )
        self._predefined_points = self._space.list_predefined_points()
        self._records: dict[str, _Record] = {}
        self._scoring = _compute_scoring_fingerprint(validator.capture, view_space.template)
        self._history = BoundedHistory(study)
        self.is_interrupted = self.is_stopped_early = False
        self.grid_size: int | None = None
        self.min_milliseconds = np.inf  # of the trials that this process has timed for `max_ms`

    def run(self) -> list[Trial]:
        """Search until done or until Ctrl-C, and return the trials."""
        try:
            self._run_baseline()
            view_indices = self._select_views()
            for point in self._generate_points(view_indices):
                self.is_stopped_early = point is None and self._should_stop_search()
                if self._is_done() or self.is_stopped_early:
                    break
                self._run_sampled(view_indices) if point is None else self._run_point(point, view_indices)
        except KeyboardInterrupt:
            if not self._list_finished():
                raise
            self.is_interrupted = True
        # Every process of a shared study selects among the same trials: the first to finish.
        trials = sorted(self._list_finished(), key=lambda trial: (trial.datetime_complete, trial.number))
        return list(map(self._load_trial, sorted(trials[: self._config.max_trials], key=lambda trial: trial.number)))

    def _list_finished(self) -> list[FrozenTrial]:
        return list_finished_trials(self._study)

    def _is_done(self) -> bool:
        return len(self._list_finished()) >= self._config.max_trials

    def _should_stop_search(self) -> bool:
        """Whether a search of the default length may stop, because no searched trial is close to being selected.

        One is selected if it leads the predefined trials by `selection_bias_deviations` standard errors. Here the error
        is the jackknife's over the folds. Under constraints a score also encodes infeasibility, and has no such error.
        """
        config = self._config
        if config.trials or config.storage or self._validator.objective.constraints or self._is_done():
            return False
        records = [trial.user_attrs for trial in self._list_finished() if trial.user_attrs["allowed"]]
        scores, penalties, is_predefined = (
            np.array([record[key] for record in records]) for key in ("merit", "double_label_price", "usual")
        )
        if not is_predefined.any() or (~is_predefined).sum() < STATISTICS.min_searched_trials:
            return False
        scores = remove_double_label_credit(scores, penalties, is_predefined)
        searched, predefined = (rows[rows[:, 0].argmax()] for rows in (scores[~is_predefined], scores[is_predefined]))
        lead, *fold_leads = searched - predefined
        standard_error = np.sqrt((len(fold_leads) - 1) * np.var(fold_leads))
        return bool(lead <= STATISTICS.futility_deviations * standard_error)

    def _select_views(self) -> tuple[int, ...]:
        """Greedily add the view that helps most, under the first predefined recipe."""
        view_space = self._view_space
        if view_space.fixed_view_indices is not None:
            return view_space.fixed_view_indices
        selected: tuple[int, ...] = ()
        best_scores = {}
        while len(selected) < view_space.max_passes:
            scores = {
                view_indices: _get_view_scores(self._run_point(self._predefined_points[0], view_indices))[0]
                for view_indices in view_space.list_extensions(selected)
                if not self._is_done()
            }
            if not scores:
                break
            selected = max(scores, key=scores.__getitem__)
            best_scores[selected] = scores[selected]
        return max(best_scores, key=best_scores.__getitem__, default=view_space.eligible_view_indices[:1])

    def _generate_points(self, view_indices: tuple[int, ...]) -> Iterator[Point | None]:
        """Yield the fixed points, then None for each point that the sampler is to propose."""
        if self._config.sampler == "grid":
            points = list(enumerate_grid(partial(self._suggest_parameters, view_indices=view_indices)))
            self.grid_size = len(points)
            order = np.random.default_rng(self._config.seed).permutation(len(points))  # unbiased if it is cut short
            yield from (points[index] for index in order)
        else:
            yield from self._predefined_points + self._space.list_suppressor_points()
            yield from repeat(None, self._config.max_trials)

    def _suggest_parameters(self, suggest: Suggest, view_indices: tuple[int, ...]) -> tuple[Any, dict[str, float]]:
        """Return a trial's steps and member weights."""
        is_single_class = len(self._validator.capture.names) == 1 or self._view_space.template.input_config.single_cls
        steps = self._space.suggest_steps(suggest, len(view_indices), is_single_class=is_single_class)
        members = list(dict.fromkeys(map(self._view_space.get_member, view_indices)))
        return steps, self._space.suggest_weights(suggest, members)

    def _suggest_config(self, suggest: Suggest, view_indices: tuple[int, ...]) -> TrialConfig:
        steps, weights = self._suggest_parameters(suggest, view_indices)
        return TrialConfig(self._view_space.create_recipe(steps, view_indices, weights), view_indices)

    def _run_baseline(self) -> None:
        baseline = self._view_space.create_baseline()
        config = TrialConfig(self._view_space.create_recipe(baseline.steps, BASELINE_VIEW_INDICES, {}))
        predict_iou = baseline.input_config.predict_iou
        parameters = {"method": "nms", "nms.iou": DEFAULT_IOU if predict_iou is None else predict_iou}
        self._run_fixed(config, parameters, {}, is_predefined=True)

    def _run_point(self, point: Point, view_indices: tuple[int, ...]) -> _Record:
        """Run the search space's nearest recipe to `point`."""
        parameters, distributions = {}, {}

        def suggest(name: str, domain: Domain) -> Any:
            distributions[name] = _to_distribution(domain)
            parameters[name] = find_nearest_value(domain, point.get(name))
            return parameters[name]

        config = self._suggest_config(suggest, view_indices)
        return self._run_fixed(config, parameters, distributions, is_predefined=point in self._predefined_points)

    def _run_fixed(
        self, config: TrialConfig, parameters: Point, distributions: dict[str, Any], *, is_predefined: bool
    ) -> _Record:
        """Evaluate a fixed trial unless the study has it. `add_trial` takes a third of the time of `enqueue_trial`."""
        key = compute_trial_key(config)
        for trial in self._list_finished():
            if trial.user_attrs["key"] == key:
                return self._get_comparable_record(trial)
        record = self._evaluate(config, parameters, is_predefined=is_predefined)
        self._add_trial(record, {name: parameters[name] for name in distributions}, distributions)
        return record

    def _add_trial(self, record: _Record, sampled: Point, distributions: dict[str, Any]) -> None:
        trial = optuna.trial.create_trial(
            params=sampled, distributions=distributions, value=_get_value(record), user_attrs=record
        )
        self._study.add_trial(trial)
        self._on_trial(self._load_trial(trial))

    def _run_sampled(self, view_indices: tuple[int, ...]) -> None:
        trial, parameters = self._history.ask(), {}

        def suggest(name: str, domain: Domain) -> Any:
            if isinstance(domain, Range):
                distribution = _to_distribution(domain)
                value = trial.suggest_float(name, distribution.low, distribution.high, step=distribution.step)
                parameters[name] = find_nearest_value(domain, value)
            else:
                parameters[name] = trial.suggest_categorical(name, domain)
            return parameters[name]

        record = self._evaluate(self._suggest_config(suggest, view_indices), parameters, is_predefined=False)
        self._history.tell(trial, _get_value(record))
        self._add_trial(record, trial.params, trial.distributions)

    def _evaluate(self, config: TrialConfig, parameters: Point, *, is_predefined: bool) -> _Record:
        """Return a trial's record, in JSON values so that any Optuna storage can hold it."""
        key, start = compute_trial_key(config), time.perf_counter()
        if key not in self._records:
            result, is_allowed = (
                self._validator.evaluate_trial(config),
                self._view_space.is_allowed(config.view_indices),
            )
            if self._config.max_ms is not None and is_allowed:
                fitted = config.recipe.replace(steps=[step.simulate_fit() for step in config.recipe.steps])
                milliseconds = self._validator.get_replay(config.view_indices).measure_milliseconds(fitted)
                self.min_milliseconds = min(self.min_milliseconds, milliseconds)
                is_allowed = milliseconds <= self._config.max_ms
            self._records[key] = {
                "key": key,
                "scoring": self._scoring,
                "recipe": {
                    "steps": config.recipe.to_dict()["steps"],
                    "weights": self._view_space.get_weights(config.recipe, config.view_indices),
                    "sources": list(config.view_indices),
                },
                "metrics": {name: float(result.metrics[name][0]) for name in _RECORDED_METRICS},
                "merit": result.selection_scores.tolist(),
                "double_label_price": result.double_label_penalties.tolist(),
                "allowed": is_allowed,
            }
            if self._validator.objective.ranks_views_by_map:
                view_scores = result.weighted_map - STATISTICS.min_pass_gain * len(config.view_indices)
                self._records[key]["view_merit"] = view_scores.tolist()
        seconds = time.perf_counter() - start
        return self._records[key] | {"parameters": parameters, "usual": is_predefined, "seconds": seconds}

    def _load_config(self, record: _Record) -> TrialConfig:
        stored = record["recipe"]
        view_indices = tuple(stored["sources"])
        recipe = self._view_space.create_recipe(Recipe(steps=stored["steps"]).steps, view_indices, stored["weights"])
        return TrialConfig(recipe, view_indices)

    def _get_comparable_record(self, trial: FrozenTrial) -> _Record:
        """Return a trial's record, scored again if it was scored in another way. The storage keeps its own."""
        record = trial.user_attrs
        if record.get("scoring") == self._scoring:
            return record
        return self._evaluate(self._load_config(record), record["parameters"], is_predefined=record["usual"])

    def _load_trial(self, trial: FrozenTrial) -> Trial:
        record = self._get_comparable_record(trial)
        return Trial(
            number=trial.number,
            config=self._load_config(record),
            parameters=record["parameters"],
            metrics=record["metrics"],
            selection_scores=np.array(record["merit"]),
            double_label_penalties=np.array(record["double_label_price"]),
            view_scores=np.array(_get_view_scores(record)),
            is_allowed=record["allowed"],
            is_predefined=record["usual"],
            seconds=record["seconds"],
        )


def list_view_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that compare the views: those with the first predefined steps after the baseline."""
    method = next((trial.method for trial in trials if trial.number), None)
    return [trial for trial in trials if trial.is_predefined and trial.method == method]


def remove_double_label_credit(scores: np.ndarray, penalties: np.ndarray, is_predefined: np.ndarray) -> np.ndarray:
    """Return `scores`, by trial and resample, with no credit to a searched trial for fewer double labels.

    The search would achieve that by suppressing the weaker of two similar classes.
    """
    if not is_predefined.any():
        return scores
    best_rows = np.where(is_predefined[:, None], scores, -np.inf).argmax(axis=0)
    reference = penalties[best_rows, np.arange(penalties.shape[1])]
    return scores - (reference - penalties).clip(0) * ~is_predefined[:, None]


def compute_trial_key(config: TrialConfig) -> str:
    """Return the text that identifies a trial in a stored study. It must never change for a released step."""
    return f"{config.view_indices} {[view.weight for view in config.recipe.views]} {config.recipe.steps!r}"


def _compute_scoring_fingerprint(capture: Capture, template: Recipe) -> str:
    """Return what the scores of a trial depend on besides the study's settings: the releases, and the precision."""
    parts = version("yolo-postopt"), capture.ap_integration, type(capture.protocol).__name__, template.to_dict()
    return compute_fingerprint([json.dumps(parts, sort_keys=True).encode()])


def _get_view_scores(record: Mapping[str, Any]) -> list[float]:
    return record.get("view_merit", record["merit"])


def _get_value(record: Mapping[str, Any]) -> float:
    return record["merit"][0] if record["allowed"] else _DISALLOWED_VALUE


def _to_distribution(domain: Domain) -> Any:
    if isinstance(domain, Range):
        return optuna.distributions.FloatDistribution(
            domain.low, find_nearest_value(domain, domain.high), step=domain.step
        )
    return optuna.distributions.CategoricalDistribution(domain)
