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
  yolo-postopt doctor                                  test what works with the installed Ultralytics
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
    "doctor": "diagnosing",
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
    logging_context = _prepare_logging(arguments) if name in _LOGGING_COMMANDS else nullcontext()
    with logging_context:
        result = load_command(name)(**arguments)
    return getattr(result, "exit_status", 0)


def _has_mode(argv: list[str], mode: str) -> bool:
    return mode in argv or f"mode={mode}" in argv


def _validate_extra_arguments(extra_arguments: Mapping[str, Any], argv: list[str]) -> None:
    """Reject the arguments that this package adds to `yolo` if they are invalid, before a model is loaded."""
    from yolo_postopt.inference.deployment import Recipe
    from yolo_postopt.integrations.ultralytics.plugin.patching import is_study_request
    from yolo_postopt.options import StudyOptions

    if _has_mode(argv, "benchmark"):
        raise PostoptError(f"postprocess= works with {', '.join(_YOLO_MODES)} only")
    if "solutions" in argv and "inference" in argv:
        raise PostoptError("postprocess= cannot be used with `solutions inference`, which runs in another process")
    has_postprocess = "postprocess" in extra_arguments
    if "static" in extra_arguments and not (has_postprocess and _has_mode(argv, "export")):
        raise PostoptError("static= is an option of export with postprocess=")
    study_options = {key: value for key, value in extra_arguments.items() if key not in ("postprocess", "static")}
    if is_study_request(extra_arguments.get("postprocess")):
        StudyOptions.parse(study_options)
        return
    if has_postprocess and _has_mode(argv, "val"):
        study_options.pop("mlflow", None)
    if study_options:
        raise PostoptError(f"{next(iter(study_options))}= is an option of postprocess=tune")
    Recipe.load(extra_arguments["postprocess"])


def _run_yolo(argv: list[str]) -> int:
    # isort: split (`plugin` comes first, because it explains a release of Ultralytics that cannot be imported)
    from yolo_postopt.integrations.ultralytics.plugin.command_line import run_yolo
    from yolo_postopt.plugin import list_study_keywords, register

    keywords = {"postprocess", "static", *list_study_keywords()}
    extra_argv = [argument for argument in argv if argument.removeprefix("--").partition("=")[0].strip() in keywords]
    extra_arguments = dict(map(parse_argument, extra_argv))
    if extra_arguments:
        _validate_extra_arguments(extra_arguments, argv)
    register()
    parsed = dict(parse_argument(argument) for argument in argv if argument.partition("=")[2])
    return run_yolo([argument for argument in argv if argument not in extra_argv], parsed, extra_arguments)


def _dispatch(argv: list[str]) -> int:
    if not argv or {"help", "--help", "-h"} & set(argv):
        command = next((argument for argument in argv if argument in COMMAND_MODULES), None)
        print(load_command(command).format_help() if command else HELP, end="")
    elif argv[0] in ("version", "--version"):
        print(import_module("yolo_postopt").__version__)
    elif argv[0] not in COMMAND_MODULES and any(argument.removeprefix("mode=") in _YOLO_MODES for argument in argv):
        return _run_yolo(argv)
    else:
        return _run_command(argv[0], dict(map(parse_argument, argv[1:])))
    return 0


def main(as_yolo: bool = False) -> int:
    """Run the command in `sys.argv`, with `as_yolo` as that of `yolo`, and return its exit status."""
    atexit.register(gc.freeze)  # or the interpreter would search all objects of torch for cycles before it exits
    try:
        argv = join_arguments(sys.argv[1:])
        return _run_yolo(argv) if as_yolo else _dispatch(argv)
    except (PostoptError, OSError, SyntaxError) as error:  # Ultralytics raises SyntaxError for an unknown argument
        print(f"yolo-postopt: error: {redact_credentials(str(error).strip())}", file=sys.stderr)
        return getattr(error, "exit_status", 2)
    except KeyboardInterrupt:
        print("yolo-postopt: interrupted", file=sys.stderr)
        return 130
