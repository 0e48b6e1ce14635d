"""Tracing one image's candidates through a plan, to explain each false negative."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.error_analysis import BACKGROUND_IOU, NEVER_PROPOSED, ErrorAnalysis, ErrorType
from yolo_postopt.evaluation.protocols.overlaps import compute_max_ious
from yolo_postopt.evaluation.protocols.tasks import BoxProtocol
from yolo_postopt.inference.plan import Plan
from yolo_postopt.inference.postprocessor import run_plan, run_steps
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.class_map import look_up_classes
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.model_spec import ModelSpec


@dataclass(frozen=True)
class Stage:
    """The candidates, or the output of a step, of `max_det`, of `image_conf` or of the thresholds."""

    name: str
    detections: Detections


@dataclass(frozen=True, kw_only=True)
class FalseNegative:
    """An undetected object, and the reason.

    Attributes:
        ground_truth: The object's box.
        cause: The name of a stage, `never proposed` or `matching`.
        explanation: The reason as a phrase for the user.
        candidate: The object's best candidate, if it has one.
        suppressor: The box that suppressed `candidate`, if one did.
    """

    ground_truth: Detections
    cause: str
    explanation: str
    candidate: Detections | None = None
    suppressor: Detections | None = None


def _take_row(detections: Detections, row: int | np.integer) -> Detections:
    return detections.take(np.array([row], np.int64), np.array([0, 1]))


def format_box(detection: Detections) -> str:
    """Return the coordinates of one box, as `xyxy` or `xywhr`."""
    box = detection.boxes[0]
    coordinates = [f"{value:.0f}" for value in box[:4]]
    angles = [f"{value:.2f}" for value in box[4:]]
    return "[" + ", ".join(coordinates + angles) + "]"


class Trace:
    """The stages of a plan of `Mode.INSPECT` on one image. The field `trace_id` identifies a box across stages."""

    def __init__(
        self, plan: Plan, candidates: Candidates, names: Sequence[str], protocol: BoxProtocol | None = None
    ) -> None:
        self._plan = plan
        self._candidates = candidates.replace_detections(
            candidates.detections.replace(trace_id=candidates.detections.index)
        )
        self._names = tuple(names)
        self._protocol = protocol or BoxProtocol()

    @cached_property
    def stages(self) -> list[Stage]:
        """The candidates, then the output of each stage of the plan."""
        stages = [Stage("candidates", self._candidates.detections)]
        run_plan(self._plan, self._candidates, lambda name, detections: stages.append(Stage(name, detections)))
        return stages

    def analyze_errors(self, ground_truth: Detections) -> tuple[ErrorAnalysis, list[FalseNegative]]:
        """Compare the last stage with the boxes of `ground_truth`."""
        capture = Capture(
            candidates=self._candidates.replace_detections(self._merge_classes(self._candidates.detections)),
            ground_truth=self._merge_classes(ground_truth),
            model_spec=ModelSpec(names=self._names),
            files=("",),
            protocol=self._protocol,
        )
        errors = ErrorAnalysis.from_detections(self._merge_classes(self.stages[-1].detections), capture)
        matched_ids = errors.detections.trace_id[errors.error_types == ErrorType.TRUE_POSITIVE]
        false_negatives = [
            self._explain_false_negative(_take_row(ground_truth, row), matched_ids)
            for row in np.flatnonzero(errors.is_false_negative)
        ]
        return errors, false_negatives

    def _compute_ious(self, detections: Detections, target: Detections) -> np.ndarray:
        """Return `(2, N)`: each box's IoU with `target` if their classes are equal, and its IoU if they differ."""
        clipped = detections.clip(self._candidates.image_sizes)
        return compute_max_ious(self._merge_classes(clipped), self._merge_classes(target))

    def _merge_classes(self, detections: Detections) -> Detections:
        """Return `detections` with class 0 for every box, if the plan merges all classes."""
        if not self._plan.candidate_filter.merges_classes:
            return detections
        return detections.replace(classes=np.zeros_like(detections.classes))

    def _format_detection(self, detection: Detections) -> str:
        return f"{self._names[detection.classes[0]]} {detection.scores[0]:.3f} at {format_box(detection)}"

    def _format_subject(self, best: Detections) -> str:
        return f"its best candidate, {self._format_detection(best)}"

    def _explain_false_negative(self, target: Detections, matched_ids: np.ndarray) -> FalseNegative:
        """Explain why `target` is undetected. `matched_ids` has the `trace_id` of each true positive."""
        candidates = self._candidates.detections
        same_class_ious, other_class_ious = self._compute_ious(candidates, target)
        is_match = same_class_ious >= self._protocol.match_iou
        is_available = is_match & ~np.isin(candidates.trace_id, matched_ids)
        if is_available.any():
            return self._find_responsible_stage(target, _take_row(candidates, is_available.argmax()))
        if is_match.any():
            return self._explain_other_match(target, _take_row(candidates, is_match.argmax()))

        explanation = "the network never proposed it"
        is_other_class_match = other_class_ious >= self._protocol.match_iou
        if is_other_class_match.any():
            confused = _take_row(candidates, is_other_class_match.argmax())
            explanation += f", except as {self._format_detection(confused)}"
        elif (same_class_ious >= BACKGROUND_IOU).any():
            nearest = self._format_detection(_take_row(candidates, same_class_ious.argmax()))
            explanation += f"; the nearest candidate, {nearest}, has IoU {same_class_ious.max():.2f}"
        return FalseNegative(ground_truth=target, cause=NEVER_PROPOSED, explanation=explanation)

    def _explain_other_match(self, target: Detections, best: Detections) -> FalseNegative:
        explanation = f"{self._format_subject(best)}, counts for another label"
        return FalseNegative(ground_truth=target, cause="matching", explanation=explanation, candidate=best)

    def _find_responsible_stage(self, target: Detections, best: Detections) -> FalseNegative:
        """Blame the stage that removed the candidate `best`, unless an earlier one had lowered or moved it too far."""
        threshold = self._get_threshold(best)
        earlier_cause = None
        current = best
        for step_index, stage in enumerate(self.stages[1:]):
            previous = current
            current = stage.detections.filter(stage.detections.trace_id == best.trace_id[0])
            if not len(current):
                return earlier_cause or self._explain_removal(step_index, target=target, best=best, previous=previous)
            if current.scores[0] <= threshold < previous.scores[0]:
                suppressor = self._find_suppressor(step_index, previous)
                explanation = (
                    f"{stage.name} lowered {self._format_subject(best)}, to {current.scores[0]:.3f}, "
                    f"under conf {threshold:.3f}{self._format_suppressor(suppressor, previous)}"
                )
                earlier_cause = FalseNegative(
                    ground_truth=target,
                    cause=stage.name,
                    explanation=explanation,
                    candidate=best,
                    suppressor=suppressor,
                )
                continue
            iou = self._compute_ious(current, target)[0, 0]
            if iou < self._protocol.match_iou:
                explanation = f"{stage.name} moved {self._format_subject(best)}, to IoU {iou:.2f}"
                earlier_cause = earlier_cause or FalseNegative(
                    ground_truth=target, cause=stage.name, explanation=explanation, candidate=best
                )
            elif current.scores[0] > threshold:
                earlier_cause = None
        return earlier_cause or self._explain_other_match(target, best)

    def _explain_removal(
        self, step_index: int, *, target: Detections, best: Detections, previous: Detections
    ) -> FalseNegative:
        """Explain that a stage removed the candidate `best`, which entered that stage as `previous`."""
        stage_name = self.stages[step_index + 1].name
        subject = self._format_subject(best)
        score = previous.scores[0]
        threshold = self._get_threshold(best)
        suppressor = self._find_suppressor(step_index, previous)
        if stage_name == "threshold":
            explanation = f"{subject}, has a final score of {score:.3f}, not above the threshold {threshold:.3f}"
        else:
            explanation = f"{stage_name} removed {subject}"
        if stage_name == "image_conf":
            explanation += f"; no candidate of the image scores above {self._plan.min_image_score:g}"
        explanation += self._format_suppressor(suppressor, previous)
        if stage_name != "threshold" and score <= threshold:
            explanation += f"; it was also under the threshold {threshold:.3f}"
        return FalseNegative(
            ground_truth=target, cause=stage_name, explanation=explanation, candidate=best, suppressor=suppressor
        )

    def _get_threshold(self, detection: Detections) -> np.ndarray:
        return look_up_classes(self._plan.score_thresholds, detection.classes[0])

    def _format_suppressor(self, suppressor: Detections | None, suppressed: Detections) -> str:
        """Return the clause that names `suppressor`, or an empty string for None."""
        if suppressor is None:
            return ""
        iou = compute_max_ious(suppressed, suppressor).max()
        return f"; suppressed by {self._format_detection(suppressor)} (IoU {iou:.2f})"

    def _find_suppressor(self, step_index: int, suppressed: Detections) -> Detections | None:
        """Return the box that lowers the score of `suppressed` most when the step runs on only those two."""
        if step_index >= len(self._plan.steps) or not self._plan.steps[step_index].step.is_pairwise:
            return None
        inputs = self.stages[step_index].detections
        outputs = self.stages[step_index + 1].detections
        row = int((inputs.trace_id == suppressed.trace_id[0]).argmax())
        is_neighbor = compute_max_ious(inputs, suppressed).max(axis=0) > 0
        is_neighbor[row] = False
        is_kept_neighbor = is_neighbor & np.isin(inputs.trace_id, outputs.trace_id)
        isolated_score = self._run_in_isolation(step_index, np.array([[row]]), row)[0]
        # In Fast-NMS, a box that is itself suppressed can still be the suppressor.
        for neighbors in (np.flatnonzero(is_kept_neighbor), np.flatnonzero(is_neighbor)):
            if not len(neighbors):
                continue
            pairs = np.sort(np.column_stack([neighbors, np.full(len(neighbors), row)]), axis=1)
            scores = self._run_in_isolation(step_index, pairs, row)
            if scores.min() < isolated_score:
                return _take_row(inputs, neighbors[scores.argmin()])
        return None

    def _run_in_isolation(self, step_index: int, subsets: np.ndarray, row: int) -> np.ndarray:
        """Return the score of `row`, or 0, after the step has run on each subset of its inputs as a separate image."""
        inputs = self.stages[step_index].detections
        offsets = np.arange(len(subsets) + 1) * subsets.shape[1]
        detections = self._merge_classes(inputs.take(subsets.ravel(), offsets))
        outputs = run_steps(self._plan, self._candidates, slice(step_index, step_index + 1), detections)
        outputs = outputs.filter(outputs.trace_id == inputs.trace_id[row])
        return np.bincount(outputs.get_image_indices(), outputs.scores, len(subsets))
