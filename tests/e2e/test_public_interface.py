"""Public names, signatures and `--help`, and the commands that need neither torch nor Ultralytics."""

import inspect
import json
import re
import sys
from pathlib import Path

import pytest
from helpers.inputs import write_coco_files

import yolo_postopt
from yolo_postopt import cli
from yolo_postopt.utils.files import PathLike

LIST_HEAVY_IMPORTS = "print('imported:', sorted({'torch', 'ultralytics'} & sys.modules.keys()))"


def test_dir_lists_public_names():
    assert dir(yolo_postopt) == sorted([*yolo_postopt.__all__, "__version__"])
    assert {"Recipe", "Study", "apply", "compare", "inspect", "ops", "register", "tune"} <= set(dir(yolo_postopt))
    assert all(getattr(yolo_postopt, name) for name in dir(yolo_postopt))


@pytest.mark.parametrize(
    ("function_name", "keyword", "annotation", "default"),
    [
        ("tune", "plots", bool, True),
        ("compare", "split", str, "val"),
        ("inspect", "iou", float | None, None),
        ("apply", "output", PathLike | None, None),
    ],
)
def test_signature_has_typed_keywords(function_name, keyword, annotation, default):
    function = getattr(yolo_postopt, function_name)
    signature = inspect.signature(function)
    assert (signature.parameters[keyword].annotation, signature.parameters[keyword].default) == (annotation, default)
    assert signature.return_annotation is not signature.empty
    for name, parameter in signature.parameters.items():
        assert parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        assert parameter.annotation is not parameter.empty
        assert f"\n    {name}: " in function.__doc__


@pytest.mark.parametrize("command_name", cli.COMMAND_MODULES)
def test_help_lists_each_option_with_its_default(command_name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["yolo-postopt", command_name, "--help"])
    assert cli.main() == 0
    listed_defaults = dict(re.findall(r"(?m)^  (\w+)=( \(required\)|\S*)\s+\S", capsys.readouterr().out))
    placeholders = {inspect.Parameter.empty: " (required)", None: ""}
    parameters = inspect.signature(cli.load_command(command_name)).parameters
    assert listed_defaults == {
        name: placeholders.get(item.default, str(item.default)) for name, item in parameters.items()
    }


def test_coco_commands_import_neither_torch_nor_ultralytics(command):
    write_coco_files("predictions.json", "gt.json")
    script = f"""
import sys
from yolo_postopt.cli import main
for arguments in sys.argv[1:]:
    sys.argv[1:] = arguments.split()
    assert main() == 0
{LIST_HEAVY_IMPORTS}
"""
    process = command(
        sys.executable, "-c", script,
        "tune predictions=predictions.json labels=gt.json trials=4 mlflow=True",
        "apply predictions=predictions.json labels=gt.json postprocess=runs/postopt/tune/recipe.yaml output=out.json",
        "upload study=runs/postopt/tune",
    )  # fmt: skip
    assert process.stdout.endswith("imported: []\n"), process.stdout
    assert process.stdout.count("Logged to MLflow") == len(list(Path("mlruns").rglob("report.html"))) == 2
    assert json.loads(Path("out.json").read_text())


def test_is_mlflow_enabled_matches_ultralytics_settings_without_importing_it(command, tmp_path):
    """Each value is read from the file first, and then from Ultralytics, which stores the opposite value."""
    script = f"""
import sys
from yolo_postopt.integrations.ultralytics.settings import is_mlflow_enabled
print('from file:', is_mlflow_enabled(None), is_mlflow_enabled(True), is_mlflow_enabled(False))
{LIST_HEAVY_IMPORTS}
from ultralytics.utils import SETTINGS
print('from Ultralytics:', SETTINGS['mlflow'], is_mlflow_enabled(None))
SETTINGS.update(mlflow=not SETTINGS['mlflow'])
"""
    (tmp_path / "config").mkdir()
    environment = {"YOLO_CONFIG_DIR": str(tmp_path / "config")}
    for expected in (True, False):  # the first process finds no settings file
        output = command(sys.executable, "-c", script, env=environment).stdout
        assert output.startswith(f"from file: {expected} True False\nimported: []\n"), output
        assert f"from Ultralytics: {expected} {expected}\n" in output
