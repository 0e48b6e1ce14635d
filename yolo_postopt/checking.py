"""The `check` command: test a recipe and a model against the recipe's origin, with or without labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolo_postopt.checks.acceptance import check_acceptance
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.mlflow.runs import log_check
from yolo_postopt.integrations.ultralytics.settings import is_mlflow_enabled
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.options import CheckOptions
from yolo_postopt.recipe.counting import CountingRules
from yolo_postopt.report.acceptance import format_acceptance
from yolo_postopt.report.drift import format_drift
from yolo_postopt.report.writers import write_json
from yolo_postopt.study.results import RESULTS_VERSION
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import create_output_directory
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.options import accept_options
from yolo_postopt.utils.validation import parse_path_list


@dataclass(frozen=True)
class Check:
    """A finished check.

    Attributes:
        save_dir: The directory with `check.json`.
        results: The content of `check.json`.
    """

    save_dir: Path
    results: dict[str, Any]

    @property
    def outcome(self) -> str:
        """`met`, `not_met`, or `undecided` if the images are too little evidence for either."""
        return self.results["outcome"]

    @property
    def passed(self) -> bool:
        """Whether `outcome` is `met`. This is also the truth value of the object."""
        return self.results["passed"]

    @property
    def failures(self) -> list[str]:
        """One sentence per failed test."""
        return self.results["failures"]

    @property
    def exit_status(self) -> int:
        """The command's exit status: 0 for `met`, 1 for `not_met`, and 3 for `undecided`."""
        return Outcome(self.outcome).exit_status

    def __bool__(self) -> bool:
        return self.passed


@accept_options(CheckOptions)
def check(options: CheckOptions) -> Check:
    """Test that a recipe still does what its study recorded: on labeled data, or on images or a video without labels.

    Returns:
        The outcome, which is also saved to its `save_dir`. A failed check raises nothing.

    Raises:
        PostoptError: If an option, the recipe, the model or the data is invalid.
    """
    arguments, recipe = options.get_ultralytics_arguments(), Recipe.load(options.postprocess)
    from yolo_postopt.integrations.ultralytics.model.loading import load_model
    from yolo_postopt.integrations.ultralytics.model.origin import has_other_weights

    rules = CountingRules.from_recipes([recipe], options.match_iou, options.classes)
    arguments |= rules.to_arguments()
    if len(parse_path_list(options.model)) > 1:
        raise PostoptError("check takes one model; an ensemble's other members are named in its recipe")
    model = load_model(options.model, options.task)
    are_weights_changed = has_other_weights(recipe, model)
    name = "recipe" if isinstance(options.postprocess, Recipe) else str(options.postprocess)
    settings = {"model": model.model_name, "postprocess": name, **arguments}
    with create_output_directory(options.project, options.name or "check", options.exist_ok) as directory:
        (directory / "check.json").unlink(missing_ok=True)  # an earlier pass must not outlive an error
        if options.data is None:
            results, table, further_settings = _check_source(model, recipe, options, arguments)
        else:
            results, table, further_settings = _check_data(model, recipe, options, arguments, rules)
        settings |= further_settings
        results = {"version": RESULTS_VERSION, **results, "other_weights": are_weights_changed, "settings": settings}
        text = write_json(directory / "check.json", results)
        LOGGER.info(f"\n{table}" + ("\nThe recipe was tuned on other weights." if are_weights_changed else ""))
        if is_mlflow_enabled(options.mlflow):
            log_check(directory.name, results, recipe, {"check.json": text, "check.txt": table})
    outcome = Check(directory.resolve(), results)
    if outcome.passed:
        LOGGER.info(f"The check passed. Saved to {directory}")
    else:
        summary = "The check failed" if outcome.failures else "The check has too little evidence to pass or fail"
        LOGGER.error("\n".join([f"{summary}. Saved to {directory}", *outcome.failures, *results["undecided"]]))
    return outcome


_CheckOutput = tuple[dict[str, Any], str, dict[str, Any]]  # the results, their text, and further settings


def _check_source(model: Any, recipe: Recipe, options: CheckOptions, arguments: dict[str, Any]) -> _CheckOutput:
    from yolo_postopt.sources.images import check_source

    assert options.source is not None
    result = check_source(model, recipe, options.source, arguments)
    return result.to_dict(), format_drift(result), {"source": str(options.source)}


def _check_data(
    model: Any, recipe: Recipe, options: CheckOptions, arguments: dict[str, Any], rules: CountingRules
) -> _CheckOutput:
    from yolo_postopt.sources.recipes import RecipeCaptureSource

    if options.objective is None and rules.objective_options.get("objective") == "custom":
        raise PostoptError("the recipe was tuned for a Python function, which it cannot hold: pass objective=")
    objective_options = options.inherit_rules(rules)
    source = RecipeCaptureSource.load(
        model=model,
        data=options.data,
        recipes=[recipe],
        split_options=options,
        objective_config=objective_options,
        arguments=arguments,
    )
    model_split = source.model_split
    create_objective(objective_options, model_split.names)  # rejects an unknown class before the capture
    notes: list[str] = []
    undecided: list[str] = []
    if recipe.origin and recipe.origin.data == model_split.identity["data"]:
        notes.append("These are the images that the recipe was tuned on; split= selects others.")
    if model_split.is_repeated_as_train(options.split):
        notes.append("The data's train repeats this split. If the model was trained on it, the metrics are optimistic.")
    elif count := model_split.training_image_count:
        is_training_set = count > STATISTICS.max_training_fraction * len(model_split.split.files)
        text = f"{count} of the images are in the training set, so the metrics are optimistic."
        (undecided if is_training_set else notes).append(text)
    tuned, baseline = source.with_baseline().capture_recipes()
    result = check_acceptance(tuned, baseline, objective_options, options.seed, notes)
    result = result.model_copy(update={"undecided": [*undecided, *result.undecided]})
    settings = model_split.settings | objective_options.to_objective_settings() | {"split": options.split}
    return result.to_dict(), format_acceptance(result), settings
