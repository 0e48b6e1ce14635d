"""Validating with a recipe during a training, and keeping `postprocess=` in its checkpoints for `resume`."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ultralytics.nn.tasks import load_checkpoint
from ultralytics.utils import RANK, YAML
from ultralytics.utils.checks import check_file

from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.integrations.ultralytics.arguments import drop_defaults
from yolo_postopt.integrations.ultralytics.checkpoints import STATE_ATTRIBUTE
from yolo_postopt.integrations.ultralytics.model.origin import drop_origin
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.integrations.ultralytics.modes.factories import create_recipe_class
from yolo_postopt.structures.model_spec import ModelSpec
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.redaction import redact_credentials

_INHERITED_BY_STUDY = ("split", "single_cls", "classes", "nms", "max_det", "overlap_mask", "mask_ratio", "plots")
_FUNCTION_PLACEHOLDER = "<function>"


def is_main_process() -> bool:
    return RANK in (-1, 0)


def read_state(model: Any, resume: Any) -> dict[str, Any]:
    """Return `postprocess` and its options, from the interrupted training that `resume` continues; empty if none."""
    if isinstance(resume, str | Path) and (path := check_file(resume, hard=False)):  # as the trainer finds it
        module, checkpoint = load_checkpoint(path)
    else:
        module, checkpoint = model.model, model.ckpt or {}
    if not resume or checkpoint.get("optimizer") is None:  # Ultralytics then starts a new training
        return {}
    state = json.loads(getattr(module, STATE_ATTRIBUTE, "{}"))
    if isinstance(state.get("postprocess", ""), str):
        return state
    return {"postprocess": drop_origin(Recipe(**state["postprocess"]))}


def validate_resumable(state: Mapping[str, Any]) -> None:
    if state.get("objective") == _FUNCTION_PLACEHOLDER:
        raise PostoptError(
            "this training tunes for a Python function, which no checkpoint holds: pass objective= again"
        )


def record_state(state: Mapping[str, Any], previous_state: Mapping[str, Any], trainer: Any) -> None:
    """Attach `state` to the model that checkpoints save, as JSON text, so that they load without this package."""
    # Checkpoints are shared, so they get no URL with credentials.
    public = {
        key: value for key, value in state.items() if not isinstance(value, str) or redact_credentials(value) == value
    }
    if trainer.ema:
        setattr(trainer.ema.ema, STATE_ATTRIBUTE, json.dumps(public, default=_to_json))
    old, new = (None if (value := item.get("postprocess")) == "tune" else value for item in (previous_state, state))
    if trainer.resume and old != new:
        # Fitness under another recipe is not comparable, and could keep `best.pt` at an old epoch.
        trainer.best_fitness, trainer.stopper.best_fitness, trainer.stopper.best_epoch = None, 0.0, trainer.start_epoch
        if is_main_process() and trainer.best.exists():
            backup = shutil.copy(trainer.best, trainer.best.with_stem(f"best-before-epoch{trainer.start_epoch + 1}"))
            LOGGER.warning(f"postprocess= has changed, so the best fitness is reset. The former best.pt is {backup}")


def _to_json(value: Any) -> Any:
    return value.to_dict() if isinstance(value, Recipe) else _FUNCTION_PLACEHOLDER if callable(value) else str(value)


def _get_changed_arguments(trainer: Any) -> dict[str, Any]:
    """Return the trainer's arguments that are not defaults, with `max_det` as it was before the trainer raised it."""
    return drop_defaults(vars(trainer.args) | {"max_det": YAML.load(trainer.save_dir / "args.yaml")["max_det"]})


def replace_validator(recipe: Recipe, arguments: Mapping[str, Any], trainer: Any) -> None:
    """Make the trainer validate with `recipe`. `trainer.args` also has what came from `cfg=` or from a checkpoint."""
    original = trainer.validator
    base: Any = type(original)
    explicit = {key: value for key, value in _get_changed_arguments(trainer).items() if key != "imgsz"} | dict(
        arguments
    )
    with calls.declare_arguments({key: value for key, value in explicit.items() if key not in ("rect", "compile")}):
        validator_class = create_recipe_class(base, recipe, "validator")
        trainer.validator = validator_class(original.dataloader, original.save_dir, original.args, original.callbacks)
    # A recipe for other classes fails here, and not after the first epoch.
    compile_recipe(recipe, ModelSpec(tuple(map(str, trainer.data["names"].values()))), Mode.VAL)


def get_study_arguments(trainer: Any) -> dict[str, Any]:
    """Return the arguments of `tune` for a finished training."""
    args, changed = trainer.args, _get_changed_arguments(trainer)
    inherited = {key: value for key, value in changed.items() if key in _INHERITED_BY_STUDY}
    if isinstance(args.fraction, list):  # a single number applies to the training images only
        inherited["fraction"] = args.fraction
    return inherited | {
        "model": trainer.best if trainer.best.exists() else trainer.last, "data": args.data, "imgsz": args.imgsz,
        "device": trainer.device, "project": trainer.save_dir, "name": "postopt",
    }  # fmt: skip
