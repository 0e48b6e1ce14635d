"""The keys `checksum` and `end`, by which a saved recipe shows that its file is whole.

The checksum covers only what a study has fitted, so that thresholds and other parameters can be edited by hand. Its
input is a stored format.
"""

import json
from collections.abc import Mapping
from typing import Any

from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import compute_fingerprint
from yolo_postopt.utils.validation import normalize_name

CHECKSUM_KEY = "checksum"
END_KEY = "end"
TRUNCATION_MESSAGE = "this tuned recipe is incomplete: the end of its file is missing. Copy the file again"
_DIGEST_LENGTH = 16


def compute_digest(values: Any) -> str:
    """Return the digest of JSON values. Its prefix keeps a YAML reader from taking it for a number."""
    content = json.dumps(values, sort_keys=True).encode()
    return "sha256-" + compute_fingerprint([content])[:_DIGEST_LENGTH]


def add_integrity_keys(values: Mapping[str, Any], checksum: str) -> dict[str, Any]:
    """Return a serialized recipe with the checksum after its version, and with `end` as its last key."""
    return {"version": values["version"], CHECKSUM_KEY: checksum, **values, END_KEY: True}


def split_integrity_keys(values: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return a serialized recipe without the keys `checksum` and `end`, and its checksum if it has one.

    Raises:
        PostoptError: If it has a checksum but no `end`, which shows that its file is truncated.
    """
    markers = {normalize_name(key): value for key, value in values.items() if _is_integrity_key(key)}
    if CHECKSUM_KEY in markers and normalize_name(markers.get(END_KEY)) != "true":
        raise PostoptError(f"{TRUNCATION_MESSAGE}; its last line is '{END_KEY}: true'")
    other_values = {key: value for key, value in values.items() if not _is_integrity_key(key)}
    return other_values, markers.get(CHECKSUM_KEY)


def validate_checksum(stored: str, actual: str) -> None:
    if normalize_name(stored) != normalize_name(actual):
        raise PostoptError(
            "this tuned recipe is damaged: its fitted weights or its 'trust' do not match its checksum. Copy the file "
            f"again or, if you changed those on purpose, delete the line '{CHECKSUM_KEY}'"
        )


def _is_integrity_key(key: object) -> bool:
    return normalize_name(key) in (CHECKSUM_KEY, END_KEY)
