"""Opening the Optuna study: in memory, or in a database where processes share it and an interrupted one resumes."""

import hashlib
import json
import secrets
import time
from collections.abc import Mapping
from typing import Any

import optuna
from optuna.exceptions import DuplicatedStudyError
from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from yolo_postopt.study.config import TuningConfig
from yolo_postopt.utils.errors import PostoptError

_UNCOMPARED_SETTINGS = ("trials", "holdout", "quantize")  # trials at another precision are scored again
_NAMED_METHODS_KEY = "named_methods"
_SETTINGS_TIMEOUT = 2  # seconds
_MAX_ATTEMPTS = 3  # processes that start together race to create the tables


def _create_or_load(
    storage: str, name: str, sampler: BaseSampler, settings: Mapping[str, Any], *, is_default_name: bool
) -> tuple[optuna.Study, bool]:
    """Return the study, and whether this package created it. Nothing is written to any other."""
    try:
        study = optuna.create_study(storage=storage, study_name=name, direction="maximize", sampler=sampler)
    except DuplicatedStudyError:
        study = optuna.load_study(storage=storage, study_name=name, sampler=sampler)
        if study.user_attrs or study.trials or not is_default_name:
            # A process that has only just created the study is about to store its settings.
            deadline = time.monotonic() + _SETTINGS_TIMEOUT
            while not (study.user_attrs or study.trials) and time.monotonic() < deadline:
                time.sleep(0.1)
            stored = study.user_attrs.get("settings")
            return study, isinstance(stored, dict) and stored.keys() >= {"objective", "methods", "sampler"}
    study.set_user_attr("settings", settings)
    return study, True


def get_stored_settings(study: optuna.Study) -> dict[str, Any]:
    """Return the settings that the study was created with; none for one in memory."""
    return study.user_attrs.get("settings", {})


def open_optuna_study(config: TuningConfig, identity: Mapping[str, Any]) -> optuna.Study:
    """`identity` holds the fingerprints of the model and data, and whatever else determines the candidates."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # Processes that share a study would all propose the same trials from the same seed.
    seed = config.seed if config.storage is None else secrets.randbits(32)
    sampler = (RandomSampler if config.sampler == "random" else TPESampler)(seed=seed)
    if config.storage is None:
        return optuna.create_study(direction="maximize", sampler=sampler)

    def list_settings(stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
        settings = {**identity, **config.to_settings(stored)}
        return json.loads(
            json.dumps({key: value for key, value in settings.items() if key not in _UNCOMPARED_SETTINGS})
        )

    digest = hashlib.sha256(json.dumps([identity.get("model"), identity.get("data")]).encode()).hexdigest()[:12]
    name = config.study_name or f"yolo-postopt-{digest}"
    for attempt in range(_MAX_ATTEMPTS):
        try:
            study, is_compatible = _create_or_load(
                config.storage,
                name,
                sampler,
                list_settings() | {_NAMED_METHODS_KEY: bool(config.methods)},
                is_default_name=not config.study_name,
            )
            break
        except Exception as error:  # each database driver has its own exception types
            if attempt == _MAX_ATTEMPTS - 1:
                cause = str(error.__cause__ or error).splitlines()[0]
                raise PostoptError(f"cannot open storage={config.storage}: {cause}") from None
            time.sleep(0.5)
    if not is_compatible:
        raise PostoptError(f"the stored study '{name}' was not made by yolo-postopt. Pass another study_name=.")
    settings = list_settings(stored := get_stored_settings(study))
    if stored.get(_NAMED_METHODS_KEY) and not (config.methods or config.space):  # an option, so it must be repeated
        settings["methods"] = None
    compared_keys = sorted((stored.keys() | settings.keys()) - {*_UNCOMPARED_SETTINGS, _NAMED_METHODS_KEY})
    if differing_keys := [key for key in compared_keys if stored.get(key) != settings.get(key)]:
        details = "; ".join(f"{key} is {stored.get(key)} there and {settings.get(key)} here" for key in differing_keys)
        raise PostoptError(f"the stored study '{name}' has other settings: {details}. Pass another study_name=.")
    return study
