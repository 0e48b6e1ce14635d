"""The installed release of Ultralytics, and the error for one that does not behave as this package requires."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from yolo_postopt.utils.errors import PostoptError

MIN_VERSION = "8.4.176"  # before it, val matched boxes to labels in another way
# The releases that have passed the contract tests. On any other, each feature is probed on its first use.
TESTED_VERSIONS = ("8.4.176", "8.4.190", "8.4.255", "8.4.277", "8.4.279")
UPGRADE_ADVICE = f"Upgrade yolo-postopt, or run: pip install ultralytics=={TESTED_VERSIONS[-1]}"


class IncompatibilityError(PostoptError):
    """The installed Ultralytics does not behave as one feature of this package requires.

    Attributes:
        cause: What differs, as a clause about Ultralytics.
    """

    cause = ""


def get_version() -> str:
    import ultralytics

    return ultralytics.__version__


def create_incompatibility_error(feature: str, cause: str) -> IncompatibilityError:
    error = IncompatibilityError(
        f"{feature} cannot be used with Ultralytics {get_version()}: {cause}. `yolo-postopt doctor` lists what works. "
        f"{UPGRADE_ADVICE}"
    )
    error.cause = cause
    return error


@contextmanager
def require_ultralytics() -> Iterator[None]:
    """Wrap an import of this integration, so that a release that it cannot import raises `PostoptError`."""
    if _parse_version(get_version()) < _parse_version(MIN_VERSION):
        raise create_incompatibility_error("yolo-postopt", f"it is older than {MIN_VERSION}")
    try:
        yield
    except ImportError as error:
        if not (error.name or "").startswith("ultralytics"):
            raise
        cause = str(error).split(" (")[0]
        raise create_incompatibility_error("yolo-postopt", cause) from None


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
