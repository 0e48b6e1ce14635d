"""How a recipe treats each of Ultralytics' arguments. One that is not listed here may have its default only."""

from collections.abc import Mapping
from typing import Any

from ultralytics.cfg import DEFAULT_CFG_DICT, check_dict_alignment, get_cfg
from ultralytics.utils.checks import check_imgsz

from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.structures.model_spec import DEFAULT_MAX_DET
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.validation import parse_list

# These act on code that a recipe replaces, so each is either honored or rejected by name.
HANDLED_ARGUMENTS = frozenset({
    "agnostic_nms", "augment", "classes", "compile", "conf", "embed", "imgsz", "iou", "max_det", "nms", "rect",
    "retina_masks", "single_cls", "tile", "tile_overlap", "tracker", "visualize",
})  # fmt: skip
# These act on Ultralytics' own code, which runs unchanged.
INHERITED_ARGUMENTS = frozenset({
    # Model, data and device
    "batch", "cache", "cfg", "channels_last", "data", "device", "dnn", "fraction", "mask_ratio", "mode", "model",
    "overlap_mask", "quantize", "source", "split", "stream_buffer", "task", "vid_stride", "workers",
    # Output
    "exist_ok", "line_width", "name", "plots", "project", "save", "save_conf", "save_crop", "save_frames", "save_json",
    "save_txt", "show", "show_boxes", "show_conf", "show_labels", "verbose",
    # Training
    "amp", "close_mosaic", "cls_remap", "cos_lr", "deterministic", "distill_model", "dropout", "epochs", "freeze",
    "lr0", "lrf", "momentum", "multi_scale", "nbs", "optimizer", "patience", "pretrained", "profile", "resume",
    "save_period", "seed", "time", "val", "warmup_bias_lr", "warmup_epochs", "warmup_momentum", "weight_decay",
    # Losses
    "angle", "box", "cls", "cls_pw", "dfl", "dgrad", "dis", "dlam", "dlog", "kobj", "pose", "rle",
    # Augmentation
    "auto_augment", "bgr", "copy_paste", "copy_paste_mode", "cutmix", "degrees", "erasing", "fliplr", "flipud", "hsv_h",
    "hsv_s", "hsv_v", "mixup", "mosaic", "perspective", "scale", "shear", "translate",
    # Export
    "dynamic", "format", "opset", "optimize", "simplify", "workspace",
})  # fmt: skip


def is_ultralytics_argument(name: str) -> bool:
    return name in DEFAULT_CFG_DICT


def drop_defaults(arguments: Mapping[str, Any], other_defaults: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the arguments whose values differ from Ultralytics' defaults, which `other_defaults` override."""
    defaults = DEFAULT_CFG_DICT | dict(other_defaults) if other_defaults else DEFAULT_CFG_DICT
    return {key: value for key, value in arguments.items() if value != defaults.get(key)}


def drop_none(arguments: Any) -> dict[str, Any]:
    return {key: value for key, value in dict(arguments or {}).items() if value is not None}


def rename_deprecated(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with `half=` as `quantize=`, `end2end=` as `nms=` and so on."""
    renamed = dict(arguments)
    try:
        check_dict_alignment(DEFAULT_CFG_DICT, renamed, allowed_custom_keys=set(renamed))  # it renames in place
    except TypeError as error:
        raise PostoptError(str(error)) from None
    return renamed


def validate_task_argument(arguments: Any, runner_task: str, role: str) -> None:
    """Raise `PostoptError` if the `arguments` of a validator or predictor name a task other than its own."""
    task = dict(arguments or {}).get("task")
    if task not in (None, runner_task):
        raise PostoptError(f"this {role} is for task '{runner_task}'; pass task='{task}' for this model")


def validate_values(arguments: Mapping[str, Any]) -> Any:
    """Return Ultralytics' settings for `arguments`, after its own check. `classes` is exempt, as it may hold names."""
    _validate_imgsz(arguments.get("imgsz"))
    try:
        return get_cfg(overrides={key: value for key, value in arguments.items() if key != "classes"})
    except (TypeError, ValueError) as error:
        raise PostoptError(str(error)) from None


def _validate_imgsz(imgsz: Any) -> None:
    if imgsz is None:
        return
    sides = parse_list(imgsz) if isinstance(imgsz, str | list | tuple) else [imgsz]
    is_valid = len(sides) in (1, 2) and all(str(side).isdecimal() and int(side) > 0 for side in sides)
    if not is_valid:
        raise PostoptError(f"imgsz must be one positive integer, or two for height and width, got {imgsz}")


def normalize_precision(quantize: int | str) -> int | str:
    """Return Ultralytics' own spelling of a value of `quantize`, such as 16 for `fp16`."""
    return validate_values({"quantize": quantize}).quantize


def resolve_arguments(recipe: Recipe, explicit: Mapping[str, Any], mode: str) -> dict[str, Any]:
    """Return the arguments of Ultralytics that `recipe` determines.

    Raises:
        PostoptError: If one of the caller's `explicit` arguments conflicts with the recipe.
    """
    _reject_unsupported(recipe, explicit, mode)
    _validate_imgsz(explicit.get("imgsz"))
    config = override_input(recipe, explicit).input_config
    arguments: dict[str, Any] = {}
    if config.imgsz is not None:
        height, width = config.imgsz
        arguments["imgsz"] = height if height == width else [height, width]  # validators warn about any list
    if config.quantize and "quantize" not in explicit:
        arguments["quantize"] = config.quantize
    if config.nms_free:
        arguments["nms"] = False
    if recipe.max_det and "max_det" not in explicit:  # an NMS-free head outputs no more boxes than this
        arguments["max_det"] = max(recipe.max_det, DEFAULT_MAX_DET)
    return arguments


def override_input(recipe: Recipe, explicit: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with `imgsz=` and `rect=False`, which pads every image as for the recipe's export."""
    config = recipe.input_config
    imgsz = config.imgsz
    disables_rect = recipe.has_fixed_input and explicit.get("rect") is False
    rect = config.rect and not disables_rect
    if imgsz is not None and "imgsz" in explicit:
        height, width = check_imgsz(explicit["imgsz"], stride=config.stride, min_dim=2)
        imgsz = height, width
        if imgsz not in (config.imgsz, config.export_imgsz):
            required = "x".join(map(str, dict.fromkeys(config.imgsz or ())))
            raise PostoptError(f"imgsz={explicit['imgsz']} cannot be used: the recipe requires imgsz={required}")
    elif not rect:
        imgsz = config.export_imgsz or imgsz
    if (imgsz, rect) == (config.imgsz, config.rect):
        return recipe
    return recipe.replace_input(imgsz=imgsz, rect=rect, export_imgsz=None)


def _reject_unsupported(recipe: Recipe, explicit: Mapping[str, Any], mode: str) -> None:
    for key in (explicit.keys() & DEFAULT_CFG_DICT.keys()) - HANDLED_ARGUMENTS - INHERITED_ARGUMENTS:
        if explicit[key] != DEFAULT_CFG_DICT[key]:
            raise PostoptError(f"{key}= is newer than this release of yolo-postopt, and cannot be used with a recipe")
    if explicit.get("tile"):
        raise PostoptError(f"tile={explicit['tile']} cannot be used with a recipe; give the recipe a view with 'tile'")
    conflicting_names = ["embed"]
    if recipe.has_fixed_input:
        conflicting_names += ["augment", "compile"] if mode == "val" else ["augment", "compile", "visualize"]
    for name in conflicting_names:
        if explicit.get(name):
            raise PostoptError(
                f"{name}={explicit[name]} cannot be used with this recipe, which runs its own forward passes"
            )


def accepts_agnostic_nms(recipe: Recipe) -> bool:
    """Return whether `agnostic_nms=` can adjust `recipe`."""
    return _merges_classes_if_agnostic(recipe) or (len(recipe.steps) == 1 and not recipe.is_tuned)


def _merges_classes_if_agnostic(recipe: Recipe) -> bool:
    """Return whether an untuned recipe has a step that would then treat all candidates as one class, as in `auto`."""
    return not recipe.is_tuned and any(
        step.reads_candidates and step.has_parameter("agnostic") for step in recipe.steps
    )


def override_steps(recipe: Recipe, explicit: Mapping[str, Any], *, is_agnostic: bool, is_nms_free: bool) -> Recipe:
    """Return a one-step recipe with `iou=` and `agnostic_nms=` applied. `is_agnostic` is what Ultralytics would use."""
    has_adjustable_step = len(recipe.steps) == 1 and not recipe.is_tuned
    original = recipe.steps[0] if has_adjustable_step else None
    step = original
    if "iou" in explicit:
        if step is None or not step.has_parameter("iou"):
            raise PostoptError("iou= adjusts a preset of one step only; set iou in the recipe's own steps")
        step = step.override_iou(explicit["iou"], is_nms_free)
    if is_agnostic and _merges_classes_if_agnostic(recipe):
        return apply_single_cls(recipe)
    if is_agnostic and step is not None and step.has_parameter("agnostic"):
        step = step.replace(agnostic=True)
    elif explicit.get("agnostic_nms"):
        raise PostoptError("agnostic_nms= adjusts auto or a preset of one step only; add inter_class_nms to the recipe")
    return recipe if step is original else recipe.replace(steps=[step])


def apply_single_cls(recipe: Recipe) -> Recipe:
    """Return `recipe` for a validation of a multi-class model with `single_cls=True`."""
    if recipe.input_config.single_cls:
        return recipe
    if recipe.is_tuned:
        raise PostoptError("single_cls=True cannot be used with a recipe that was tuned without it")
    return recipe.replace(
        steps=[step.replace(agnostic=True) if step.has_parameter("agnostic") else step for step in recipe.steps]
    )
