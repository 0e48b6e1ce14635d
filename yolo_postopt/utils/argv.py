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


def join_arguments(arguments: Sequence[str]) -> list[str]:
    """Rejoin what the shell has split: `key = value`, `key= value`, `key=[1, 2]` and `key={a: 1}`."""
    words: list[str] = []
    for index, argument in enumerate(arguments):
        previous = words[-1] if words else None
        if previous is not None and (
            argument.startswith("=")
            or arguments[index - 1] == "="
            or (previous.endswith("=") and previous.count("=") == 1 and "=" not in argument)
            or any(
                previous.partition("=")[2].startswith(start) and previous.count(start) > previous.count(end)
                for start, end in ("[]", "{}")
            )
        ):
            words[-1] += argument
        else:
            words.append(argument)
    return words


def parse_argument(word: str) -> tuple[str, Any]:
    """Return the key and value of one argument. A value that is no Python literal is a string."""
    key, _, text = (item.strip() for item in word.removeprefix("--").removesuffix(",").partition("="))
    if not text:
        raise PostoptError(f"'{word}' has no value; arguments are key=value")
    key = key.replace("-", "_")
    if key in _TEXT_KEYS or (key in _OPTIONAL_TEXT_KEYS and text.lower() != "none"):
        return key, text
    if text.lower() in _CONSTANTS:
        return key, _CONSTANTS[text.lower()]
    try:
        return key, text if key == "groups" else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return key, text
