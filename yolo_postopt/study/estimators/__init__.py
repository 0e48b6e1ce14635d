"""Estimators, which fit the learned steps. Every module here is imported, and its `Estimator` registers itself."""

import pkgutil
from importlib import import_module

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
