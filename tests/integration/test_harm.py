"""The quick part of the harm benchmark: a default study on real images, scored on images unlike them."""

import os
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "harm.py"


@pytest.mark.skipif(not os.environ.get("YOLO_POSTOPT_FIXTURES"), reason="YOLO_POSTOPT_FIXTURES is not set")
def test_default_study_stays_within_the_limits_of_harm(command, tmp_path):
    process = command(sys.executable, SCRIPT, "quick", env={"TMPDIR": str(tmp_path)})
    assert process.returncode == 0, process.stdout
    assert "fire, crops" in process.stdout and "scut-head, sparse" in process.stdout
