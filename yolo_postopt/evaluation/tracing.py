"""Tracing one image's candidates through a plan, to explain each false negative."""

from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class FalseNegative:
    """An undetected object. `cause` is a stage's name, `never proposed` or `matching`. Each `Detections` is one box."""

    ground_truth: Detections
    cause: str
    explanation: str
    candidate: Detections | None = None
    suppressor: Detections | None = None


def _take_rows(detections: Detections, rows: Sequence[int] | np.ndarray) -> Detections:
    return detections.take(np.asarray(rows, np.int64), np.array([0, len(rows)]))


def format_box(detection: Detections) -> str:
    """Return the coordinates of one box, as `xyxy` or `xywhr`."""
    box = detection.boxes[0]
    return "[" + ", ".join([*(f"{value:.0f}" for value in box[:4]), *(f"{value:.2f}" for value in box[4:])]) + "]"


class Trace:
    """The stages of a plan of `Mode.INSPECT` on one image. The field `trace_id` identifies a box across stages."""

    def __init__(
        self, plan: Plan, candidates: Candidates, names: Sequence[str], protocol: BoxProtocol | None = None
    ) -> None:
        self._protocol = protocol or BoxProtocol()
        self._plan, self._names = plan, tuple(names)
        self._candidates = candidates.replace_detections(
            candidates.detections.replace(trace_id=candidates.detections.index)
        )
        self.stages = [Stage("candidates", self._candidates.detections)]
        run_plan(plan, self._candidates, lambda name, detections: self.stages.append(Stage(name, detections)))

    def analyze_errors(self, ground_truth: Detections) -> tuple[ErrorAnalysis, list[FalseNegative]]:
        """Compare the last stage with the boxes of `ground_truth`."""
        candidates = self._candidates.replace_detections(self._merge_classes(self._candidates.detections))
        capture = Capture(candidates, self._merge_classes(ground_truth), ModelSpec(self._names), ("",), self._protocol)
        errors = ErrorAnalysis.from_detections(self._merge_classes(self.stages[-1].detections), capture)
        matched_ids = errors.detections.trace_id[errors.error_types == ErrorType.TRUE_POSITIVE]
        rows = errors.is_false_negative.nonzero()[0].tolist()
        return errors, [self._explain_false_negative(_take_rows(ground_truth, [row]), matched_ids) for row in rows]

    def _compute_ious(self, detections: Detections, target: Detections) -> np.ndarray:
        clipped = detections.clip(self._candidates.image_sizes)
        return compute_max_ious(self._merge_classes(clipped), self._merge_classes(target))

    def _merge_classes(self, detections: Detections) -> Detections:
        is_merged = self._plan.candidate_filter.merges_classes
        return detections.replace(classes=np.zeros_like(detections.classes)) if is_merged else detections

    def _format_detection(self, detection: Detections) -> str:
        return f"{self._names[detection.classes[0]]} {detection.scores[0]:.3f} at {format_box(detection)}"

    def _explain_false_negative(self, target: Detections, matched_ids: np.ndarray) -> FalseNegative:
        candidates = self._candidates.detections
        same_class_ious, other_class_ious = self._compute_ious(candidates, target)
        is_match = same_class_ious >= self._protocol.match_iou
        if len(available_rows := (is_match & ~np.isin(candidates.trace_id, matched_ids)).nonzero()[0]):
            return self._find_responsible_stage(target, _take_rows(candidates, available_rows[:1]))
        if is_match.any():
            best = _take_rows(candidates, [is_match.argmax()])
            text = f"its best candidate, {self._format_detection(best)}, counts for another label"
            return FalseNegative(target, "matching", text, best)
        text = "the network never proposed it"
        if (other_class_ious >= self._protocol.match_iou).any():
            row = (other_class_ious >= self._protocol.match_iou).argmax()
            text += f", except as {self._format_detection(_take_rows(candidates, [row]))}"
        elif (same_class_ious >= BACKGROUND_IOU).any():
            nearest = self._format_detection(_take_rows(candidates, [same_class_ious.argmax()]))
            text += f"; the nearest candidate, {nearest}, has IoU {same_class_ious.max():.2f}"
        return FalseNegative(target, NEVER_PROPOSED, text)

    def _find_responsible_stage(self, target: Detections, best: Detections) -> FalseNegative:
        """Return the stage that removed the candidate `best`, unless an earlier one had made it unusable."""
        threshold = look_up_classes(self._plan.score_thresholds, best.classes[0])
        subject, current, earlier_cause = f"its best candidate, {self._format_detection(best)}", best, None
        for step_index, stage in enumerate(self.stages[1:]):
            previous, current = current, stage.detections.filter(stage.detections.trace_id == best.trace_id[0])
            is_removed = not len(current)
            is_lowered = not is_removed and current.scores[0] <= threshold < previous.scores[0]
            if is_removed and earlier_cause:
                return earlier_cause
            if is_removed or is_lowered:
                suppressor = self._find_suppressor(step_index, previous)
                text = f"{stage.name} removed {subject}"
                if is_lowered:
                    text = f"{stage.name} lowered {subject}, to {current.scores[0]:.3f}, under conf {threshold:.3f}"
                elif stage.name == "image_conf":
                    text += f"; no candidate of the image scores above {self._plan.min_image_score:g}"
                elif stage.name == "threshold":
                    score = previous.scores[0]
                    text = f"{subject}, has a final score of {score:.3f}, not above the threshold {threshold:.3f}"
                if suppressor is not None:
                    iou = compute_max_ious(previous, suppressor).max()
                    text += f"; suppressed by {self._format_detection(suppressor)} (IoU {iou:.2f})"
                if is_removed and stage.name != "threshold" and previous.scores[0] <= threshold:
                    text += f"; it was also under the threshold {threshold:.3f}"
                earlier_cause = FalseNegative(target, stage.name, text, best, suppressor)
                if is_removed:
                    return earlier_cause
            elif (iou := self._compute_ious(current, target)[0, 0]) < self._protocol.match_iou:
                text = f"{stage.name} moved {subject}, to IoU {iou:.2f}"
                earlier_cause = earlier_cause or FalseNegative(target, stage.name, text, best)
            elif current.scores[0] > threshold:
                earlier_cause = None
        return earlier_cause or FalseNegative(target, "matching", f"{subject}, counts for another label", best)

    def _find_suppressor(self, step_index: int, suppressed: Detections) -> Detections | None:
        """Return the box that lowers the score of `suppressed` most when the step runs on only those two."""
        if step_index >= len(self._plan.steps) or not self._plan.steps[step_index].step.is_pairwise:
            return None
        inputs, outputs = self.stages[step_index].detections, self.stages[step_index + 1].detections
        row = int((inputs.trace_id == suppressed.trace_id[0]).argmax())
        is_neighbor = compute_max_ious(inputs, suppressed).max(axis=0) > 0
        is_neighbor[row] = False
        isolated_score = self._run_in_isolation(step_index, inputs, np.array([[row]]), row)[0]
        # In Fast-NMS, a box that is itself suppressed can still be the suppressor.
        for mask in (is_neighbor & np.isin(inputs.trace_id, outputs.trace_id), is_neighbor):
            if len(neighbors := mask.nonzero()[0]):
                pairs = np.sort(np.column_stack([neighbors, np.full(len(neighbors), row)]), axis=1)
                if (scores := self._run_in_isolation(step_index, inputs, pairs, row)).min() < isolated_score:
                    return _take_rows(inputs, [neighbors[scores.argmin()]])
        return None

    def _run_in_isolation(self, step_index: int, inputs: Detections, subsets: np.ndarray, row: int) -> np.ndarray:
        """Return the score of `row`, or 0, after the step has run on each subset of rows as a separate image."""
        detections = inputs.take(subsets.ravel(), np.arange(len(subsets) + 1) * subsets.shape[1])
        outputs = run_steps(
            self._plan, self._candidates, slice(step_index, step_index + 1), self._merge_classes(detections)
        )
        outputs = outputs.filter(outputs.trace_id == inputs.trace_id[row])
        return np.bincount(outputs.get_image_indices(), outputs.scores, len(subsets))
