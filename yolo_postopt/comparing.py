"""The `compare` command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from yolo_postopt.checks.comparison import compare_recipes
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.mlflow.runs import log_comparison
from yolo_postopt.integrations.ultralytics.settings import is_mlflow_enabled
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.options import CompareOptions
from yolo_postopt.recipe.counting import CountingRules
from yolo_postopt.report.comparison import format_comparison
from yolo_postopt.report.writers import write_json
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import create_output_directory
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.options import accept_options
from yolo_postopt.utils.validation import parse_path_list

if TYPE_CHECKING:
    from yolo_postopt.sources.recipes import RecipeCaptureSource


@accept_options(CompareOptions)
def compare(options: CompareOptions) -> list[dict[str, Any]]:
    """Score several recipes on the same images, each against the first.

    Returns:
        One row per recipe, as in `compare.json`.

    Raises:
        PostoptError: If an option or a recipe is invalid, or the recipes of one model need different inputs.
    """
    arguments = options.get_ultralytics_arguments()
    from yolo_postopt.integrations.ultralytics.model.origin import load_recipe, warn_about_other_weights
    from yolo_postopt.sources.recipes import RecipeCaptureSource

    models, entries = _pair_models(parse_path_list(options.model), parse_path_list(options.postprocess))
    recipes, rows_by_model = list(map(load_recipe, entries)), dict[Any, list[int]]()
    rules = CountingRules.from_recipes(recipes, options.match_iou, options.classes)
    arguments |= rules.to_arguments()
    objective_options = options.inherit_rules(rules)
    for row, model in enumerate(models):
        rows_by_model.setdefault(model, []).append(row)
    sources = {
        model: RecipeCaptureSource(
            model, options.data, [recipes[row] for row in rows], options, objective_options, arguments
        )
        for model, rows in rows_by_model.items()
    }
    first = sources[models[0]]
    _validate_comparable(list(sources.values()))
    objective_name = create_objective(objective_options, first.names).name
    names = [f"recipe {index}" if isinstance(entry, Recipe) else str(entry) for index, entry in enumerate(entries, 1)]
    model_names = [sources[model].settings["model"] for model in models]
    for recipe, model, model_name in zip(recipes, models, model_names, strict=True):
        warn_about_other_weights(recipe, sources[model].model, model_name, options.data, options.split)
    with create_output_directory(options.project, options.name or "compare", options.exist_ok) as directory:
        captured = {model: iter(source.capture_recipes(measures_time=True)) for model, source in sources.items()}
        rows = compare_recipes(
            [next(captured[model]) for model in models],
            list(zip(names, model_names, strict=True)),
            objective_options,
            options.seed,
        )
        settings = first.settings | objective_options.to_objective_settings()
        settings |= {"split": options.split, "seed": options.seed, "postprocess": ",".join(names)}
        settings |= {"model": ",".join(model_names)} if len(sources) > 1 else {}
        stored_rows, image_count = [row.to_dict() for row in rows], len(first.split.files)
        text = write_json(
            directory / "compare.json", {"settings": settings, "images": image_count, "rows": stored_rows}
        )
        LOGGER.info(f"\n{(table := format_comparison(rows, objective_name, objective_options.level or 'box'))}")
        if first.training_image_count:
            LOGGER.warning(f"{first.training_image_count} of the {image_count} images are in the training set.")
        if any(recipe.is_tuned for recipe in recipes):
            LOGGER.info("A recipe's metrics are optimistic on the split that it was tuned on; split= selects another.")
        if is_mlflow_enabled(options.mlflow):
            log_comparison(directory.name, settings, stored_rows, recipes, {"compare.json": text, "compare.txt": table})
    LOGGER.info(f"Saved to {directory}")
    return stored_rows


def _pair_models(models: list[Any], entries: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return a model and a recipe per row. A single one of either applies to all rows."""
    if (row_count := max(len(models), len(entries))) < 2:
        raise PostoptError("compare needs two or more recipes, such as postprocess=nms,soft-nms, or two or more models")
    if {len(models), len(entries)} - {1, row_count}:
        raise PostoptError(
            f"compare takes one model, or one per recipe, got {len(models)} models and {len(entries)} recipes; "
            "an ensemble's other members are named in its recipe"
        )
    return models * (row_count // len(models)), entries * (row_count // len(entries))


def _validate_comparable(sources: Sequence["RecipeCaptureSource"]) -> None:
    first, *others = sources
    for other in others:
        for subject, expected, actual in (
            ("task", first.settings["task"], other.settings["task"]),
            ("number of classes", len(first.names), len(other.names)),
            ("single_cls", first.split.single_cls, other.split.single_cls),
        ):
            if expected != actual:
                raise PostoptError(
                    f"the models cannot be compared: {subject} is {expected} for {first.settings['model']}, and "
                    f"{actual} for {other.settings['model']}"
                )
