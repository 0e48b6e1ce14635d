"""Kernels after an edit to what they read, under a damaged cache, or in an unusual Numba environment."""

import importlib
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


MODULES = {
    "base": "LIMIT = 10\nUNUSED = 1\n",
    "constants": """
import numpy as np
from edited.base import LIMIT
DERIVED = LIMIT * 2
TABLE = np.array([100])
ATTRIBUTE = 200
""",
    "helpers": """
from yolo_postopt.utils.jit import compiled_as, formula, helper

@helper
def get_inner(): return 300

@helper
def get_outer(): return get_inner()

@formula
def get_formula(): return 400

@compiled_as(lambda: 500)
def get_overloaded(): pass
""",
    "main": """
from edited import constants
from edited.constants import DERIVED, TABLE
from edited.helpers import get_formula, get_outer, get_overloaded
from yolo_postopt.utils.jit import kernel

@kernel
def add_all(): return DERIVED + TABLE[0] + constants.ATTRIBUTE + get_outer() + get_formula() + get_overloaded()
""",
}


@pytest.fixture
def run_package(monkeypatch):
    """Write `MODULES` as a package. Return a function that imports it anew, and returns its result and cache hits."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(Path("cache").resolve()))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("edited").mkdir()
    for name, text in MODULES.items():
        Path("edited", f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())

    def run_kernel():
        try:
            kernel = importlib.import_module("edited.main").add_all
            return kernel(), len(kernel.stats.cache_hits)
        finally:
            for name in ("edited", *(f"edited.{name}" for name in MODULES)):
                sys.modules.pop(name, None)

    return run_kernel


@pytest.mark.parametrize(
    ("module", "old", "new", "expected"),
    [
        pytest.param("base", "10", "11", (1522, 0), id="derived-constant"),
        pytest.param("constants", "100", "101", (1521, 0), id="array"),
        pytest.param("constants", "200", "201", (1521, 0), id="module-attribute"),
        pytest.param("helpers", "300", "301", (1521, 0), id="nested-helper"),
        pytest.param("helpers", "400", "401", (1521, 0), id="formula"),
        pytest.param("helpers", "500", "501", (1521, 0), id="overload"),
        pytest.param("base", "UNUSED = 1", "UNUSED = 2", (1520, 1), id="unused-constant"),
        pytest.param("helpers", "@formula", "# A comment.\n@formula", (1520, 1), id="comment"),
    ],
)
def test_kernel_is_compiled_again_only_if_dependency_in_other_file_changes(run_package, module, old, new, expected):
    assert run_package() == (1520, 0)
    Path("edited", f"{module}.py").write_text(MODULES[module].replace(old, new))
    assert run_package() == expected


def test_disabled_compiler_is_named(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    process = subprocess.run([sys.executable, "-c", "import yolo_postopt.utils.jit"], capture_output=True, check=False)
    assert b"PostoptError: NUMBA_DISABLE_JIT is set" in process.stderr
