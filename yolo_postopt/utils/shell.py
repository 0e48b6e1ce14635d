"""Quoting of arguments for the user's shell."""

import re
import shlex
import sys

_CMD_ESCAPES = {'"': '""', "%": '"^%"', "": ""}


def quote_argument(value: object) -> str:
    """Quote `value` as one argument of a POSIX shell or, on Windows, of `cmd.exe`."""
    text = str(value)
    if sys.platform != "win32":
        return shlex.quote(text)
    if re.fullmatch(r"[\w.:/\\+-]+", text):
        return text
    # Backslashes escape a quote that follows them, and `%NAME%` expands even inside quotes.
    escaped = re.sub(r'(\\*)("|%|$)', lambda match: match[1] * 2 + _CMD_ESCAPES[match[2]], text)
    return f'"{escaped}"'


def format_command(program: str, **arguments: object) -> str:
    """Return a command line with quoted `key=value` arguments."""
    return " ".join([program, *(f"{key}={quote_argument(value)}" for key, value in arguments.items())])
