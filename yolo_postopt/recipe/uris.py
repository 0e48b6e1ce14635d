"""URIs that name a recipe in an MLflow store.

This package cannot access a store. The top-level package registers the function that does, so a deployment imports
MLflow only if it loads such a URI.
"""

import os
from collections.abc import Callable

# By URI prefix, the function that downloads a recipe and returns its local path.
DOWNLOADERS: dict[str, Callable[[str], os.PathLike[str]]] = {}


def find_downloader(source: str | os.PathLike[str]) -> Callable[[str], os.PathLike[str]] | None:
    """Return the registered function for `source`, or None if `source` is not a recipe URI."""
    scheme, separator, _ = os.fspath(source).partition(":/")
    return DOWNLOADERS.get(scheme + separator)
