"""Kernels under a damaged cache or an unusual Numba environment."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

SOURCE = "from yolo_postopt.utils.jit import kernel\n\n@kernel\ndef double(value):\n    return 2 * value\n"
DAMAGES = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: content[: len(content) // 2] + bytes(64) + content[len(content) // 2 + 64 :],
}


@pytest.fixture
def load_kernel(monkeypatch):
    """Return a function that defines the same kernel anew, as another process would."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(Path("cache").resolve()))
    Path("doubling.py").write_text(SOURCE)
    return lambda: runpy.run_path(str(Path("doubling.py").resolve()), run_name=__name__.partition(".")[0])["double"]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_damaged_cache_is_compiled_again_and_repaired(load_kernel, pattern, damage):
    load_kernel()(1)
    (path,) = Path("cache").rglob(pattern)
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    for expected_hit_count in (0, 1):
        kernel = load_kernel()
        assert (kernel(2), len(kernel.stats.cache_hits)) == (4, expected_hit_count)


def test_kernel_runs_if_cache_becomes_unwritable(load_kernel):
    kernel = load_kernel()
    shutil.rmtree("cache")
    Path("cache").touch()
    assert kernel(2) == 4


def test_disabled_compiler_is_named(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    process = subprocess.run([sys.executable, "-c", "import yolo_postopt.utils.jit"], capture_output=True, check=False)
    assert b"PostoptError: NUMBA_DISABLE_JIT is set" in process.stderr
