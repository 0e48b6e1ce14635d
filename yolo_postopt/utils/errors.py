"""The exception for invalid input."""

from collections.abc import Iterable
from difflib import get_close_matches

from yolo_postopt.utils.redaction import redact_credentials

_MAX_LISTED_NAMES = 30


class PostoptError(ValueError):
    """Invalid input. The message names the cause; commands print it without a traceback and exit with status 2."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(redact_credentials(item) if isinstance(item, str) else item for item in arguments))


class CheckError(PostoptError):
    """The input is valid, but its result has failed a check."""

    exit_status = 1


def create_unknown_name_error(kind: str, name: object, valid_names: Iterable[object]) -> PostoptError:
    """Return the error for a `name` that is not in `valid_names`, suggesting the closest valid one."""
    names = [str(valid_name) for valid_name in valid_names]
    closest = get_close_matches(str(name), names, n=1)
    listing = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        listing += ", ..."
    hint = f"Did you mean '{closest[0]}'?" if closest else f"Valid: {listing}."
    return PostoptError(f"unknown {kind} '{name}'. {hint}")
