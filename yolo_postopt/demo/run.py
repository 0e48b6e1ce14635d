"""The `demo` command."""

import subprocess
import sys
from dataclasses import KW_ONLY
from importlib.util import find_spec
from pathlib import Path
from shutil import copyfile
from typing import Annotated, Any

from typing_extensions import Doc

from yolo_postopt.demo import scenes
from yolo_postopt.options import StudyOptions
from yolo_postopt.tuning import Study, tune
from yolo_postopt.utils.errors import CheckError, PostoptError
from yolo_postopt.utils.files import create_output_directory
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.options import accept_options
from yolo_postopt.utils.shell import format_command, quote_argument

WEIGHTS = Path(__file__).with_name("seeds.pt")
CLIENT = Path(__file__).with_name("onnx_client.py")
_SHOWN_BOX_COUNT = 3
SCENE_COUNTS = {"train": 16, "val": 120, "test": 120}


class DemoOptions(StudyOptions):
    _: KW_ONLY
    holdout: Annotated[str | None, Doc("A second split, on which the finished recipe is scored once.")] = "test"


@accept_options(DemoOptions)
def demo(options: DemoOptions) -> Study:
    """Draw scenes, tune the bundled model on them and export it, offline. All is saved, to try commands on.

    Returns:
        The finished study.
    """
    options.get_ultralytics_arguments()
    with create_output_directory(options.project, options.name or "demo", options.exist_ok) as directory:
        LOGGER.info(f"Drawing {sum(SCENE_COUNTS.values())} scenes of crowded, look-alike seeds in {directory / 'data'}")
        data = scenes.write_dataset(directory / "data", SCENE_COUNTS, seed=options.seed)
        model = copyfile(WEIGHTS, directory / WEIGHTS.name)
        output_options: dict[str, Any] = {"project": directory.parent, "name": directory.name, "exist_ok": True}
        study = tune(model, data, **vars(options) | output_options)
    export_path = _export_with_recipe(model, data, study)
    if export_path:
        _run_client(export_path, data, model.parent)
    return study


def _export_with_recipe(model: Path, data: Path, study: Study) -> str | None:
    """Return the path of an ONNX export with the study's recipe, or None if it cannot be exported."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        LOGGER.info('The demo ends with an export if ONNX is installed: pip install ".[export]"')
        return None
    from yolo_postopt.exporting import export_model
    from yolo_postopt.integrations.ultralytics.model.loading import load_model
    from yolo_postopt.integrations.ultralytics.upstream import disable_analytics

    recipe_path = model.with_name("recipe.yaml")
    command = format_command("yolo export", model=model, format="onnx", data=data, postprocess=recipe_path)
    LOGGER.info(f"\nExporting the model with the recipe inside:\n  {command}")
    # Older releases of Ultralytics would download a package to simplify with.
    arguments = {"format": "onnx", "data": data, "simplify": False}
    try:
        with disable_analytics():
            return export_model(load_model(model), study.recipe, arguments)
    except CheckError:
        raise
    except PostoptError as error:  # such as a scaled view from passes=
        LOGGER.warning(str(error))
        return None


def _run_client(export_path: str, data: Path, output_directory: Path) -> None:
    """Run the export on the first test image, in a process that imports no torch."""
    client_path = copyfile(CLIENT, output_directory / CLIENT.name)
    image_path = min((data.parent / "images" / "test").iterdir())
    argv = [str(client_path), export_path, str(image_path)]
    lines = subprocess.check_output([sys.executable, *argv], text=True).splitlines()
    LOGGER.info(f"\nRunning it with ONNX Runtime alone:\n  python {' '.join(map(quote_argument, argv))}")
    LOGGER.info("\n".join([*lines[:_SHOWN_BOX_COUNT], f"... {len(lines)} boxes in all"]))
