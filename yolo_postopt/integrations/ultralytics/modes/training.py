"""Validating with a recipe during a training, and keeping `postprocess=` in its checkpoints for `resume`."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ultralytics.utils import RANK, YAML
from ultralytics.utils.checks import check_file

from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.arguments import drop_defaults, drop_none, resolve_arguments
from yolo_postopt.integrations.ultralytics.checkpoints import STATE_ATTRIBUTE
from yolo_postopt.integrations.ultralytics.model.origin import drop_origin
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.integrations.ultralytics.modes.classes import RecipeClass, create_recipe_class
from yolo_postopt.integrations.ultralytics.versions import create_incompatibility_error
from yolo_postopt.structures.model_spec import ModelSpec
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.redaction import redact_credentials

CALLBACK_EVENTS = ("on_pretrain_routine_end", "on_val_start", "on_train_end")
_INHERITED_BY_STUDY = ("split", "single_cls", "classes", "nms", "max_det", "overlap_mask", "mask_ratio", "plots")
_FUNCTION_PLACEHOLDER = "<function>"


def is_main_process() -> bool:
    return RANK in (-1, 0)


def _find_checkpoint(resume: str | Path) -> str:
    """Return the file that the trainer resumes. For a missing one, older releases take the latest run's checkpoint."""
    return check_file(resume, hard=False) or upstream.import_name("utils.files:get_latest_run", "resume=")()


def read_state(model: Any, resume: Any) -> dict[str, Any]:
    """Return `postprocess` and its options, from the interrupted training that `resume` continues; empty if none."""
    path = _find_checkpoint(resume) if isinstance(resume, str | Path) else None
    if path:
        module, checkpoint = upstream.import_name("nn.tasks:load_checkpoint", "resume=")(path)
    else:
        module = model.model
        checkpoint = model.ckpt or {}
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
    if trainer.resume and _get_validation_recipe(previous_state) != _get_validation_recipe(state):
        _reset_best_fitness(trainer)


def _get_validation_recipe(state: Mapping[str, Any]) -> Recipe | None:
    postprocess = state.get("postprocess")
    return postprocess if isinstance(postprocess, Recipe) else None


def _reset_best_fitness(trainer: Any) -> None:
    """Forget the fitness under another recipe, which is not comparable, and could keep `best.pt` at an old epoch."""
    trainer.best_fitness = None
    trainer.stopper.best_fitness = 0.0
    trainer.stopper.best_epoch = trainer.start_epoch
    if is_main_process() and trainer.best.exists():
        backup = shutil.copy(trainer.best, trainer.best.with_stem(f"best-before-epoch{trainer.start_epoch + 1}"))
        LOGGER.warning(f"postprocess= has changed, so the best fitness is reset. The former best.pt is {backup}")


def _to_json(value: Any) -> Any:
    if isinstance(value, Recipe):
        return value.to_dict()
    return _FUNCTION_PLACEHOLDER if callable(value) else str(value)


def _get_changed_arguments(trainer: Any) -> dict[str, Any]:
    """Return the trainer's arguments that are not defaults, with `max_det` as it was before the trainer raised it."""
    return drop_defaults(vars(trainer.args) | {"max_det": YAML.load(trainer.save_dir / "args.yaml")["max_det"]})


def replace_validator(recipe: Recipe, arguments: Mapping[str, Any], trainer: Any) -> None:
    """Make the trainer validate with `recipe`. `trainer.args` also has what came from `cfg=` or from a checkpoint."""
    explicit = _get_changed_arguments(trainer)
    explicit.pop("imgsz", None)
    explicit = drop_none(explicit | dict(arguments))
    for key in ("rect", "compile"):  # they apply to the training itself
        explicit.pop(key, None)
    # Other classes, or a conflicting argument, fail here and not after the first epoch.
    resolve_arguments(recipe, explicit, "train")
    compile_recipe(recipe, ModelSpec(tuple(map(str, trainer.data["names"].values()))), Mode.VAL)

    original = trainer.validator
    base: Any = type(original)
    validator_class = create_recipe_class(base, recipe, "validator")
    with calls.enter_call(calls.Call(recipe_class=validator_class, explicit_arguments=explicit)):
        trainer.validator = validator_class(original.dataloader, original.save_dir, original.args, original.callbacks)


def require_recipe_validator(validator: Any) -> None:
    """Raise `PostoptError` if a trainer validates without the recipe that `replace_validator` has given it."""
    if validator.training and not isinstance(type(validator), RecipeClass):
        raise create_incompatibility_error("train with a recipe", "its trainer does not use the recipe's validator")


def get_study_arguments(trainer: Any) -> dict[str, Any]:
    """Return the arguments of `tune` for a finished training."""
    args = trainer.args
    inherited = {key: value for key, value in _get_changed_arguments(trainer).items() if key in _INHERITED_BY_STUDY}
    if isinstance(args.fraction, list):  # a single number applies to the training images only
        inherited["fraction"] = args.fraction
    return inherited | {
        "model": trainer.best if trainer.best.exists() else trainer.last,
        "data": args.data,
        "imgsz": args.imgsz,
        "device": trainer.device,
        "project": trainer.save_dir,
        "name": "postopt",
    }
