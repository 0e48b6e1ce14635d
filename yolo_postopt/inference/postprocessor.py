"""Execution of a plan: the one path from candidates to detections, for both back ends."""

from collections.abc import Callable, Sequence

import numpy as np

from yolo_postopt.inference.decoding import ForwardOutput, decode_outputs
from yolo_postopt.inference.plan import Plan, PlanStep, UntunedClasses
from yolo_postopt.ops.boxes import merge_by_score, replace_scores
from yolo_postopt.ops.dispatch import is_member, look_up, may_be_any
from yolo_postopt.ops.image_scores import compute_image_scores
from yolo_postopt.ops.trust import TrustTables, compute_decision_scores, compute_trust, discount_additions, fade_scores
from yolo_postopt.structures.candidates import CandidateFilter, Candidates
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
    detections = run_steps(plan, candidates, observer=observer)
    return finalize_detections(plan, detections, candidates, observer)


def select_candidates(plan: Plan, candidates: Candidates) -> Candidates:
    """Apply `plan.candidate_filter`. The result is cached, so that recipes with the same filter share it.

    For a plan with `trust`, each box gets the field `prior_ratios`, initially 1. A step that adapts a pretrained prior
    sets it to the ratio of the prior's score to the adapted score.
    """
    if candidates.applied_filter != plan.candidate_filter:
        candidates = _filter_candidates(plan.candidate_filter, candidates)
    if plan.trust is None:
        return candidates
    if "prior_ratios" not in candidates.cache:
        ones = candidates.detections.scores * 0 + 1  # an array or a tensor, as the back end requires
        candidates.cache["prior_ratios"] = candidates.replace_detections(
            candidates.detections.replace(prior_ratios=ones)
        )
    return candidates.cache["prior_ratios"]


def _filter_candidates(candidate_filter: CandidateFilter, candidates: Candidates) -> Candidates:
    """Return the candidates that meet `candidate_filter`. The result is memoized in `candidates.cache`."""
    if candidate_filter not in candidates.cache:
        selected = _apply_filter(candidate_filter, candidates.detections)
        if selected is candidates.detections:
            candidates.cache[candidate_filter] = None  # storing `candidates` itself would be a reference cycle
        else:
            candidates.cache[candidate_filter] = candidates.replace_detections(selected)
    return candidates.cache[candidate_filter] or candidates


def _apply_filter(candidate_filter: CandidateFilter, detections: Detections) -> Detections:
    mask = detections.scores > candidate_filter.min_score
    if not candidate_filter.multi_label:
        mask = mask & detections.is_top_class
    if candidate_filter.excluded_views:
        mask = mask & ~is_member(detections.view_index, candidate_filter.excluded_views)
    if candidate_filter.classes is not None:
        mask = mask & is_member(detections.classes, candidate_filter.classes)
    selected = detections.filter(mask)
    if candidate_filter.max_count is not None:
        selected = selected.select_top(candidate_filter.max_count)
    if candidate_filter.merges_classes:
        selected = selected.replace(classes=selected.classes * 0, original_classes=selected.classes)
    return selected


def run_steps(
    plan: Plan,
    candidates: Candidates,
    step_range: slice = slice(None),
    detections: Detections | None = None,
    observer: Observer | None = None,
) -> Detections:
    """Run the steps in `step_range` on `detections`, by default on the selected candidates of the tuned classes."""
    if detections is None:
        detections = candidates.detections
        if plan.untuned_classes is not None:
            detections, _ = _split_candidates(plan.untuned_classes, candidates)
    steps = plan.steps[step_range]
    for index, plan_step in enumerate(steps):
        detections = _apply_step(plan_step, detections, candidates)
        if observer:
            # The untuned classes get their last step together with the step that declares it as its fallback.
            is_fallback_pending = any(later.step.get_fallback() for later in steps[index + 1 :])
            stop = -1 if is_fallback_pending else None
            observer(plan_step.step.name, _restore_classes(plan, detections, candidates, stop))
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
    detections = top_detections
    if plan.min_image_score:
        detections = _withhold_images(plan, top_detections, candidates)
        if observer and not plan.flags_withheld and detections is not top_detections:
            observer("image_conf", detections)
    detections = detections.filter(_compare_scores(plan.score_thresholds, detections))
    if observer:
        observer("threshold", detections)
    return detections.clip(candidates.image_sizes) if plan.clips_boxes else detections


def _apply_trust(plan: Plan, tables: TrustTables, detections: Detections, candidates: Candidates) -> Detections:
    """Fade out the tuning for the boxes that the study's labels did not cover.

    While a study solves the thresholds, `tables` has none. The scores then stay as they are, and the field
    `decision_scores` holds the values to compare with thresholds.
    """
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
    if plan.flags_withheld:
        return detections.replace(is_withheld=~is_reported)
    return detections.filter(is_reported)


def _compare_scores(score_thresholds: np.ndarray, detections: Detections) -> np.ndarray:
    """Return whether each box scores above its class's row in the class table `score_thresholds`."""
    if len(score_thresholds) == 1:
        return detections.scores > float(score_thresholds[0])
    return detections.scores > look_up(detections.classes, score_thresholds)


def apply_thresholds(score_thresholds: np.ndarray, detections: Detections) -> np.ndarray:
    """Return whether predict reports each box: it is not withheld, and above the class table `score_thresholds`."""
    is_above = _compare_scores(score_thresholds, detections)
    if "is_withheld" in detections.fields:
        return is_above & ~detections.is_withheld
    return is_above


def _restore_classes(plan: Plan, detections: Detections, candidates: Candidates, stop: int | None = None) -> Detections:
    """Add the detections of the untuned classes after their steps up to `stop`, and undo `merges_classes`."""
    if plan.untuned_classes is not None:
        untuned_detections = _run_untuned_steps(plan.untuned_classes, candidates, stop)
        if untuned_detections is not None:
            detections = merge_by_score(detections, untuned_detections)
    if plan.candidate_filter.merges_classes:
        detections = detections.replace(classes=detections.original_classes).drop("original_classes")
    return detections


def _split_candidates(untuned_classes: UntunedClasses, candidates: Candidates) -> tuple[Detections, Detections | None]:
    """Return the candidates of the tuned classes, and those that the untuned classes' steps read, if any."""
    min_score = untuned_classes.steps[0].min_input_score or 0.0
    key = (untuned_classes.class_ids, untuned_classes.view_index, min_score)
    if key not in candidates.cache:
        detections = candidates.detections
        tuned = detections
        untuned = None
        is_untuned = is_member(detections.classes, untuned_classes.class_ids)
        if may_be_any(is_untuned):
            is_read = is_untuned & (detections.view_index == untuned_classes.view_index)
            if min_score:
                is_read = is_read & (detections.scores > min_score)
            tuned = detections.filter(~is_untuned)
            if may_be_any(is_read):
                untuned = detections.filter(is_read)
        candidates.cache[key] = (tuned, untuned)
    return candidates.cache[key]


def _run_untuned_steps(untuned_classes: UntunedClasses, candidates: Candidates, stop: int | None) -> Detections | None:
    """Return the output of the untuned classes' steps up to `stop`, or None if these classes have no candidates."""
    _, detections = _split_candidates(untuned_classes, candidates)
    if detections is None:
        return None
    key = (untuned_classes.class_ids, untuned_classes.view_index, untuned_classes.key, stop)
    if key not in candidates.cache:
        detections = _limit_secondary_classes(detections)
        for step in untuned_classes.steps[:stop]:
            detections = _apply_step(step, detections, candidates)
        candidates.cache[key] = _limit_secondary_classes(detections)
    return candidates.cache[key]


def _limit_secondary_classes(detections: Detections) -> Detections:
    """Limit to `DEFAULT_CONF` the score of each box that does not have the top class of its anchor.

    In Ultralytics, such boxes count for mAP but never appear in predict.
    """
    max_scores = look_up(detections.is_top_class, _MAX_UNTUNED_SCORES)
    return replace_scores(detections, detections.scores.clip(max=max_scores))
