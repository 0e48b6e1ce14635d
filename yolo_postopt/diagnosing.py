"""The `doctor` command."""

import platform
from dataclasses import dataclass
from importlib.metadata import version

from yolo_postopt.integrations.ultralytics.versions import (
    TESTED_VERSIONS,
    UPGRADE_ADVICE,
    get_version,
    require_ultralytics,
)
from yolo_postopt.structures.model_spec import TASKS
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.options import Options, accept_options


class DoctorOptions(Options):
    """The command has no option."""


@dataclass(frozen=True)
class Diagnosis:
    """The result of `doctor`.

    Attributes:
        failures: By feature, such as `track`, and then by task, why it does not work. It is empty if all works.
    """

    failures: dict[str, dict[str, str]]

    @property
    def exit_status(self) -> int:
        """The command's exit status: 1 if any feature does not work, and else 0."""
        return int(bool(self.failures))


@accept_options(DoctorOptions)
def doctor(options: DoctorOptions) -> Diagnosis:
    """Test each feature with the installed Ultralytics on a tiny network, and print what works and why.

    Returns:
        The features that do not work.

    Raises:
        PostoptError: If this package cannot load the installed Ultralytics at all.
    """
    with require_ultralytics():
        from yolo_postopt.integrations.ultralytics.probes.features import FEATURES, find_incompatibility
        from yolo_postopt.plugin import register

    register()
    LOGGER.info(_describe_installation())
    failures = {}
    for name, feature in FEATURES.items():
        tasks = TASKS if feature.is_per_task else TASKS[:1]
        causes = {task: find_incompatibility(name, task, uses_disk_cache=False) for task in tasks}
        task_failures = {task: cause for task, cause in causes.items() if cause}
        if task_failures:
            failures[name] = task_failures
        LOGGER.info(_format_feature(name, feature.evidence, task_failures, len(tasks)))
    if failures:
        LOGGER.info(UPGRADE_ADVICE)
    return Diagnosis(failures)


def _describe_installation() -> str:
    status = "a tested release" if get_version() in TESTED_VERSIONS else "an untested release"
    return (
        f"yolo-postopt {version('yolo-postopt')} with Ultralytics {get_version()} ({status}), "
        f"torch {version('torch')} and Python {platform.python_version()}"
    )


def _format_feature(name: str, evidence: str, failures: dict[str, str], task_count: int) -> str:
    if not failures:
        return f"{name:<10} works: {evidence}"
    tasks_by_cause: dict[str, list[str]] = {}
    for task, cause in failures.items():
        tasks_by_cause.setdefault(cause, []).append(task)
    lines = [f"{name:<10} REFUSED" + ("" if len(failures) == task_count else " for some tasks")]
    lines += [f"{'':<10} {', '.join(tasks)}: {cause}" for cause, tasks in tasks_by_cause.items()]
    return "\n".join(lines)
