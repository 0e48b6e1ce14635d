"""Priors that have never seen the dataset on which a benchmark scores them."""

import hashlib
import sys
from functools import cache
from pathlib import Path

from common import copy_fixtures

from yolo_postopt.inference.plan import compile_recipe
from yolo_postopt.steps import refine

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
import train_prior

_FILE_NAME = f"{refine.LATEST_PRIOR}.npz"
_DIGEST = hashlib.sha256((refine.PRIOR_DIRECTORY / _FILE_NAME).read_bytes()).hexdigest()[:8]
_load_examples = cache(train_prior.load_examples)


def exclude_from_prior(dataset_name):
    """Replace the prior in this process with one that is trained in the same way on all other datasets."""
    directory = copy_fixtures() / "priors" / _DIGEST / dataset_name
    if not (directory / _FILE_NAME).exists():
        examples = [item for item in _load_examples() if item[0] != dataset_name]
        train_prior.save_prior(train_prior.train_prior(examples), directory / _FILE_NAME)
    refine.PRIOR_DIRECTORY = directory
    refine.load_prior.cache_clear()
    compile_recipe.cache_clear()
