"""The `yolo-postopt` command. Nothing heavy is imported until a command runs."""

import atexit
import gc
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

from yolo_postopt.utils.argv import join_arguments, parse_argument
from yolo_postopt.utils.errors import PostoptError, create_unknown_name_error
from yolo_postopt.utils.redaction import redact_credentials

HELP = """\
Tuned post-processing for Ultralytics YOLO. Arguments are key=value.

  yolo-postopt demo                                    the whole job, offline, on built-in scenes
  yolo-postopt tune model=best.pt data=data.yaml       find the best recipe for a model and its data
  yolo-postopt tune predictions=a.json labels=gt.json  the same for any detector's COCO-format results
  yolo-postopt apply predictions=a.json postprocess=recipe.yaml labels=gt.json output=out.json
  yolo-postopt check model=best.pt postprocess=recipe.yaml data=data.yaml split=test
  yolo-postopt check model=best.pt postprocess=recipe.yaml source=images/
  yolo-postopt compare model=best.pt data=data.yaml postprocess=nms,soft-nms,recipe.yaml
  yolo-postopt inspect model=best.pt source=img.jpg postprocess=recipe.yaml
  yolo-postopt upload study=runs/postopt/tune          log a finished study to MLflow
  yolo-postopt export model=best.pt format=onnx postprocess=recipe.yaml data=data.yaml
  yolo-postopt val|predict|track|train|solutions ...   like export, the same as `yolo`, which takes postprocess= too

yolo-postopt COMMAND --help lists a command's options.

postprocess= is a recipe file, an MLflow runs:/ or models:/ URI, `tune`, or a preset:
  auto  nms  soft-nms  soft-nms-linear  diou-nms  wbf  inter-class  tta-wbf  tta-average

Exit status: 0 for success, 1 for an unmet constraint or a failed check, 2 for bad input,
and 3 for too little evidence to decide.
"""

# By command, the module with the function of the same name.
COMMAND_MODULES = {
    "demo": "demo.run",
    "tune": "tuning",
    "apply": "applying",
    "check": "checking",
    "compare": "comparing",
    "inspect": "inspecting",
    "upload": "uploading",
}
_YOLO_MODES = ("val", "predict", "track", "train", "export", "solutions")
_LOGGING_COMMANDS = ("demo", "tune", "check", "compare")
# Allocations between two collections. Python's default starts many collections during the imports.
_GC_THRESHOLD = 50_000


def load_command(name: str) -> Any:
    if name not in COMMAND_MODULES:
        raise create_unknown_name_error("command", name, [*COMMAND_MODULES, *_YOLO_MODES])
    return getattr(import_module(f"yolo_postopt.{COMMAND_MODULES[name]}"), name)


def _prepare_logging(arguments: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Start the process that logs to MLflow, if a command with these arguments will need it."""
    from yolo_postopt.integrations.ultralytics.settings import is_mlflow_enabled

    logs_model = arguments.get("log_model") or arguments.get("register_model")
    if logs_model or "mlflow" in sys.modules or not is_mlflow_enabled(arguments.get("mlflow")):
        return nullcontext()
    from yolo_postopt.integrations.mlflow.worker import start_worker

    return start_worker()


def _run_command(name: str, arguments: Mapping[str, Any]) -> int:
    gc.set_threshold(_GC_THRESHOLD)
    with _prepare_logging(arguments) if name in _LOGGING_COMMANDS else nullcontext():
        return getattr(load_command(name)(**arguments), "exit_status", 0)


def _run_yolo(words: list[str]) -> int:
    from yolo_postopt import plugin
    from yolo_postopt.inference.deployment import Recipe
    from yolo_postopt.integrations.ultralytics.plugin.command_line import run_yolo
    from yolo_postopt.integrations.ultralytics.plugin.patching import is_study_request
    from yolo_postopt.options import StudyOptions

    keywords = {"postprocess", "static", *plugin.list_study_keywords()}
    extra_argv = [word for word in words if word.removeprefix("--").partition("=")[0].strip() in keywords]
    if extra_argv and {"benchmark", "mode=benchmark"} & set(words):
        raise PostoptError(f"postprocess= works with {', '.join(_YOLO_MODES)} only")
    if extra_argv and {"solutions", "inference"} <= set(words):
        raise PostoptError("postprocess= cannot be used with `solutions inference`, which runs in another process")
    extra_arguments = dict(map(parse_argument, extra_argv))
    study_options = {key: value for key, value in extra_arguments.items() if key != "postprocess"}
    if "postprocess" in extra_arguments and {"export", "mode=export"} & set(words):
        study_options.pop("static", None)
    elif "static" in study_options:
        raise PostoptError("static= is an option of export with postprocess=")
    is_logged = "postprocess" in extra_arguments and {"val", "mode=val"} & set(words)
    # Validate them before a model is loaded.
    if is_study_request(extra_arguments.get("postprocess")):
        StudyOptions.parse(study_options)
    elif misplaced_names := [name for name in study_options if not (name == "mlflow" and is_logged)]:
        raise PostoptError(f"{misplaced_names[0]}= is an option of postprocess=tune")
    elif extra_arguments:
        Recipe.load(extra_arguments["postprocess"])
    plugin.register()
    parsed = dict(parse_argument(word) for word in words if word.partition("=")[2])
    with _prepare_logging(extra_arguments) if is_logged else nullcontext():
        return run_yolo([word for word in words if word not in extra_argv], parsed, extra_arguments)


def _dispatch(words: list[str]) -> int:
    if not words or {"help", "--help", "-h"} & set(words):
        command = next((word for word in words if word in COMMAND_MODULES), None)
        print(load_command(command).format_help() if command else HELP, end="")
    elif words[0] in ("version", "--version"):
        print(import_module("yolo_postopt").__version__)
    elif words[0] not in COMMAND_MODULES and any(word.removeprefix("mode=") in _YOLO_MODES for word in words):
        return _run_yolo(words)
    else:
        return _run_command(words[0], dict(map(parse_argument, words[1:])))
    return 0


def main(as_yolo: bool = False) -> int:
    """Run the command in `sys.argv`, with `as_yolo` as that of `yolo`, and return its exit status."""
    atexit.register(gc.freeze)  # or the interpreter would search all objects of torch for cycles before it exits
    try:
        return (_run_yolo if as_yolo else _dispatch)(join_arguments(sys.argv[1:]))
    except (PostoptError, OSError, SyntaxError) as error:  # Ultralytics raises SyntaxError for an unknown argument
        print(f"yolo-postopt: error: {redact_credentials(str(error).strip())}", file=sys.stderr)
        return getattr(error, "exit_status", 2)
    except KeyboardInterrupt:
        print("yolo-postopt: interrupted", file=sys.stderr)
        return 130
