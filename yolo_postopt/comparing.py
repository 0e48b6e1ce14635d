"""The `compare` command."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from yolo_postopt.checks.captured_recipe import CapturedRecipe
from yolo_postopt.checks.comparison import compare_recipes
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.mlflow.runs import log_comparison
from yolo_postopt.integrations.ultralytics.settings import is_mlflow_enabled
from yolo_postopt.objectives.config import ObjectiveConfig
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
    from yolo_postopt.sources.model_split import ModelSplit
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

    models, entries = _pair_models(parse_path_list(options.model), parse_path_list(options.postprocess))
    recipes = list(map(load_recipe, entries))
    rules = CountingRules.from_recipes(recipes, options.match_iou, options.classes)
    arguments |= rules.to_arguments()
    objective_config = options.inherit_rules(rules)

    sources = _load_sources(
        models=models, recipes=recipes, options=options, objective_config=objective_config, arguments=arguments
    )
    model_splits = [sources[model].model_split for model in models]
    _validate_comparable(model_splits)
    first_split = model_splits[0]
    objective_name = create_objective(objective_config, first_split.names).name
    for recipe, model_split in zip(recipes, model_splits, strict=True):
        warn_about_other_weights(recipe, model_split.model, model_split.model_names, options.data, options.split)

    recipe_names = [_get_recipe_name(entry, number) for number, entry in enumerate(entries, 1)]
    model_names = [model_split.model_names for model_split in model_splits]
    settings = first_split.settings | objective_config.to_objective_settings()
    settings |= {"split": options.split, "seed": options.seed, "postprocess": ",".join(recipe_names)}
    if len(sources) > 1:
        settings["model"] = ",".join(model_names)

    with create_output_directory(options.project, options.name or "compare", options.exist_ok) as directory:
        rows = compare_recipes(
            _capture_rows(sources, models),
            recipe_names=recipe_names,
            model_names=model_names,
            config=objective_config,
            seed=options.seed,
        )
        stored_rows = [row.to_dict() for row in rows]
        results = {"settings": settings, "images": len(first_split.split.files), "rows": stored_rows}
        text = write_json(directory / "compare.json", results)
        table = format_comparison(rows, objective_name, objective_config.level or "box")
        LOGGER.info(f"\n{table}")
        _warn_about_optimistic_metrics(first_split, recipes)
        if is_mlflow_enabled(options.mlflow):
            log_comparison(directory.name, settings, stored_rows, recipes, {"compare.json": text, "compare.txt": table})
    LOGGER.info(f"Saved to {directory}")
    return stored_rows


def _pair_models(models: list[Any], entries: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return a model and a recipe per row. A single one of either applies to all rows."""
    row_count = max(len(models), len(entries))
    if row_count < 2:
        raise PostoptError("compare needs two or more recipes, such as postprocess=nms,soft-nms, or two or more models")
    if not {len(models), len(entries)} <= {1, row_count}:
        raise PostoptError(
            f"compare takes one model, or one per recipe, got {len(models)} models and {len(entries)} recipes; "
            "an ensemble's other members are named in its recipe"
        )
    return models * (row_count // len(models)), entries * (row_count // len(entries))


def _get_recipe_name(entry: Any, row_number: int) -> str:
    return f"recipe {row_number}" if isinstance(entry, Recipe) else str(entry)


def _load_sources(
    *,
    models: Sequence[Any],
    recipes: Sequence[Recipe],
    options: CompareOptions,
    objective_config: ObjectiveConfig,
    arguments: Mapping[str, Any],
) -> dict[Any, "RecipeCaptureSource"]:
    """Load each distinct model once, with the recipes of its rows."""
    from yolo_postopt.sources.recipes import RecipeCaptureSource

    recipes_by_model: dict[Any, list[Recipe]] = {}
    for model, recipe in zip(models, recipes, strict=True):
        recipes_by_model.setdefault(model, []).append(recipe)
    return {
        model: RecipeCaptureSource.load(
            model=model,
            data=options.data,
            recipes=model_recipes,
            split_options=options,
            objective_config=objective_config,
            arguments=arguments,
        )
        for model, model_recipes in recipes_by_model.items()
    }


def _validate_comparable(model_splits: Sequence["ModelSplit"]) -> None:
    first, *others = model_splits
    for other in others:
        for subject, expected, actual in (
            ("task", first.settings["task"], other.settings["task"]),
            ("number of classes", len(first.names), len(other.names)),
            ("single_cls", first.split.single_cls, other.split.single_cls),
        ):
            if expected != actual:
                raise PostoptError(
                    f"the models cannot be compared: {subject} is {expected} for {first.model_names}, and "
                    f"{actual} for {other.model_names}"
                )


def _capture_rows(sources: Mapping[Any, "RecipeCaptureSource"], models: Sequence[Any]) -> list[CapturedRecipe]:
    """Capture each model once, and return the recipes in the order of the rows, whose models are `models`."""
    remaining = {model: iter(source.capture_recipes(measures_time=True)) for model, source in sources.items()}
    return [next(remaining[model]) for model in models]


def _warn_about_optimistic_metrics(model_split: "ModelSplit", recipes: Sequence[Recipe]) -> None:
    if model_split.training_image_count:
        image_count = len(model_split.split.files)
        LOGGER.warning(f"{model_split.training_image_count} of the {image_count} images are in the training set.")
    if any(recipe.is_tuned for recipe in recipes):
        LOGGER.info("A recipe's metrics are optimistic on the split that it was tuned on; split= selects another.")
