"""Running the `yolo` command with arguments that its parser would reject. They bypass it, to the call that it makes."""

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ultralytics import cfg
from ultralytics.utils.checks import check_yaml

from yolo_postopt.integrations.ultralytics.arguments import drop_defaults, is_ultralytics_argument, validate_values


@dataclass
class _CommandLine:
    """A running `yolo` command.

    Attributes:
        extra_arguments: Those that Ultralytics' parser would reject, until a call takes them.
        implicit_keys: The arguments that reach the call only because a `cfg=` file repeats their defaults.
    """

    extra_arguments: dict[str, Any] = field(default_factory=dict)
    implicit_keys: Collection[str] = ()
    exit_status: int = 0


_stack = [_CommandLine()]


def take_command_line_arguments() -> dict[str, Any]:
    """Return the extra arguments of the running command, to the first caller only."""
    command_line = _stack[-1]
    arguments = command_line.extra_arguments
    command_line.extra_arguments = {}
    return arguments


def drop_implicit_arguments(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key not in _stack[-1].implicit_keys}


def set_exit_status(exit_status: int) -> None:
    _stack[-1].exit_status = exit_status


def run_yolo(argv: Sequence[str], parsed: Mapping[str, Any], extra_arguments: Mapping[str, Any]) -> int:
    """Run `yolo` with `argv`, whose `key=value` pairs are `parsed`, and return its exit status."""
    validate_values({key: value for key, value in parsed.items() if is_ultralytics_argument(key)})
    from_file = cfg.cfg2dict(check_yaml(parsed["cfg"])) if parsed.get("cfg") else {}
    implicit_keys = from_file.keys() - drop_defaults(from_file).keys() - parsed.keys() - set(argv)
    _stack.append(_CommandLine(dict(extra_arguments), implicit_keys))
    try:
        sys.argv[:] = ["yolo", *argv]  # in place, because Ultralytics holds a reference to this list
        cfg.entrypoint()
        return _stack[-1].exit_status
    finally:
        _stack.pop()
