"""Recognizing a checkpoint of a training with `postprocess=`, before anything heavy is imported."""

import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

STATE_ATTRIBUTE = "yolo_postopt_state"


def may_resume_with_recipe(arguments: Mapping[str, str]) -> bool:
    """Return whether the `key=value` arguments of `yolo`, or its `cfg=` file, may resume such a checkpoint."""
    if (config_path := Path(arguments.get("cfg", "")).expanduser()).is_file():
        from ultralytics.utils import YAML

        arguments = YAML.load(config_path) | dict(arguments)
    if str(arguments.get("resume")).lower() in ("none", "false"):
        return False
    sources = [str(arguments.get(key)) for key in ("model", "resume")]
    is_remote = any("://" in source for source in sources)  # it cannot be searched before it is downloaded
    return is_remote or _has_training_state(Path(source).expanduser() for source in sources)


def _has_training_state(paths: Iterable[Path]) -> bool:
    """Return whether any of `paths` is such a checkpoint. Its pickle is searched, not run."""
    for path in filter(zipfile.is_zipfile, paths):
        with zipfile.ZipFile(path) as archive:
            pickles = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
            if any(STATE_ATTRIBUTE.encode() in content for content in pickles):
                return True
    return False
