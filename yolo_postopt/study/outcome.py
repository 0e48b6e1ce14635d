"""A study from its capture to its finished recipe and figures."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import optuna

from yolo_postopt.errors import PostoptError
from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.matching import Matches
from yolo_postopt.evaluation.operating import Tally, calibration_error, passing
from yolo_postopt.evaluation.precision import Samples, average_precision, curve_metrics
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.recipe import Recipe
from yolo_postopt.recipe.fields import Classes
from yolo_postopt.recipe.pipeline import STOCK_CONF
from yolo_postopt.study import objectives, sharing
from yolo_postopt.study.groups import ensure_group_count
from yolo_postopt.study.holdout import evaluate_holdout
from yolo_postopt.study.judge import FOLDS, Entry, Judge, Result, capped, measure, result_of
from yolo_postopt.study.objectives import Floored, Objective
from yolo_postopt.study.options import Options
from yolo_postopt.study.pool import Pool
from yolo_postopt.study.search import Search, Trial
from yolo_postopt.study.selection import Selection
from yolo_postopt.study.support import ClassSupport
from yolo_postopt.study.thresholds import Prior
from yolo_postopt.study.verdict import Constraint, Evidence, conclude, describe_obstacle

RESULTS_VERSION = 1
MIN_IMAGES = FOLDS
# The search reads a random part of a larger capture; the thresholds and the figures come from all of it.
MAX_SEARCH_IMAGES = 2_000


@dataclass(frozen=True)
class Outcome:
    """`results` is what `results.json` holds. `before` and `after` are stock and the recipe on the whole capture."""

    recipe: Recipe
    sources: tuple[int, ...]
    results: dict[str, Any]
    trials: Sequence[Trial]
    objective: Objective
    capture: Capture
    pool: Pool
    before: Result
    after: Result


def check_size(images: int, labels: int, split: str) -> None:
    if not labels:
        raise PostoptError(f"split '{split}' has no labels, and a study needs them")
    if images < MIN_IMAGES:
        raise PostoptError(f"split '{split}' has {images} images, and a study needs at least {MIN_IMAGES}")


def figures(result: Result, capture: Capture, objective: Objective) -> dict[str, float]:
    metrics = measure(result, Samples.of(capture), objective)
    values = {name: float(column[0]) for name, column in metrics.items()}
    return values | {"calibration_error": calibration_error(result.curve)}


def run_study(
    capture: Capture,
    pool: Pool,
    options: Options,
    study: optuna.Study | None = None,
    progress: Callable[[Trial], None] = lambda trial: None,
    *,
    capture_holdout: Callable[[Sequence[int]], Capture] | None = None,
    training_image_count: int = 0,
) -> Outcome:
    """`capture_holdout(sources)` gives the holdout with those of the pool's views as its sources."""
    classes = Classes(capture.names)
    objective = objectives.build(options.objective, vars(options), classes)
    group_count = int(capture.get_group_ids().max()) + 1
    capture = ensure_group_count(capture, FOLDS)
    searched = _searched_part(capture, options.seed)
    support = ClassSupport.from_capture(searched)
    untuned = [] if pool.blank.settings.single_cls else support.untuned.nonzero()[0].tolist()
    pool = replace(pool, blank=pool.blank.changed(untuned_classes=list(map(classes.reference, untuned))))
    judge = Judge(searched, objective, pool.stock(), support, options.seed)
    search = Search(judge, pool, options, study or sharing.open_study(options, {}))
    trials = search.run(progress)
    selection = Selection(judge, trials, options.seed)

    stock, stock_unseen, stock_bound = pool.stock(), judge.stock, None
    reference = before = result_of(stock, capture, (0,))
    prior = Prior(support, Tally.of(before.shown, Samples.of(capture)))
    if isinstance(objective, Floored):  # stock at 0.25 may miss the floor, so it gets a threshold for it too
        deployed = Replay(capture, (0,), top_only=True, keep=False).matches(stock)
        stock, stock_bound = _with_thresholds(stock, deployed, capture, objective, prior)
        verdict = judge.verdict_on(Replay(judge.capture, (0,), top_only=True).matches(stock))
        stock_unseen = Result(judge.stock.curve, judge.unseen(verdict).shown)
        reference = result_of(stock, capture, (0,))
    gain, reference_metrics = selection.expected_gain(stock_unseen), figures(reference, capture, objective)

    entry = selection.best.entry if options.space or options.max_ms else selection.with_class_ious(selection.best.entry)
    recipe, sources = _fit_steps(entry, selection, judge), entry.sources
    curve = Replay(capture, sources, keep=False).matches(recipe)
    recipe, bound = _with_thresholds(recipe, curve, capture, objective, prior)
    after = Result(curve, passing(curve, recipe.bind(capture.names).thresholds))

    evidence = Evidence(
        objective.name, objective.sign, reference_metrics["objective"], gain["objective"], len(capture), group_count,
        training_image_count,
    )  # fmt: skip
    if isinstance(objective, Floored):
        assert objective.floor is not None and stock_bound is not None and bound is not None
        background_share = float(np.mean(np.diff(capture.counted_labels().offsets) == 0))
        constraint = Constraint(objective.floored, objective.floor, stock_bound, bound, background_share)
        evidence = replace(evidence, constraint=constraint)
    if capture_holdout:
        try:
            needed = list(dict.fromkeys([0, *sources]))
            holdout = ensure_group_count(capture_holdout(needed), FOLDS)
            held = {side: result_of(side, holdout, (0,)) for side in {pool.stock(), stock}}
            held_after = result_of(recipe, holdout, tuple(map(needed.index, sources)))
            evidence = replace(
                evidence, holdout=evaluate_holdout(holdout, held[stock], held_after, objective, options.seed)
            )
        except KeyboardInterrupt:  # as in the search, Ctrl-C keeps what there is
            evidence = replace(evidence, is_holdout_interrupted=True)
    conclusion = conclude(evidence)
    if conclusion.keeps_stock:
        recipe, sources, after, bound = stock, (0,), reference, stock_bound

    results: dict[str, Any] = {
        "version": RESULTS_VERSION,
        "objective": objective.name,
        "lower_is_better": objective.sign < 0,
        "verdict": conclusion.verdict,
        "conclusion": {
            "heading": conclusion.heading,
            "text": conclusion.text,
            "exit_status": conclusion.exit_status,
            "shows_gain": conclusion.verdict in ("gain", "uncertain") and not describe_obstacle(evidence),
        },
        "formula": "pycocotools" if capture.is_coco else "ultralytics",
        "images": len(capture),
        "groups": group_count,
        "training_images": training_image_count,
        "searched_images": len(judge.capture),
        "labels": len(capture.counted_labels()),
        "untuned_classes": [capture.names[class_id] for class_id in untuned],
        "trials": len(trials),
        "best_trial": 0 if conclusion.keeps_stock else selection.best.number,
        "interrupted": search.interrupted or evidence.is_holdout_interrupted,
        "baseline": figures(before, capture, objective) | {"objective": reference_metrics["objective"]},
        "tuned": figures(after, capture, objective),
        "expected_gain": {name: asdict(estimate) for name, estimate in gain.items()},
        "padding_gain": {"map": 0.0 if conclusion.keeps_stock else _padding_gain(selection, entry, pool)},
        "milliseconds": {
            "baseline": Replay(capture, (0,), top_only=True, keep=False).milliseconds(stock),
            "tuned": Replay(capture, sources, keep=False).milliseconds(recipe),
        },
    }
    if search.grid_size is not None:
        results["grid_size"] = search.grid_size
    if evidence.constraint:
        results["floor"] = {
            "metric": constraint.metric,
            "wanted": constraint.target,
            "bound": bound,
            "met": conclusion.verdict != "infeasible",
            "background_share": constraint.background_share,
            "baseline_conf": stock.conf,
            "baseline": reference_metrics,
        }
    if evidence.holdout:
        held_reference = figures(held[stock], holdout, objective)
        results["holdout"] = {
            "split": options.holdout,
            "baseline": figures(held[pool.stock()], holdout, objective) | {"objective": held_reference["objective"]},
            "tuned": held_reference if conclusion.keeps_stock else figures(held_after, holdout, objective),
            "gain": {name: asdict(estimate) for name, estimate in evidence.holdout.gain.items()},
            **({"floor_baseline": held_reference} if evidence.constraint else {}),
        }
    if pool.passes > 1 and not pool.all_together:
        results["passes"] = _by_passes(trials, pool)
    return Outcome(recipe, sources, results, trials, objective, capture, pool, before, after)


def _fit_steps(entry: Entry, selection: Selection, judge: Judge) -> Recipe:
    """The entry's recipe with its rescorer fitted on all searched images."""
    recipe, verdict = entry.recipe, selection.verdict(entry)
    if verdict.coefficients is None:
        return recipe
    fitted = judge.rescorer.fields(verdict.coefficients, verdict.curve, Classes(judge.capture.names))
    steps = [step.model_copy(update=fitted) if step.name == "rescore" else step for step in recipe.steps]
    return recipe.changed(steps=steps)


def _searched_part(capture: Capture, seed: int) -> Capture:
    if len(capture) <= MAX_SEARCH_IMAGES:
        return capture
    return capture.of_images(np.sort(np.random.default_rng(seed).permutation(len(capture))[:MAX_SEARCH_IMAGES]))


def _with_thresholds(
    recipe: Recipe, curve: Matches, capture: Capture, objective: Objective, prior: Prior
) -> tuple[Recipe, float | None]:
    """The recipe with thresholds solved on all images, and for a floor the bound that they reach."""
    samples, classes = Samples.of(capture), Classes(capture.names)
    metrics = curve_metrics(average_precision(curve, samples), samples.class_shares)
    rows = curve.usable()
    solution = capped(objective.solve(rows, samples, metrics, prior), objective, rows, samples, prior)
    *own, shared = solution.thresholds[0].tolist()
    defaults = np.where(prior.support.untuned & bool(recipe.untuned_classes), STOCK_CONF, shared)
    class_conf = {classes.reference(index): value for index, value in enumerate(own) if value != defaults[index]}
    if len(own) == 1 or recipe.settings.single_cls:
        shared, class_conf = own[0], {}
    bound = None if solution.bound is None else float(solution.bound[0])
    return recipe.changed(conf=shared, class_conf=class_conf), bound


def _padding_gain(selection: Selection, entry: Entry, pool: Pool) -> float | None:
    """What the same recipe loses without its padding; None if those views were not captured."""
    sources = pool.unpadded(entry.sources)
    if sources is None:
        return None
    bare = tuple(dict.fromkeys(sources))
    weights = {pool.member(s): view.weight for s, view in zip(entry.sources, entry.recipe.views, strict=False)}
    other = entry if bare == entry.sources else Entry(pool.recipe(entry.recipe.steps, bare, weights), bare)
    return float(selection.verdict(entry).metrics["map"][0] - selection.verdict(other).metrics["map"][0])


def _by_passes(trials: Sequence[Trial], pool: Pool) -> list[dict[str, Any]]:
    """For each number of passes the best views under one and the same steps, with the time of their forward passes."""
    method = next((trial.method for trial in trials[1:]), None)
    rows = []
    for count in range(1, pool.passes + 1):
        alike = [t for t in trials if len(t.entry.sources) == count and t.usual and t.method == method]
        if best := max(alike, key=lambda trial: trial.merit[0], default=None):
            rows.append({
                "passes": count,
                "views": [pool.label(source) for source in best.entry.sources],
                "forward_ms": sum(pool.milliseconds.get(source, 0.0) for source in best.entry.sources),
                **{name: best.metrics[name] for name in ("objective", "map", "f1")},
            })  # fmt: skip
    return rows
