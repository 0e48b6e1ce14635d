"""Recognizing a checkpoint of a training with `postprocess=`, before anything heavy is imported."""

import zipfile
from collections.abc import Iterable

STATE_ATTRIBUTE = "yolo_postopt_state"


def has_training_state(paths: Iterable[str]) -> bool:
    """Whether any of `paths` is such a checkpoint. Its pickle is searched, not run."""
    for path in filter(zipfile.is_zipfile, paths):
        with zipfile.ZipFile(path) as archive:
            pickles = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
            if any(STATE_ATTRIBUTE.encode() in content for content in pickles):
                return True
    return False
