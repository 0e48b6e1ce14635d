"""The kernels' unit tests with Numba's bounds checks, which needs a new process."""

import os
import subprocess
import sys
from pathlib import Path

from helpers.servers import FAST_COMPILATION


def test_kernels_do_not_index_out_of_bounds(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    environment |= FAST_COMPILATION
    keywords = "any_finite_input or empty or compute_features_matches or decode_outputs_matches"
    paths = [Path(__file__).parents[1] / "unit" / name for name in ("ops", "inference/test_decoding.py")]
    arguments = [sys.executable, "-m", "pytest", *paths, "-q", "-p", "no:cacheprovider", "-k", keywords]
    process = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout
