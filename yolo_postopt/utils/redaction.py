"""Removal of credentials from text that is printed or stored."""

import re


def redact_credentials(text: str) -> str:
    """Replace the password or token of every URL in `text` with `***`."""
    text = re.sub(r"(://[^/:@\s]*:)\S*@", r"\1***@", text)
    return re.sub(r"(?i)\b(password|passwd|pwd|token)=[^&\s]*", r"\1=***", text)
