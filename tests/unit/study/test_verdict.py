"""The conclusion of a study, from its evidence."""

import pytest

from yolo_postopt.evaluation.resampling import Estimate
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.objectives.results import ConstraintResult
from yolo_postopt.report.verdict import describe_decision
from yolo_postopt.study.verdict import (
    ConstraintEvidence,
    Evidence,
    HoldoutEvidence,
    ObjectiveEvidence,
    SampleEvidence,
    decide_verdict,
)


def create_estimate(value, margin=0.01):
    return Estimate(value, value - margin, value + margin)


def create_results(value, bound, outcome_below_target=Outcome.UNDECIDED):
    outcome = Outcome.MET if bound >= 0.9 else outcome_below_target
    fields = {"metric": "recall", "class_name": None, "level": "box", "target": 0.9}
    return [ConstraintResult(**fields, value=value, bound=bound, outcome=outcome)]


def create_constraints(baseline_bound, tuned_bound):
    baseline = create_results(0.95, baseline_bound)
    tuned = create_results(0.95, tuned_bound)
    return ConstraintEvidence(baseline=baseline, tuned=tuned, match_iou=0.5)


def create_holdout(gain, recall=0.95, harmed=None):
    constraints = create_results(recall, recall - 0.01, Outcome.NOT_MET if recall + 0.01 < 0.9 else Outcome.UNDECIDED)
    return HoldoutEvidence(
        gain={"objective": create_estimate(gain)},
        baseline_value=0.6,
        harmed_classes=harmed or {},
        baseline_constraints=constraints,
        tuned_constraints=constraints,
    )


def create_evidence(*, gain=None, pretrained_credit=0.0, group_count=100, training_image_count=0, **fields):
    gain = gain or create_estimate(0.05)
    objective = ObjectiveEvidence(
        name="f1",
        sign=1,
        baseline_value=0.6,
        gain=gain,
        expected=create_estimate(0.6 + gain.value, 0.04),
        pretrained_credit=pretrained_credit,
    )
    sample = SampleEvidence(image_count=100, group_count=group_count, training_image_count=training_image_count)
    return Evidence(objective=objective, sample=sample, **fields)


@pytest.mark.parametrize(
    ("changes", "verdict", "keeps_baseline", "text"),
    [
        ({}, "gain", False, "beats stock NMS. On new images, the objective 'f1' rises from 60.0 to about 65.0"),
        ({"gain": create_estimate(0.005)}, "uncertain", False, "too few to be sure"),
        ({"gain": create_estimate(-0.02)}, "none", True, "falls from 60.0"),
        ({"gain": create_estimate(-0.02, 0.05), "pretrained_credit": 0.03}, "uncertain", False, "gains on most data"),
        ({"gain": create_estimate(-0.04, 0.05), "pretrained_credit": 0.03}, "none", True, "does not help"),
        ({"gain": create_estimate(-0.02), "pretrained_credit": 0.03}, "none", True, "does not help"),
        ({"holdout": create_holdout(0.04)}, "gain", False, "On the holdout"),
        ({"holdout": create_holdout(0.005)}, "uncertain", False, "contradicts"),
        ({"holdout": create_holdout(-0.02)}, "none", True, "rejected"),
        ({"holdout": create_holdout(0.05, harmed={"dent": 0.4})}, "uncertain", False, "dent (-40.0)"),
        ({"is_holdout_interrupted": True}, "uncertain", False, "The holdout was interrupted"),
        ({"training_image_count": 100}, "uncertain", False, "No gain on unseen images can be estimated"),
        ({"group_count": 1}, "uncertain", False, "form 1 group"),
        ({"constraints": create_constraints(0.8, 0.85)}, "infeasible", False, "bound of 0.850"),
        ({"constraints": create_constraints(0.85, 0.8)}, "infeasible", True, "bound of 0.850"),
        ({"constraints": create_constraints(0.91, 0.85)}, "none", True, "at least 90% of the objects are found"),
        ({"constraints": create_constraints(0.8, 0.91), "gain": create_estimate(-0.05)}, "uncertain", False, "falls"),
        (
            {"constraints": create_constraints(0.9, 0.9), "holdout": create_holdout(0.05, 0.8)},
            "infeasible",
            False,
            "0.800",
        ),
        (
            {"constraints": create_constraints(0.9, 0.9), "holdout": create_holdout(0.05, 0.895)},
            "gain",
            False,
            "but within noise",
        ),
    ],
)
def test_decide_verdict_follows_evidence(changes, verdict, keeps_baseline, text):
    evidence = create_evidence(**changes)
    decision = decide_verdict(evidence)
    assert (decision.verdict, decision.keeps_baseline) == (verdict, keeps_baseline)
    assert (decision.outcome is Outcome.MET) == (verdict != "infeasible")
    assert text in describe_decision(decision, evidence).text


def test_describe_decision_states_interval_of_the_value_and_of_the_gain():
    evidence = create_evidence()
    text = describe_decision(decide_verdict(evidence), evidence).text
    assert "about 65.0 (90% interval 61.0 to 69.0), a gain of +5.0 (+4.0 to +6.0)" in text


@pytest.mark.parametrize(
    ("changes", "exit_status"),
    [
        ({"constraints": create_constraints(0.9, 0.9)}, 0),
        ({"constraints": create_constraints(0.9, 0.9), "holdout": create_holdout(0.05, 0.8)}, 1),
        ({"constraints": create_constraints(0.8, 0.85)}, 3),
        ({"constraints": create_constraints(0.9, 0.9), "training_image_count": 100}, 3),
    ],
)
def test_exit_status_tells_unmet_constraint_from_too_little_evidence(changes, exit_status):
    assert decide_verdict(create_evidence(**changes)).outcome.exit_status == exit_status
