"""The `apply` command."""

from contextlib import nullcontext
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
from yolo_postopt.utils.files import create_output_directory, write_atomically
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
    recipe, paths = Recipe.load(options.postprocess), list(map(Path, parse_path_list(options.predictions)))
    validate_deployable(recipe)
    warn_about_void_guarantee(recipe, {"conf": options.conf, "max_det": options.max_det})
    files = CocoFiles.read(paths, Path(options.labels))
    for source, path in enumerate(paths):
        validate_box_format(files.capture, source, str(path))
    if recipe.views and len(recipe.views) != len(paths):
        raise PostoptError(f"the recipe fuses {len(recipe.views)} files of results, not {len(paths)}")
    if len(paths) > 1 and not recipe.views:
        recipe = recipe.replace(views=[{}] * len(paths))
    conf = NO_MIN_SCORE if options.conf == 0 else options.conf
    plan = compile_recipe(recipe, files.capture.model_spec, Mode.PREDICT, conf=conf, max_det=options.max_det)
    text = files.format_results(Replay(files.capture, tuple(range(len(paths)))).run(plan))
    output = None if options.output is None else Path(options.output)
    if output and output.exists():
        raise PostoptError(f"output '{output}' exists already; remove it, or name another file")
    with nullcontext(output.parent) if output else create_output_directory(None, "apply", False) as directory:
        output = output or directory / "predictions.json"
        write_atomically(output, text)
    LOGGER.info(f"Saved to {output}")
    return output
