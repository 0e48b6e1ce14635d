"""How often the solver certifies a constraint that does not hold, and how often one that does."""

import pytest
from helpers.certification import CURVES, get_significance, simulate_certification
from scipy.stats import binom

DRAW_COUNT = 200


@pytest.mark.parametrize("curve", CURVES)
def test_solver_certifies_falsely_at_most_at_its_significance(curve):
    _, false_count = simulate_certification(*CURVES[curve], DRAW_COUNT)
    assert false_count <= binom.ppf(0.995, DRAW_COUNT, get_significance(CURVES[curve][0]))


@pytest.mark.parametrize("curve", [("precision", 0.87, 0.87), CURVES["sloped precision"], CURVES["sloped recall"]])
def test_solver_certifies_a_constraint_that_clearly_holds(curve):
    certified_count, _ = simulate_certification(*curve, 50)
    assert certified_count >= 40
