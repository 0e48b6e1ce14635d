"""The record of a trial: its user attributes in Optuna. The keys are part of the stored format."""

import json
import time
from functools import cached_property
from importlib.metadata import version
from typing import Any

import numpy as np
from optuna.trial import FrozenTrial

from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.study.evaluator import INFEASIBLE_SCORE, Evaluator, TrialConfig
from yolo_postopt.study.search.trials import Trial
from yolo_postopt.study.spaces.step_space import Point
from yolo_postopt.study.spaces.view_space import ViewSearchSpace
from yolo_postopt.utils.files import compute_fingerprint

Record = dict[str, Any]  # JSON values only, so that any Optuna storage can hold it
_DISALLOWED_VALUE = 3 * INFEASIBLE_SCORE


def compute_trial_key(config: TrialConfig) -> str:
    """Return the text that identifies a trial in a stored study. It must never change for a released step."""
    return f"{config.view_indices} {[view.weight for view in config.recipe.views]} {config.recipe.steps!r}"


def get_view_scores(record: Record) -> list[float]:
    """Return per resample what ranks trials that differ in their views only."""
    key = "view_merit" if "view_merit" in record else "merit"
    return record[key]


def get_optuna_value(record: Record) -> float:
    """Return the value that the sampler maximizes."""
    return record["merit"][0] if record["allowed"] else _DISALLOWED_VALUE


class TrialRecorder:
    """Evaluates trials into records, and loads trials from records. Each configuration is evaluated only once.

    Attributes:
        min_milliseconds: The shortest post-processing time that this process has measured for `max_ms`.
    """

    def __init__(self, evaluator: Evaluator, view_space: ViewSearchSpace, max_ms: float | None) -> None:
        self._evaluator = evaluator
        self._view_space = view_space
        self._max_ms = max_ms
        self._records: dict[str, Record] = {}
        self.min_milliseconds = np.inf

    @cached_property
    def _scoring_fingerprint(self) -> str:
        """What the scores of a trial depend on besides the study's settings: the releases, and the precision."""
        parts = version("yolo-postopt"), *self._evaluator.get_scoring_method(), self._view_space.template.to_dict()
        return compute_fingerprint([json.dumps(parts, sort_keys=True).encode()])

    def create_record(self, config: TrialConfig, parameters: Point, *, is_predefined: bool) -> Record:
        """Evaluate the trial that `parameters` describe."""
        key = compute_trial_key(config)
        start = time.perf_counter()
        if key not in self._records:
            self._records[key] = self._evaluate_config(config, key)
        seconds = time.perf_counter() - start
        return self._records[key] | {"parameters": parameters, "usual": is_predefined, "seconds": seconds}

    def get_comparable_record(self, trial: FrozenTrial) -> Record:
        """Return a trial's record, scored again if it was scored in another way. The storage keeps its own."""
        record = trial.user_attrs
        if record.get("scoring") == self._scoring_fingerprint:
            return record
        return self.create_record(self._load_config(record), record["parameters"], is_predefined=record["usual"])

    def load_trial(self, trial: FrozenTrial) -> Trial:
        record = self.get_comparable_record(trial)
        return Trial(
            number=trial.number,
            config=self._load_config(record),
            parameters=record["parameters"],
            metrics=record["metrics"],
            selection_scores=np.array(record["merit"]),
            double_label_penalties=np.array(record["double_label_price"]),
            view_scores=np.array(get_view_scores(record)),
            is_allowed=record["allowed"],
            is_predefined=record["usual"],
            seconds=record["seconds"],
        )

    def _evaluate_config(self, config: TrialConfig, key: str) -> Record:
        """Return the entries of a record that depend on `config` alone."""
        scores = self._evaluator.evaluate_trial(config)
        record = {
            "key": key,
            "scoring": self._scoring_fingerprint,
            "recipe": {
                "steps": config.recipe.to_dict()["steps"],
                "weights": self._view_space.get_weights(config.recipe, config.view_indices),
                "sources": list(config.view_indices),
            },
            "metrics": {name: float(scores.metrics[name][0]) for name in self._evaluator.recorded_metrics},
            "merit": scores.selection_scores.tolist(),
            "double_label_price": scores.double_label_penalties.tolist(),
            "allowed": self._view_space.is_allowed(config.view_indices) and self._satisfies_max_ms(config),
        }
        if self._evaluator.objective.ranks_views_by_map:
            view_scores = scores.weighted_map - STATISTICS.min_pass_gain * len(config.view_indices)
            record["view_merit"] = view_scores.tolist()
        return record

    def _satisfies_max_ms(self, config: TrialConfig) -> bool:
        if self._max_ms is None:
            return True
        milliseconds = self._evaluator.measure_milliseconds(config)
        self.min_milliseconds = min(self.min_milliseconds, milliseconds)
        return milliseconds <= self._max_ms

    def _load_config(self, record: Record) -> TrialConfig:
        stored = record["recipe"]
        steps = Recipe(steps=stored["steps"]).steps
        view_indices = tuple(stored["sources"])
        return TrialConfig(self._view_space.create_recipe(steps, view_indices, stored["weights"]), view_indices)
