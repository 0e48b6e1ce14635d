"""Removal of credentials from text that is printed or stored."""

import re
from collections.abc import Mapping
from typing import Any

_MASK = "***"
_SCHEME_END = r"(?:://|\b(?:https?|rtsps?|s3|gs):[/\\](?!/))"  # a URL that was taken for a path has one separator
# A password may hold any character, so the user part ends at the last `@`. That of `sqlite:////a@b` is part of a path.
_USER_PART = re.compile(rf"(?P<start>{_SCHEME_END})(?!/)(?P<user>\S*|[^\s/:@]*:(?!\d+\b)[^\n/]*?\S*)@(?P<rest>\S*)")
# Libraries also quote a query without its scheme and host. Closing punctuation is not part of it.
_QUERY = re.compile(rf"""({_SCHEME_END}[^\s?]*\?|\?(?=[\w.%-]+=))\S+?(?=['",:;.)]*(?:\s|</|$))""")
_KEYWORD = re.compile(r"(?i)\b(password|passwd|pwd|token)=[^&\s'\"]+")
_MIN_FRAGMENT_LENGTH = 4


def redact_credentials(text: str) -> str:
    """Replace the user part and the query of every URL in `text` with `***`."""
    passwords = [match["user"].rpartition(":")[2] for match in _USER_PART.finditer(text)]
    text = _USER_PART.sub(_mask_user_part, text)
    text = _QUERY.sub(rf"\1{_MASK}", text)
    # A driver that splits the URL at another character quotes a fragment of the password as the host or the port.
    for fragment in re.findall(rf"\w{{{_MIN_FRAGMENT_LENGTH},}}", " ".join(passwords)):
        text = re.sub(rf"\b{fragment}\b(?!://)", _MASK, text)
    return _KEYWORD.sub(rf"\1={_MASK}", text)


def _mask_user_part(match: re.Match[str]) -> str:
    """Return the replacement for a match of `_USER_PART`."""
    if "?" in match["user"]:  # the `@` may belong to the query, so what follows it may be secret too
        return match["start"] + _MASK
    return f"{match['start']}{_MASK}@{match['rest']}"


def redact_values(value: Any) -> Any:
    """Return nested mappings and sequences as JSON values, with `redact_credentials` applied to all text."""
    if isinstance(value, Mapping):
        return {key: redact_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redact_values, value))
    return value if isinstance(value, int | float | None) else redact_credentials(str(value))
