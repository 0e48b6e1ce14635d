"""What `postprocess=` does in Ultralytics' `val`, `predict`, `track`, `train` and `export`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from yolo_postopt.inference.deployment import Recipe, RecipeSource
from yolo_postopt.integrations.ultralytics.settings import is_mlflow_enabled
from yolo_postopt.integrations.ultralytics.versions import require_ultralytics
from yolo_postopt.recipe.views import InputConfig
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import LOGGER

with require_ultralytics():
    from yolo_postopt.integrations.ultralytics import upstream
    from yolo_postopt.integrations.ultralytics.arguments import is_ultralytics_argument, resolve_arguments
    from yolo_postopt.integrations.ultralytics.model.adapter import validate_task
    from yolo_postopt.integrations.ultralytics.model.loading import Role, get_default_class
    from yolo_postopt.integrations.ultralytics.model.origin import drop_origin, load_recipe
    from yolo_postopt.integrations.ultralytics.modes import calls, training
    from yolo_postopt.integrations.ultralytics.modes.classes import create_recipe_class
    from yolo_postopt.integrations.ultralytics.plugin import command_line, patching, routing
    from yolo_postopt.integrations.ultralytics.probes.features import require_feature

_SELECTED_BY_STUDY = ("iou", "agnostic_nms", "augment")
_Method = Callable[..., Any]
_Callbacks = list[tuple[str, Callable[[Any], None]]]  # pairs of an event and its callback


def register() -> None:
    """Let `val`, `predict`, `track`, `train`, `export` and the solutions of Ultralytics accept `postprocess=`.

    Calls without that argument are unchanged. Calling this again has no effect.
    """
    patching.patch_methods(
        {"val": _run_val, "predict": _run_predict, "track": _run_predict, "train": _run_train, "export": _run_export}
    )


def validator(recipe: RecipeSource, task: str = "detect") -> type:
    """Create a validator that post-processes with a recipe, without `register`.

    Args:
        recipe: A preset's name, a recipe file or a `Recipe`.
        task: The model's task: `detect`, `segment`, `pose` or `obb`.

    Returns:
        The class to pass as `model.val(validator=...)`.

    Raises:
        PostoptError: If the recipe or the task is invalid.
    """
    return _create_task_class(recipe, task, "validator")


def predictor(recipe: RecipeSource, task: str = "detect") -> type:
    """Create a predictor that post-processes with a recipe, without `register`.

    Args:
        recipe: A preset's name, a recipe file or a `Recipe`.
        task: The model's task: `detect`, `segment`, `pose` or `obb`.

    Returns:
        The class to pass as `model.predict(predictor=...)`.

    Raises:
        PostoptError: If the recipe or the task is invalid.
    """
    return _create_task_class(recipe, task, "predictor")


def _create_task_class(recipe: RecipeSource, task: str, role: Role) -> type:
    validate_task(task)
    recipe_class = routing.load_recipe_class(upstream.get_task_class(task, role), load_recipe(recipe), role)
    require_feature("val" if role == "validator" else "predict", task)
    return recipe_class


def tune_callback(**options: Any) -> Callable[[Any], None]:
    """Create a callback that tunes `best.pt` after a training. A failed study does not fail the training.

    Args:
        **options: Options of `tune`, other than `model` and `data`.

    Returns:
        The callback, for `model.add_callback("on_train_end", ...)`.

    Raises:
        PostoptError: If an option is invalid.
    """
    from yolo_postopt.integrations.mlflow.environment import disable_telemetry
    from yolo_postopt.options import StudyOptions

    StudyOptions.parse(options).get_ultralytics_arguments()
    disable_telemetry()
    return partial(_tune_after_training, options)  # picklable, for training on several GPUs


def _tune_after_training(options: Mapping[str, Any], trainer: Any) -> None:
    if not training.is_main_process():
        return
    try:
        from yolo_postopt.tuning import tune

        study = tune(**training.get_study_arguments(trainer) | dict(options))
        command_line.set_exit_status(study.exit_status)
    except Exception as error:
        LOGGER.warning(f"yolo-postopt: the study failed, and the training is not affected: {error}")


def _validate_study_classes(options: Mapping[str, Any], trainer: Any) -> None:
    """Reject an unknown class in the study's options before the training, and not after it."""
    from yolo_postopt.objectives.definitions import create_objective
    from yolo_postopt.options import StudyOptions

    create_objective(StudyOptions.parse(options), tuple(map(str, trainer.data["names"].values())))


def list_study_keywords() -> list[str]:
    """Return the options of a study that Ultralytics does not know."""
    from yolo_postopt.options import StudyOptions

    return [name for name in StudyOptions.list_options() if not is_ultralytics_argument(name)]


def _pop_study_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: kwargs.pop(name) for name in list_study_keywords() if name in kwargs}


def _get_explicit_arguments(model: Any, kwargs: Mapping[str, Any], *, is_val: bool) -> dict[str, Any]:
    return calls.merge_model_overrides(model, command_line.drop_implicit_arguments(kwargs), is_val=is_val)


def _run_predict(model: Any, method: _Method, postprocess: Any, kwargs: dict[str, Any]) -> Any:
    if patching.is_study_request(postprocess):
        raise PostoptError("postprocess=tune needs labels, so it works with val and train; give predict its recipe")
    if kwargs.get("visual_prompts"):
        raise PostoptError("postprocess= cannot be used with visual_prompts=; set the classes first, then predict")
    base = kwargs.get("predictor") or get_default_class(model, "predictor")
    predictor_class = create_recipe_class(base, load_recipe(postprocess), "predictor")
    explicit = _get_explicit_arguments(model, kwargs, is_val=False)
    kwargs.pop(calls.STRICT_THRESHOLDS, None)
    return method(model, **kwargs | {"predictor": predictor_class, routing.EXPLICIT_ARGUMENTS: explicit})


def _run_export(model: Any, method: _Method, postprocess: Any, kwargs: dict[str, Any]) -> str:
    if patching.is_study_request(postprocess):
        raise PostoptError("postprocess=tune works with val and train; run tune with format=, and export its recipe")
    recipe = load_recipe(postprocess)
    require_feature("export", model.task)
    from yolo_postopt.exporting import export_model

    return export_model(model, recipe, _get_explicit_arguments(model, kwargs, is_val=False))


def _tune_before_val(model: Any, kwargs: dict[str, Any], options: dict[str, Any]) -> Any:
    """Run the study. With `project` or `name`, it is saved to `postopt` in the validation's directory."""
    from yolo_postopt.options import StudyOptions
    from yolo_postopt.tuning import tune

    explicit = _get_explicit_arguments(model, kwargs, is_val=True)
    for name in _SELECTED_BY_STUDY:
        if explicit.get(name):
            raise PostoptError(f"{name}= cannot be used with postprocess=tune, which chooses the post-processing")
    if explicit.get("rect") is False:
        raise PostoptError("rect=False cannot be used with postprocess=tune; format=onnx tunes on a fixed input shape")
    resolve_arguments(Recipe(steps=(), input=InputConfig()), explicit, "val")  # rejects now what val would later

    inherited_names = (*StudyOptions.list_forwarded(), "split", "seed", "plots", "format")
    options = options | {name: explicit[name] for name in inherited_names if name in explicit}
    if explicit.keys() & {"project", "name", "save_dir"}:
        kwargs["save_dir"] = patching.get_validation_directory(model, explicit)
        options |= {"project": kwargs["save_dir"], "name": "postopt", "exist_ok": True}
    elif "exist_ok" in explicit:
        options["exist_ok"] = explicit["exist_ok"]
    study = tune(model, kwargs.get("data") or model.overrides.get("data"), **options)
    kwargs.pop("imgsz", None)  # the recipe has it now, rounded to the model's stride
    command_line.set_exit_status(study.exit_status)
    return study


def _pop_mlflow_option(kwargs: dict[str, Any]) -> bool | None:
    if "mlflow" not in kwargs:
        return None
    from yolo_postopt.options import LoggingOptions

    return LoggingOptions.parse({"mlflow": kwargs.pop("mlflow")}).mlflow


def _run_val(model: Any, method: _Method, postprocess: Any, kwargs: dict[str, Any]) -> Any:
    base = kwargs.get("validator") or get_default_class(model, "validator")
    study = None
    if patching.is_study_request(postprocess):
        options = _pop_study_options(kwargs)
        study = _tune_before_val(model, kwargs, options)
        mlflow_option = options.get("mlflow")
        recipe = study.recipe
        recipe_name = "tune"
    else:
        mlflow_option = _pop_mlflow_option(kwargs)
        recipe = load_recipe(postprocess)
        recipe_name = "recipe" if isinstance(postprocess, Recipe) else str(postprocess)

    explicit = _get_explicit_arguments(model, kwargs, is_val=True)
    validator_class = create_recipe_class(base, recipe, "validator")
    metrics = method(model, **kwargs | {"validator": validator_class, routing.EXPLICIT_ARGUMENTS: explicit})
    if study:
        metrics.study = study
    if is_mlflow_enabled(mlflow_option) and training.is_main_process():
        from yolo_postopt.integrations.mlflow.runs import log_validation

        log_validation(recipe, {"model": model.model_name, "postprocess": recipe_name, **explicit}, metrics)
    return metrics


def _prepare_training_study(
    kwargs: dict[str, Any], previous_state: Mapping[str, Any]
) -> tuple[dict[str, Any], _Callbacks]:
    """Return the state for the checkpoints and the callbacks of a training with `postprocess=tune`."""
    options = {key: value for key, value in previous_state.items() if key != "postprocess"}
    options |= _pop_study_options(kwargs)
    if export_format := command_line.drop_implicit_arguments(kwargs).get("format"):
        options["format"] = export_format
    training.validate_resumable(options)
    callbacks: _Callbacks = [
        ("on_train_end", tune_callback(**options)),
        ("on_pretrain_routine_end", partial(_validate_study_classes, options)),
    ]
    return {"postprocess": "tune", **options}, callbacks


def _prepare_training_recipe(kwargs: dict[str, Any], postprocess: Any) -> tuple[dict[str, Any], _Callbacks]:
    """Return the state for the checkpoints and the callbacks of a training that validates with a recipe."""
    recipe = drop_origin(Recipe.load(postprocess))
    arguments = command_line.drop_implicit_arguments(kwargs)
    callbacks: _Callbacks = [
        ("on_pretrain_routine_end", partial(training.replace_validator, recipe, arguments)),
        ("on_val_start", training.require_recipe_validator),
    ]
    return {"postprocess": recipe}, callbacks


def _run_train(model: Any, method: _Method, postprocess: Any, kwargs: dict[str, Any]) -> Any:
    from yolo_postopt.integrations.mlflow.environment import disable_telemetry, hide_run_links

    previous_state = training.read_state(model, kwargs.get("resume"))
    if postprocess is None:
        postprocess = previous_state.get("postprocess")
    if postprocess is None:
        return method(model, **kwargs)
    get_default_class(model, "validator")  # rejects a model that cannot take a recipe
    require_feature("train", model.task)
    disable_telemetry()
    if patching.is_study_request(postprocess):
        require_feature("tune", model.task)
        state, callbacks = _prepare_training_study(kwargs, previous_state)
    else:
        state, callbacks = _prepare_training_recipe(kwargs, postprocess)
    callbacks.append(("on_pretrain_routine_end", partial(training.record_state, state, previous_state)))
    for event, callback in callbacks:
        model.callbacks[event].insert(0, callback)  # before Ultralytics' own, which closes the training's MLflow run
    try:
        with hide_run_links():
            return method(model, **kwargs)
    finally:
        for event, callback in callbacks:
            model.callbacks[event].remove(callback)
