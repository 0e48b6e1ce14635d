"""The features that depend on Ultralytics, and whether each works with the installed release."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import ultralytics
from ultralytics.utils import RANK

from yolo_postopt.evaluation.storage import get_cache_root
from yolo_postopt.integrations.ultralytics.probes import comparisons
from yolo_postopt.integrations.ultralytics.probes.network import ProbeInput, create_probe_input
from yolo_postopt.integrations.ultralytics.versions import (
    TESTED_VERSIONS,
    IncompatibilityError,
    create_incompatibility_error,
    get_version,
)
from yolo_postopt.structures.model_spec import TASKS
from yolo_postopt.utils.files import compute_fingerprint


@dataclass(frozen=True, kw_only=True)
class Feature:
    """A part of this package that a change of Ultralytics can break by itself.

    Attributes:
        probe: Raises an exception if the feature does not work.
        evidence: What a successful probe has shown.
        dependency: The name of a feature that must work too.
        is_per_task: Whether the probe runs for each task, and not with a detect model for all of them.
    """

    probe: Callable[[ProbeInput], None]
    evidence: str
    dependency: str | None = None
    is_per_task: bool = True


FEATURES = {
    "predict": Feature(probe=comparisons.probe_predict, evidence="the nms preset gives Ultralytics' results"),
    "track": Feature(
        probe=comparisons.probe_track,
        evidence="the default tracker receives the same boxes and features with a recipe",
        dependency="predict",
    ),
    "val": Feature(probe=comparisons.probe_val, evidence="the nms preset gives Ultralytics' metrics"),
    "tune": Feature(
        probe=comparisons.probe_tune, evidence="a study, check or comparison measures what predict and val give"
    ),
    "export": Feature(
        probe=comparisons.probe_export,
        evidence="the exporter calls the methods that add a recipe, and each export is checked",
        dependency="predict",
    ),
    "train": Feature(
        probe=comparisons.probe_train, evidence="val works, and the trainer has the callbacks", dependency="val"
    ),
    "solutions": Feature(
        probe=comparisons.probe_solutions,
        evidence="a solution passes the recipe to its model",
        dependency="predict",
        is_per_task=False,
    ),
}

_lock = threading.RLock()
_probing_threads: set[int] = set()
# By feature and task, why it does not work; None if it does.
_causes: dict[tuple[str, str], str | None] = {}


def require_feature(name: str, task: str = "detect") -> None:
    """Raise `PostoptError` if the feature `name` does not work for `task`. A tested release is not probed."""
    # The processes of a distributed run skip the probes, because val would wait for the other processes.
    if get_version() in TESTED_VERSIONS or RANK != -1 or task not in TASKS:
        return
    if threading.get_ident() in _probing_threads:  # a probe is using the feature
        return
    if cause := find_incompatibility(name, task):
        raise create_incompatibility_error(f"{name} with a recipe" if name != "tune" else name, cause)


def find_incompatibility(name: str, task: str, *, uses_disk_cache: bool = True) -> str | None:
    """Return why a feature does not work, or None if it does. Each probe runs at most once per process."""
    with _lock:
        if (name, task) not in _causes:
            _causes[name, task] = _probe_feature(name, task, uses_disk_cache)
        return _causes[name, task]


def _probe_feature(name: str, task: str, uses_disk_cache: bool) -> str | None:
    feature = FEATURES[name]
    cause = feature.dependency and find_incompatibility(feature.dependency, task, uses_disk_cache=uses_disk_cache)
    if cause:
        return cause
    # Only a success is stored, because a failure may have a transient cause, such as a full disk.
    success_path = _get_success_directory() / f"{name}-{task}"
    if uses_disk_cache and os.path.exists(success_path):  # noqa: PTH110, as `Path.exists` raises without permission
        return None
    cause = _run_probe(feature, task)
    with suppress(OSError):
        if cause is None:
            success_path.parent.mkdir(parents=True, exist_ok=True)
            success_path.touch()
        else:
            success_path.unlink()
    return cause


def _run_probe(feature: Feature, task: str) -> str | None:
    _probing_threads.add(threading.get_ident())
    try:
        with create_probe_input(task) as probe_input:
            feature.probe(probe_input)
    except comparisons.ProbeFailure as failure:
        return str(failure)
    except IncompatibilityError as error:
        return error.cause
    except Exception as error:
        return f"a test run raised {type(error).__name__}: {error}"
    finally:
        _probing_threads.remove(threading.get_ident())
    return None


@cache
def _get_success_directory() -> Path:
    """Return the directory for this pair of versions. The path tells apart checkouts that share a version."""
    location = compute_fingerprint([os.fsencode(ultralytics.__file__)])[:8]
    return get_cache_root() / "probes" / f"{version('yolo-postopt')}-{get_version()}-{location}"
