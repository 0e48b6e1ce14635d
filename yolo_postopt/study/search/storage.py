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
_REQUIRED_SETTINGS = {"objective", "methods", "sampler"}  # every release has stored these
_NAMED_METHODS_KEY = "named_methods"
_SETTINGS_TIMEOUT = 2  # seconds
_MAX_ATTEMPTS = 3  # processes that start together race to create the tables


def get_stored_settings(study: optuna.Study) -> dict[str, Any]:
    """Return the settings that the study was created with; none for one in memory."""
    return study.user_attrs.get("settings", {})


def open_optuna_study(config: TuningConfig, identity: Mapping[str, Any]) -> optuna.Study:
    """Return a new study in memory, or create or resume the one in `config.storage`.

    Args:
        config: The options of the study.
        identity: The fingerprints of the model and data, and whatever else determines the candidates.

    Raises:
        PostoptError: If the storage cannot be opened, or its study is foreign or has other settings.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = _create_sampler(config)
    if config.storage is None:
        return optuna.create_study(direction="maximize", sampler=sampler)
    study = _open_with_retries(config, identity, sampler)
    _validate_settings(study, config, identity)
    return study


def _create_sampler(config: TuningConfig) -> BaseSampler:
    # Processes that share a study would all propose the same trials from the same seed.
    seed = config.seed if config.storage is None else secrets.randbits(32)
    if config.sampler == "random":
        return RandomSampler(seed=seed)
    return TPESampler(seed=seed)


def _derive_study_name(identity: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps([identity.get("model"), identity.get("data")]).encode()).hexdigest()
    return f"yolo-postopt-{digest[:12]}"


def _create_settings(
    config: TuningConfig, identity: Mapping[str, Any], stored_settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return the settings that a resumed study must match, as they read after a round trip through JSON."""
    settings = {**identity, **config.to_settings(stored_settings)}
    compared_settings = {key: value for key, value in settings.items() if key not in _UNCOMPARED_SETTINGS}
    return json.loads(json.dumps(compared_settings))


def _open_with_retries(config: TuningConfig, identity: Mapping[str, Any], sampler: BaseSampler) -> optuna.Study:
    name = config.study_name or _derive_study_name(identity)
    for attempt in range(_MAX_ATTEMPTS):
        try:
            settings = _create_settings(config, identity) | {_NAMED_METHODS_KEY: bool(config.methods)}
            study, is_new = _create_or_load(config, name, sampler)
            if is_new:
                study.set_user_attr("settings", settings)
            is_foreign = not is_new and not _has_required_settings(study)
            break
        except Exception as error:  # each database driver has its own exception types
            if attempt == _MAX_ATTEMPTS - 1:
                cause = str(error.__cause__ or error).splitlines()[0]
                raise PostoptError(f"cannot open storage={config.storage}: {cause}") from None
            time.sleep(0.5)
    if is_foreign:
        raise PostoptError(f"the stored study '{name}' was not made by yolo-postopt. Pass another study_name=.")
    return study


def _create_or_load(config: TuningConfig, name: str, sampler: BaseSampler) -> tuple[optuna.Study, bool]:
    """Return the study, and whether it is new. Only a new study may be written to, as any other may be foreign."""
    try:
        return optuna.create_study(storage=config.storage, study_name=name, direction="maximize", sampler=sampler), True
    except DuplicatedStudyError:
        study = optuna.load_study(storage=str(config.storage), study_name=name, sampler=sampler)
    if _is_empty(study) and not config.study_name:  # no other program uses the derived name
        return study, True
    # A process that has only just created the study is about to store its settings.
    deadline = time.monotonic() + _SETTINGS_TIMEOUT
    while _is_empty(study) and time.monotonic() < deadline:
        time.sleep(0.1)
    return study, False


def _is_empty(study: optuna.Study) -> bool:
    return not (study.user_attrs or study.trials)


def _has_required_settings(study: optuna.Study) -> bool:
    settings = study.user_attrs.get("settings")
    return isinstance(settings, dict) and settings.keys() >= _REQUIRED_SETTINGS


def _validate_settings(study: optuna.Study, config: TuningConfig, identity: Mapping[str, Any]) -> None:
    stored = get_stored_settings(study)
    settings = _create_settings(config, identity, stored)
    if stored.get(_NAMED_METHODS_KEY) and not (config.methods or config.space):  # an option, so it must be repeated
        settings["methods"] = None
    compared_keys = sorted((stored.keys() | settings.keys()) - {*_UNCOMPARED_SETTINGS, _NAMED_METHODS_KEY})
    differing_keys = [key for key in compared_keys if stored.get(key) != settings.get(key)]
    if differing_keys:
        details = "; ".join(f"{key} is {stored.get(key)} there and {settings.get(key)} here" for key in differing_keys)
        raise PostoptError(
            f"the stored study '{study.study_name}' has other settings: {details}. Pass another study_name=."
        )
