"""Which trials a study runs, and when it stops."""

from pathlib import Path

import optuna
import pytest
from helpers.synthetic_study import run_synthetic_study

from yolo_postopt import PostoptError
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.report.console import describe_data
from yolo_postopt.study.search.sampling import BoundedHistory, list_finished_trials


def test_search_is_deterministic_for_a_seed():
    first, repeated, other = (run_synthetic_study(seed=seed, trials=30) for seed in (1, 1, 2))
    assert first.recipe == repeated.recipe
    assert [trial.parameters for trial in first.trials] == [trial.parameters for trial in repeated.trials]
    assert [trial.parameters for trial in first.trials] != [trial.parameters for trial in other.trials]


def test_grid_sampler_runs_each_point_of_space_file_once():
    Path("space.yaml").write_bytes(
        b"\xef\xbb\xbfNMS: {iou: [0.4, '5e-1'], overlap: iou}\r\n"
        b"soft_nms:\r\n  sigma: {low: 0.1, high: 0.3, step: 0.1}\r\n"
    )
    trials = run_synthetic_study(sampler="grid", space="space.yaml", trials=20).trials[1:]
    points = [tuple(trial.parameters.values()) for trial in trials]
    assert sorted(points) == [
        ("nms", 0.4, "iou"),
        ("nms", 0.5, "iou"),
        *(("soft-nms", sigma) for sigma in (0.1, 0.2, 0.3)),
    ]


def test_methods_option_restricts_search():
    trials = run_synthetic_study(methods="wbf,vote", sampler="random", trials=20).trials[1:]
    assert {trial.method for trial in trials} == {"wbf", "wbf + vote"}


def test_max_ms_excludes_slower_recipes(monkeypatch):
    monkeypatch.setattr(Replay, "measure_milliseconds", lambda self, recipe: float(len(recipe.steps)))
    assert len(run_synthetic_study(max_ms=1.5, trials=20).recipe.steps) == 1
    with pytest.raises(PostoptError, match="max_ms"):
        run_synthetic_study(max_ms=0.5, trials=20)


def test_keyboard_interrupt_keeps_finished_trials():
    def interrupt_at_wbf(trial):
        if trial.parameters["method"] == "wbf":
            raise KeyboardInterrupt

    results = run_synthetic_study(on_trial=interrupt_at_wbf, trials=300).results.to_dict()
    assert (results["interrupted"], results["verdict"]) == (True, "gain")
    assert results["trials"] < 20


def test_default_search_stops_early_with_the_recipe_of_a_full_one():
    default, full = (run_synthetic_study(trials=trials, methods="nms,refine") for trials in (None, 100))
    assert (default.results.is_stopped_early, full.results.is_stopped_early) == (True, False)
    assert len(default.trials) < len(full.trials) == 100
    assert default.recipe.steps == full.recipe.steps
    assert f"stopped after {len(default.trials)} trials" in " ".join(describe_data(default.results))


def test_default_search_continues_while_a_searched_trial_leads():
    Path("space.yaml").write_text("nms: {iou: [0.4, 0.99], overlap: iou}")  # 0.99 is nearer to the initial value
    outcome = run_synthetic_study(trials=None, space="space.yaml", objective="f1")
    assert (len(outcome.trials), outcome.results.is_stopped_early, outcome.recipe.steps[0].iou) == (300, False, 0.4)


def test_bounded_history_keeps_best_and_recent_trials():
    study = optuna.create_study(direction="maximize")
    distributions = {"x": optuna.distributions.IntDistribution(0, 999)}
    for x in range(1_000):
        study.add_trial(optuna.trial.create_trial(params={"x": x}, distributions=distributions, value=-abs(x - 500)))
    history = [trial.params["x"] for trial in list_finished_trials(BoundedHistory(study).ask().study)]
    assert len(history) < 100
    assert {500, 999} <= set(history)
