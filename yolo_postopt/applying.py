"""The `apply` command."""

from pathlib import Path

from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.options import ApplyOptions
from yolo_postopt.recipe.guarantee import validate_deployable, warn_about_void_guarantee
from yolo_postopt.sources.coco_files import CocoFiles
from yolo_postopt.sources.label_checks import validate_box_format
from yolo_postopt.structures.model_spec import NO_MIN_SCORE
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike, create_output_directory, write_atomically
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.options import accept_options
from yolo_postopt.utils.validation import parse_path_list


@accept_options(ApplyOptions)
def apply(options: ApplyOptions) -> Path:
    """Post-process any detector's COCO-format results with a recipe.

    Returns:
        The path of the new results.

    Raises:
        PostoptError: If a file or the recipe is invalid, or if `output` exists.
    """
    recipe = Recipe.load(options.postprocess)
    paths = list(map(Path, parse_path_list(options.predictions)))
    validate_deployable(recipe)
    warn_about_void_guarantee(recipe, {"conf": options.conf, "max_det": options.max_det})
    files = CocoFiles.read(paths, Path(options.labels))
    for view_index, path in enumerate(paths):
        validate_box_format(files.capture, view_index, str(path))
    recipe = _assign_views(recipe, len(paths))
    conf = NO_MIN_SCORE if options.conf == 0 else options.conf
    plan = compile_recipe(recipe, files.capture.model_spec, Mode.PREDICT, conf=conf, max_det=options.max_det)
    detections = Replay(files.capture, tuple(range(len(paths)))).run(plan)
    output_path = _write_results(files.format_results(detections), options.output)
    LOGGER.info(f"Saved to {output_path}")
    return output_path


def _assign_views(recipe: Recipe, file_count: int) -> Recipe:
    """Return `recipe` with one view per file of results."""
    if recipe.views and len(recipe.views) != file_count:
        raise PostoptError(f"the recipe fuses {len(recipe.views)} files of results, not {file_count}")
    if file_count > 1 and not recipe.views:
        return recipe.replace(views=[{}] * file_count)
    return recipe


def _write_results(text: str, output: PathLike | None) -> Path:
    """Write `text` to the new file `output`, or by default into a new output directory. Return the file's path."""
    if output is None:
        with create_output_directory(None, "apply", False) as directory:
            path = directory / "predictions.json"
            write_atomically(path, text)
        return path
    path = Path(output)
    if path.exists():
        raise PostoptError(f"output '{path}' exists already; remove it, or name another file")
    write_atomically(path, text)
    return path
