"""Garbage collector settings for every Python process that the tests start; `conftest.py` puts this on `PYTHONPATH`.

With the defaults, a process spends a quarter of its import time traversing the objects of torch and MLflow, and
traverses them again at exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
