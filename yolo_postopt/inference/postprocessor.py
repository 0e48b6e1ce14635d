"""Execution of a plan: the one path from candidates to detections, for both back ends."""

from collections.abc import Callable, Sequence

import numpy as np

from yolo_postopt.inference.decoding import ForwardOutput, decode_outputs
from yolo_postopt.inference.plan import CandidateFilter, Plan, PlanStep
from yolo_postopt.ops.dispatch import is_member, look_up, may_be_any
from yolo_postopt.ops.image_scores import compute_image_scores
from yolo_postopt.ops.numba.sorting import merge_by_score, replace_scores
from yolo_postopt.ops.trust import TrustTables, compute_decision_scores, compute_trust, discount_additions, fade_scores
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import DEFAULT_CONF

_MAX_UNTUNED_SCORES = np.array([DEFAULT_CONF, 1], np.float32)  # by whether a box has its anchor's top class
# Receives a stage's name and its output: each step, any `trust`, `max_det` and `image_conf` if they removed a box,
# and `threshold`.
Observer = Callable[[str, Detections], None]


def postprocess_outputs(
    plan: Plan, outputs: Sequence[ForwardOutput], *, keeps_input_boxes: bool = False, observer: Observer | None = None
) -> Detections:
    """Decode the forward passes of a batch, and return the final detections of `plan` for them.

    Args:
        plan: The compiled recipe.
        outputs: The forward passes, ordered by image and then by view, with the whole image before its tiles.
        keeps_input_boxes: Whether to add the field `input_boxes`, each candidate's box in the network's own pixels.
        observer: Receives the name and the output of each stage.
    """
    candidates = decode_outputs(outputs, plan.candidate_filter, keeps_input_boxes=keeps_input_boxes)
    return run_plan(plan, candidates, observer)


def run_plan(plan: Plan, candidates: Candidates, observer: Observer | None = None) -> Detections:
    """Return the final detections for a batch. They keep every field of the candidates that they came from.

    Cross-validation calls the three phases itself, in order to cache and fit steps in between.
    """
    candidates = select_candidates(plan, candidates)
    return finalize_detections(plan, run_steps(plan, candidates, observer=observer), candidates, observer)


def select_candidates(plan: Plan, candidates: Candidates) -> Candidates:
    """Apply `plan.candidate_filter`. The result is cached, so that recipes with the same filter share it.

    For a plan with `trust`, each box gets the field `prior_ratios`: by what factor a pretrained step would have scored
    it higher without its adaptation.
    """
    candidates = _filter_candidates(plan.candidate_filter, candidates)
    if plan.trust is None:
        return candidates
    if "prior_ratios" not in candidates.cache:
        detections = candidates.detections.replace(prior_ratios=candidates.detections.scores * 0 + 1)
        candidates.cache["prior_ratios"] = candidates.replace_detections(detections)
    return candidates.cache["prior_ratios"]


def _filter_candidates(options: CandidateFilter, candidates: Candidates) -> Candidates:
    if options not in candidates.cache:
        detections = candidates.detections
        mask = detections.scores > options.min_score
        if not options.multi_label:
            mask = mask & detections.is_top_class
        if options.excluded_views:
            mask = mask & ~is_member(detections.view_index, options.excluded_views)
        if options.classes is not None:
            mask = mask & is_member(detections.classes, options.classes)
        selected = detections.filter(mask)
        if options.max_count is not None:
            selected = selected.select_top(options.max_count)
        if options.merges_classes:
            selected = selected.replace(classes=selected.classes * 0, original_classes=selected.classes)
        # None stands for the candidates themselves, which would be a reference cycle.
        candidates.cache[options] = None if selected is detections else candidates.replace_detections(selected)
    return candidates.cache[options] or candidates


def run_steps(
    plan: Plan,
    candidates: Candidates,
    step_range: slice = slice(None),
    detections: Detections | None = None,
    observer: Observer | None = None,
) -> Detections:
    """Run the steps in `step_range` on `detections`, by default on the selected candidates of the tuned classes."""
    if detections is None:
        detections = _split_untuned(plan, candidates)[0]
    steps = plan.steps[step_range]
    for index, plan_step in enumerate(steps):
        detections = _apply_step(plan_step, detections, candidates)
        if observer:  # the untuned classes get their last step together with the step whose fallback it is
            is_pending = any(later.step.get_fallback() for later in steps[index + 1 :])
            observer(plan_step.step.name, _restore_classes(plan, detections, candidates, -1 if is_pending else None))
    return detections


def _apply_step(plan_step: PlanStep, detections: Detections, candidates: Candidates) -> Detections:
    if plan_step.min_input_score is not None:
        detections = detections.filter_by_score(plan_step.min_input_score)
    return plan_step.step.apply(detections, candidates, plan_step.compiled)


def finalize_detections(
    plan: Plan, detections: Detections, candidates: Candidates, observer: Observer | None = None
) -> Detections:
    """Apply any `trust`, the class filter, `max_det`, all confidence thresholds and clipping."""
    detections = _restore_classes(plan, detections, candidates)
    if plan.trust:
        detections = _apply_trust(plan, plan.trust, detections, candidates)
        if observer:
            observer("trust", detections)
    if plan.classes is not None:
        detections = detections.filter(is_member(detections.classes, plan.classes))
    top_detections = detections.select_top(plan.max_det)
    if observer and top_detections is not detections:
        observer("max_det", top_detections)
    detections = _withhold_images(plan, top_detections, candidates) if plan.min_image_score else top_detections
    if observer and not plan.flags_withheld and detections is not top_detections:
        observer("image_conf", detections)
    detections = detections.filter(_compare_scores(plan.score_thresholds, detections))
    if observer:
        observer("threshold", detections)
    return detections.clip(candidates.image_sizes) if plan.clips_boxes else detections


def _apply_trust(plan: Plan, tables: TrustTables, detections: Detections, candidates: Candidates) -> Detections:
    """While a study solves the thresholds, the scores stay, and the field `decision_scores` is added for them."""
    trust = compute_trust(detections, candidates, plan.view_weights, tables)
    trust = discount_additions(detections, trust, tables)
    if tables.tuned_thresholds is not None:
        return replace_scores(detections.drop("prior_ratios"), fade_scores(detections, trust, tables))
    if plan.flags_withheld:
        detections = detections.replace(decision_scores=compute_decision_scores(detections, trust, tables))
    return detections.drop("prior_ratios")


def _withhold_images(plan: Plan, detections: Detections, candidates: Candidates) -> Detections:
    """Drop or flag the boxes of each image whose score is not above `plan.min_image_score`."""
    is_filtered = plan.candidate_filter.classes is not None  # the candidates then have the selected classes only
    classes = None if is_filtered else plan.classes
    image_scores = compute_image_scores(detections, candidates.detections, plan.view_weights, classes)
    is_reported = image_scores > plan.min_image_score
    return detections.replace(is_withheld=~is_reported) if plan.flags_withheld else detections.filter(is_reported)


def _compare_scores(score_thresholds: np.ndarray, detections: Detections) -> np.ndarray:
    if len(score_thresholds) == 1:
        return detections.scores > float(score_thresholds[0])
    return detections.scores > look_up(detections.classes, score_thresholds)


def apply_thresholds(score_thresholds: np.ndarray, detections: Detections) -> np.ndarray:
    """Return whether predict reports each box: it is not withheld, and above the class table `score_thresholds`."""
    is_above = _compare_scores(score_thresholds, detections)
    return is_above & ~detections.is_withheld if "is_withheld" in detections.fields else is_above


def _restore_classes(plan: Plan, detections: Detections, candidates: Candidates, stop: int | None = None) -> Detections:
    """Add the detections of the untuned classes after their steps up to `stop`, and undo `merges_classes`."""
    if (untuned_detections := _run_untuned_steps(plan, candidates, stop)) is not None:
        detections = merge_by_score(detections, untuned_detections)
    if plan.candidate_filter.merges_classes:
        detections = detections.replace(classes=detections.original_classes).drop("original_classes")
    return detections


def _split_untuned(plan: Plan, candidates: Candidates) -> tuple[Detections, Detections | None]:
    """Return the candidates of the tuned classes, and those that the untuned classes' steps read, if any."""
    detections = candidates.detections
    if plan.untuned_classes is None:
        return detections, None
    class_ids, view_index, steps, _ = plan.untuned_classes
    min_score = steps[0].min_input_score or 0.0
    if (key := (class_ids, view_index, min_score)) not in candidates.cache:
        is_untuned, tuned, untuned = is_member(detections.classes, class_ids), detections, None
        if may_be_any(is_untuned):
            mask = is_untuned & (detections.view_index == view_index)
            mask = mask & (detections.scores > min_score) if min_score else mask
            tuned, untuned = detections.filter(~is_untuned), detections.filter(mask) if may_be_any(mask) else None
        candidates.cache[key] = tuned, untuned
    return candidates.cache[key]


def _run_untuned_steps(plan: Plan, candidates: Candidates, stop: int | None) -> Detections | None:
    """Return the output for the untuned classes, if there is any."""
    detections = _split_untuned(plan, candidates)[1]
    if plan.untuned_classes is None or detections is None:
        return None
    class_ids, view_index, steps, steps_key = plan.untuned_classes
    if (key := (class_ids, view_index, steps_key, stop)) not in candidates.cache:
        detections = _limit_secondary_classes(detections)
        for step in steps[:stop]:
            detections = _apply_step(step, detections, candidates)
        candidates.cache[key] = _limit_secondary_classes(detections)
    return candidates.cache[key]


def _limit_secondary_classes(detections: Detections) -> Detections:
    """In Ultralytics, an anchor's other classes count for mAP but never appear in predict."""
    max_scores = look_up(detections.is_top_class, _MAX_UNTUNED_SCORES)
    return replace_scores(detections, detections.scores.clip(max=max_scores))
