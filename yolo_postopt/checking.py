"""The `check` command: test a recipe and a model against the recipe's origin, with or without labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yolo_postopt.checks.acceptance import check_acceptance
from yolo_postopt.checks.drift.config import DRIFT
from yolo_postopt.checks.drift.detection import check_drift
from yolo_postopt.checks.drift.findings import UnreadableFiles
from yolo_postopt.checks.drift.results import DriftResult
from yolo_postopt.checks.findings import Finding, SplitRepeatedAsTrain, TrainingImages, TuningImages
from yolo_postopt.checks.results import AcceptanceResult
from yolo_postopt.evaluation.statistics import STATISTICS
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.mlflow.runs import log_check
from yolo_postopt.integrations.ultralytics.settings import is_mlflow_enabled
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.objectives.outcome import Outcome
from yolo_postopt.options import CheckOptions
from yolo_postopt.recipe.counting import CountingRules
from yolo_postopt.report.acceptance import format_acceptance, serialize_acceptance
from yolo_postopt.report.drift import format_drift, format_drift_finding, serialize_drift
from yolo_postopt.report.writers import write_json
from yolo_postopt.study.results import RESULTS_VERSION
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike, create_output_directory
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.options import accept_options
from yolo_postopt.utils.validation import parse_path_list

if TYPE_CHECKING:
    from yolo_postopt.sources.model_split import ModelSplit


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


@dataclass(frozen=True, kw_only=True)
class _CheckOutput:
    """What one kind of check contributes: its part of `check.json`, its printed text, and its own settings."""

    results: dict[str, Any]
    table: str
    settings: dict[str, Any]


@accept_options(CheckOptions)
def check(options: CheckOptions) -> Check:
    """Test that a recipe still does what its study recorded: on labeled data, or on images or a video without labels.

    Returns:
        The outcome, which is also saved to its `save_dir`. A failed check raises nothing.

    Raises:
        PostoptError: If an option, the recipe, the model or the data is invalid.
    """
    arguments = options.get_ultralytics_arguments()
    recipe = Recipe.load(options.postprocess)
    from yolo_postopt.integrations.ultralytics.model.loading import load_model
    from yolo_postopt.integrations.ultralytics.model.origin import has_other_weights

    rules = CountingRules.from_recipes([recipe], options.match_iou, options.classes)
    arguments |= rules.to_arguments()
    if len(parse_path_list(options.model)) > 1:
        raise PostoptError("check takes one model; an ensemble's other members are named in its recipe")
    model = load_model(options.model, options.task)
    are_weights_changed = has_other_weights(recipe, model)
    recipe_name = "recipe" if isinstance(options.postprocess, Recipe) else str(options.postprocess)
    settings = {"model": model.model_name, "postprocess": recipe_name, **arguments}

    with create_output_directory(options.project, options.name or "check", options.exist_ok) as directory:
        (directory / "check.json").unlink(missing_ok=True)  # an earlier pass must not outlive an error
        if options.source is None:
            output = _check_data(model=model, recipe=recipe, options=options, arguments=arguments, rules=rules)
        else:
            drift = check_source(options.source, model=model, recipe=recipe, arguments=arguments)
            output = _CheckOutput(
                results=serialize_drift(drift), table=format_drift(drift), settings={"source": str(options.source)}
            )
        results = {
            "version": RESULTS_VERSION,
            **output.results,
            "other_weights": are_weights_changed,
            "settings": settings | output.settings,
        }
        text = write_json(directory / "check.json", results)
        weights_note = "\nThe recipe was tuned on other weights." if are_weights_changed else ""
        LOGGER.info(f"\n{output.table}{weights_note}")
        if is_mlflow_enabled(options.mlflow):
            log_check(directory.name, results, recipe, {"check.json": text, "check.txt": output.table})

    finished_check = Check(save_dir=directory.resolve(), results=results)
    _log_outcome(finished_check, directory)
    return finished_check


def check_source(source: PathLike, *, model: Any, recipe: Recipe, arguments: Mapping[str, Any]) -> DriftResult:
    """Run `recipe` on the unlabeled images of `source`, and compare its output with the recipe's `origin.output`.

    Raises:
        PostoptError: If the recipe has no `origin.output` or does not fit the model, or `source` has too few images.
    """
    from yolo_postopt.sources.images import observe_source

    if recipe.origin is None or recipe.origin.output is None:
        raise PostoptError(
            "this recipe has no origin.output to compare source= with; tune again, or check it on labels with data="
        )
    observed = observe_source(source, model=model, recipe=recipe, arguments=arguments)
    image_count = len(observed.observations)
    if image_count < DRIFT.min_images:
        message = f"check needs at least {DRIFT.min_images} images or frames, and source '{source}' has {image_count}."
        if observed.unreadable_files:
            message += f" {format_drift_finding(UnreadableFiles(observed.unreadable_files))}"
        raise PostoptError(message)
    return check_drift(observed, recipe.origin.output)


def _check_data(
    *, model: Any, recipe: Recipe, options: CheckOptions, arguments: Mapping[str, Any], rules: CountingRules
) -> _CheckOutput:
    from yolo_postopt.sources.recipes import RecipeCaptureSource

    if options.objective is None and rules.objective_options.get("objective") == "custom":
        raise PostoptError("the recipe was tuned for a Python function, which it cannot hold: pass objective=")
    objective_config = options.inherit_rules(rules)
    capture_source = RecipeCaptureSource.load(
        model=model,
        data=options.data,
        recipes=[recipe],
        split_options=options,
        objective_config=objective_config,
        arguments=arguments,
    )
    model_split = capture_source.model_split
    create_objective(objective_config, model_split.names)  # rejects an unknown class before the capture
    tuned, baseline = capture_source.with_baseline().capture_recipes()
    result = check_acceptance(tuned, baseline, objective_config, options.seed)
    result = _add_seen_image_findings(result, recipe, model_split)
    return _CheckOutput(
        results=serialize_acceptance(result),
        table=format_acceptance(result),
        settings=model_split.settings | objective_config.to_objective_settings() | {"split": options.split},
    )


def _add_seen_image_findings(result: AcceptanceResult, recipe: Recipe, model_split: "ModelSplit") -> AcceptanceResult:
    """Return `result` with findings about the images that the study or the training has seen."""
    notes: list[Finding] = []
    undecided: list[Finding] = []
    if recipe.origin and recipe.origin.data == model_split.identity["data"]:
        notes.append(TuningImages())
    training_image_count = model_split.training_image_count
    if model_split.is_repeated_as_train(model_split.split.name):
        notes.append(SplitRepeatedAsTrain())
    elif training_image_count > STATISTICS.max_training_fraction * len(model_split.split.files):
        undecided.append(TrainingImages(training_image_count))
    elif training_image_count:
        notes.append(TrainingImages(training_image_count))
    return result.prepend_findings(undecided=undecided, notes=notes)


def _log_outcome(finished_check: Check, directory: Path) -> None:
    if finished_check.passed:
        LOGGER.info(f"The check passed. Saved to {directory}")
        return
    failures = finished_check.failures
    summary = "The check failed" if failures else "The check has too little evidence to pass or fail"
    LOGGER.error("\n".join([f"{summary}. Saved to {directory}", *failures, *finished_check.results["undecided"]]))
