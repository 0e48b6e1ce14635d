"""Recognizing a checkpoint of a training with `postprocess=`, before anything heavy is imported."""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

STATE_ATTRIBUTE = "yolo_postopt_state"


def may_resume_with_recipe(arguments: Mapping[str, str]) -> bool:
    """Return whether the `key=value` arguments of `yolo`, or its `cfg=` file, may resume such a checkpoint."""
    config_path = Path(arguments.get("cfg", "")).expanduser()
    if config_path.is_file():
        from ultralytics.utils import YAML

        arguments = YAML.load(config_path) | dict(arguments)
    resume = str(arguments.get("resume"))
    if resume.lower() in ("none", "false"):
        return False
    if resume.lower() not in ("", "true") and not Path(resume).is_file():  # older releases then resume the latest run
        return True
    locations = [str(arguments.get(key)) for key in ("model", "resume")]
    is_remote = any("://" in location for location in locations)  # it cannot be searched before it is downloaded
    return is_remote or _has_training_state(Path(location).expanduser() for location in locations)


def _has_training_state(paths: Iterable[Path]) -> bool:
    """Return whether any of `paths` is such a checkpoint. Its pickle is searched, not run."""
    for path in filter(zipfile.is_zipfile, paths):
        with zipfile.ZipFile(path) as archive:
            pickles = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
            if any(STATE_ATTRIBUTE.encode() in content for content in pickles):
                return True
    return False
