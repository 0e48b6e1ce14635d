"""The releases of Ultralytics that are supported."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from yolo_postopt.utils.errors import PostoptError

# Inclusive. Before the first range, val matched boxes differently. Between the two, its interfaces changed often.
LEGACY_RANGE = (8, 4, 176), (8, 4, 190)
MIN_CURRENT_VERSION = (8, 4, 255)


def get_version() -> tuple[int, ...]:
    import ultralytics

    return tuple(map(int, re.findall(r"\d+", ultralytics.__version__)[:3]))


def create_version_error(cause: str) -> PostoptError:
    installed, first, last, current = (
        ".".join(map(str, version)) for version in (get_version(), *LEGACY_RANGE, MIN_CURRENT_VERSION)
    )
    return PostoptError(
        f"Ultralytics {installed} cannot be used: {cause}. Supported are {first} to {last}, and from {current} up to "
        "the release that pip installs with yolo-postopt; a newer one needs a newer yolo-postopt."
    )


@contextmanager
def require_ultralytics() -> Iterator[None]:
    """Wrap an import of this integration, so that an unsupported release raises `PostoptError`."""
    version = get_version()
    if version < MIN_CURRENT_VERSION and not LEGACY_RANGE[0] <= version <= LEGACY_RANGE[1]:
        raise create_version_error("it is too old" if version < LEGACY_RANGE[0] else "it is not supported")
    try:
        yield
    except ImportError as error:
        if (error.name or "").startswith("ultralytics"):
            raise create_version_error(str(error).split(" (")[0]) from None
        raise
