"""The steps of a recipe. Every module in this package is imported, and its `Step` subclass registers itself."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
