"""Parsing `key=value` arguments in the syntax of the `yolo` command, without importing Ultralytics."""

import ast
from collections.abc import Sequence
from typing import Any

from yolo_postopt.utils.errors import PostoptError

_TEXT_KEYS = (
    "model",
    "data",
    "source",
    "postprocess",
    "predictions",
    "labels",
    "output",
    "study",
    "study_name",
)
_OPTIONAL_TEXT_KEYS = ("project", "name", "register_model")  # `name=1` is a string, and `name=None` selects the default
_CONSTANTS = {"true": True, "false": False, "none": None}


def join_arguments(argv: Sequence[str]) -> list[str]:
    """Rejoin what the shell has split: `key = value`, `key= value`, `key=[1, 2]` and `key={a: 1}`."""
    arguments: list[str] = []
    for index, item in enumerate(argv):
        if arguments and (argv[index - 1] == "=" or _continues_argument(arguments[-1], item)):
            arguments[-1] += item
        else:
            arguments.append(item)
    return arguments


def _continues_argument(argument: str, item: str) -> bool:
    """Return whether `item` of `argv` is a further part of the `argument` before it."""
    lacks_value = argument.endswith("=") and argument.count("=") == 1
    return item.startswith("=") or (lacks_value and "=" not in item) or _has_unclosed_bracket(argument)


def _has_unclosed_bracket(argument: str) -> bool:
    """Return whether the value of `argument` starts a list or a mapping, and does not end it."""
    value = argument.partition("=")[2]
    return any(
        value.startswith(opening) and argument.count(opening) > argument.count(closing)
        for opening, closing in ("[]", "{}")
    )


def parse_argument(argument: str) -> tuple[str, Any]:
    """Return the key and value of one argument. A value that is no Python literal is a string."""
    key, _, text = argument.removeprefix("--").removesuffix(",").partition("=")
    text = text.strip()
    if not text:
        raise PostoptError(f"'{argument}' has no value; arguments are key=value")
    key = key.strip().replace("-", "_")
    if key in _TEXT_KEYS or (key in _OPTIONAL_TEXT_KEYS and text.lower() != "none"):
        return key, text
    if text.lower() in _CONSTANTS:
        return key, _CONSTANTS[text.lower()]
    if key == "groups":  # a regular expression, such as `[12]`, may also be a valid literal
        return key, text
    try:
        return key, ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return key, text
