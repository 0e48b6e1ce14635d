"""Replacing an attribute of another library's object for a limited time."""

from collections.abc import Iterator
from contextlib import contextmanager

_MISSING = object()


@contextmanager
def override_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Within the block, the attribute `name` of the instance, class or module `owner` is `value`."""
    original = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
