"""The `tune` command: capture, study, report and log."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.mlflow.bundle import ModelBundle, create_bundle
from yolo_postopt.integrations.mlflow.runs import get_library_versions
from yolo_postopt.integrations.mlflow.store import StoreError
from yolo_postopt.integrations.mlflow.studies import log_study, read_study_record
from yolo_postopt.integrations.ultralytics.settings import is_mlflow_enabled
from yolo_postopt.integrations.ultralytics.versions import require_ultralytics
from yolo_postopt.objectives.definitions import create_objective
from yolo_postopt.options import StudyLoggingOptions, TuneOptions
from yolo_postopt.report.console import format_study
from yolo_postopt.report.progress import TrialProgress
from yolo_postopt.report.verdict import add_conclusion_text
from yolo_postopt.report.writers import write_study_files
from yolo_postopt.sources.base import CaptureSource
from yolo_postopt.sources.coco import CocoResultsSource
from yolo_postopt.study.results import StudyResults
from yolo_postopt.study.runner import StudyOutcome, run_study
from yolo_postopt.study.search.storage import get_stored_settings, open_optuna_study
from yolo_postopt.study.search.view_planning import capture_views, validate_views
from yolo_postopt.study.summary import summarize_trial
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import create_output_directory, write_atomically
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.options import accept_options
from yolo_postopt.utils.redaction import redact_credentials, redact_values
from yolo_postopt.utils.shell import format_command
from yolo_postopt.utils.validation import parse_path_list

_MODEL_OPTIONS = ("split", "holdout", "passes", "pad", "format", "ray", "log_model", "register_model")


@dataclass(frozen=True)
class Study:
    """A finished study.

    Attributes:
        recipe: The saved recipe.
        save_dir: The directory with `recipe.yaml`, `results.json`, `trials.csv` and `report.html`.
        results: The content of `results.json`.
    """

    recipe: Recipe
    save_dir: Path
    results: dict[str, Any]

    @property
    def baseline(self) -> dict[str, float]:
        """The metrics of stock NMS on the tuning split."""
        return self.results["baseline"]

    @property
    def tuned(self) -> dict[str, float]:
        """The metrics of the recipe on the tuning split, which are optimistic."""
        return self.results["tuned"]

    @property
    def expected(self) -> dict[str, dict[str, float]]:
        """By metric, what to expect of the recipe on new images: `value`, and `low` and `high` of its 90% interval."""
        return self.results["expected"]

    @property
    def expected_gain(self) -> dict[str, dict[str, float]]:
        """By metric, the expected gain over stock NMS: `value`, and `low` and `high` of its 90% interval."""
        return self.results["expected_gain"]

    @property
    def verdict(self) -> str:
        """`gain`, `uncertain`, `none` or `infeasible`."""
        return self.results["verdict"]

    @property
    def exit_status(self) -> int:
        """The command's exit status: 1 for an unmet constraint, 3 for one with too little evidence, else 0."""
        return self.results["conclusion"]["exit_status"]


@accept_options(TuneOptions)
def tune(options: TuneOptions) -> Study:
    """Find the best recipe for a model and its data, or for any detector's COCO-format results.

    Returns:
        The finished study, which is also saved to its `save_dir`.

    Raises:
        PostoptError: If an option, the model or the data is invalid.
    """
    source = _open_source(options)
    validate_views(source, options)
    objective = create_objective(options, source.names)
    optuna_study = open_optuna_study(options, source.identity)
    stored_settings = get_stored_settings(optuna_study)
    with (
        _copy_weights(source, options) as bundle,
        create_output_directory(options.project, options.name or "tune", options.exist_ok) as directory,
    ):
        capture, view_space = capture_views(source, options, stored_settings)
        with TrialProgress(options.max_trials, objective.name) as progress:
            outcome = run_study(
                capture, view_space, options, provider=source, optuna_study=optuna_study, on_trial=progress.update
            )
        outcome = add_conclusion_text(outcome)
        outcome = _add_provenance(
            outcome, source=source, study_settings=options.to_settings(stored_settings), directory=directory
        )
        _save_outcome(outcome, source=source, options=options, directory=directory)
        if bundle or is_mlflow_enabled(options.mlflow):
            _log_study(directory, bundle, options)
    LOGGER.info(_format_closing_message(outcome.results, directory))
    return Study(outcome.recipe, directory.resolve(), outcome.results.to_dict())


def _open_source(options: TuneOptions) -> CaptureSource:
    if options.predictions is None and options.labels is None:
        return _open_model_source(options)
    return _open_file_source(options)


def _open_model_source(options: TuneOptions) -> CaptureSource:
    if options.model is None or options.data is None:
        raise PostoptError("a study needs model= and data=, or predictions= and labels=")
    with require_ultralytics():
        from yolo_postopt.sources.model import ModelSource

    models = parse_path_list(options.model)
    return ModelSource.load(models, options.data, config=options, arguments=options.get_ultralytics_arguments())


def _open_file_source(options: TuneOptions) -> CaptureSource:
    if options.model is not None or options.data is not None:
        raise PostoptError("pass model= and data=, or predictions= and labels=, not both")
    if options.predictions is None or options.labels is None:
        missing = "labels" if options.predictions else "predictions"
        raise PostoptError(f"predictions= and labels= are both required; {missing}= is missing")
    for name in options.list_changed_options([*_MODEL_OPTIONS, *options.list_forwarded()]):
        if name != "max_det":
            raise PostoptError(f"{name}= needs a model; it cannot be used with predictions=")
    result_paths = list(map(Path, parse_path_list(options.predictions)))
    return CocoResultsSource.read(result_paths, Path(options.labels), groups=options.groups, max_det=options.max_det)


def _copy_weights(source: CaptureSource, options: TuneOptions) -> AbstractContextManager[ModelBundle | None]:
    """Copy the weights to log before the study, so that a failure comes early and a later edit has no effect."""
    if not options.model_option:
        return nullcontext()
    return create_bundle(parse_path_list(options.model), options.task, source.identity["model"])


def _add_provenance(
    outcome: StudyOutcome, *, source: CaptureSource, study_settings: Mapping[str, Any], directory: Path
) -> StudyOutcome:
    """Return `outcome` with its source, settings and library versions in the results and in the recipe's origin."""
    provenance = source.get_provenance()
    command = source.format_next_command(directory / "recipe.yaml") if outcome.recipe.is_deployable else ""
    result_fields: dict[str, Any] = {
        "command": redact_credentials(command),
        "settings": redact_values({**provenance.settings, **study_settings}),
        "fingerprints": {key: source.identity[key] for key in ("model", "data")},
        "versions": get_library_versions(),
    }
    if holdout := outcome.results.holdout:
        result_fields["holdout"] = holdout.model_copy(update={"seen_image_count": provenance.seen_holdout_image_count})
    results = outcome.results.model_copy(update=result_fields)

    origin_fields = {
        "weights": provenance.weights_fingerprint,
        "data": source.identity["data"],
        "classes": provenance.classes,
    }
    assert outcome.recipe.origin is not None
    recipe = outcome.recipe.replace(origin=outcome.recipe.origin.model_copy(update=origin_fields))
    return replace(outcome, recipe=recipe, results=results)


def _save_outcome(outcome: StudyOutcome, *, source: CaptureSource, options: TuneOptions, directory: Path) -> None:
    results = outcome.results
    recipe = outcome.recipe
    trials = [summarize_trial(trial, outcome.view_space) for trial in outcome.trials]
    write_study_files(directory, recipe, results, trials)
    LOGGER.info(format_study(results, recipe))
    if options.plots:
        from yolo_postopt.report.html.page import render_report
        from yolo_postopt.study.diagnostics.collection import compute_diagnostics

        baseline = outcome.view_space.create_baseline()
        diagnostics = compute_diagnostics(outcome, options.seed)
        page = render_report(results, recipe, baseline, trials, diagnostics, source.get_image_reader())
        write_atomically(directory / "report.html", page)


def _format_closing_message(results: StudyResults, directory: Path) -> str:
    message = f"Saved to {directory}. {results.conclusion.heading}."
    if results.conclusion.trade_offs:
        message += f" {results.conclusion.trade_offs}"
    if results.command:
        message += f" Next:\n  {results.command}"
    return message


def _log_study(directory: Path, bundle: ModelBundle | None, options: TuneOptions) -> None:
    record = read_study_record(directory, log_images=options.log_images)
    try:
        log_study(record, bundle, options.register_model)
    except StoreError as failure:
        names = options.list_changed_options(list(StudyLoggingOptions.list_options()))
        arguments = {name: getattr(options, name) for name in names}
        command = format_command("yolo-postopt upload", study=directory, **arguments)
        LOGGER.warning(f"{failure}\nThe study is saved. Log it later with: {command}")
