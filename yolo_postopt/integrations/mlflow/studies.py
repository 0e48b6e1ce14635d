"""Reading a saved study, and logging it with its trials and its model."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolo_postopt.integrations.mlflow.bundle import RECIPE_FILE, ModelBundle
from yolo_postopt.integrations.mlflow.parameters import (
    MetricPoint,
    flatten_values,
    format_recipe_parameters,
    index_rows,
    list_metrics,
    select_class_metrics,
)
from yolo_postopt.integrations.mlflow.store import MlflowStore
from yolo_postopt.integrations.mlflow.worker import write_run
from yolo_postopt.integrations.mlflow.writing import DatasetRecord, RunRecord, WriteResult, write_to_store
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.study.results import RESULTS_VERSION
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import DEFAULT_PROJECT
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.redaction import redact_credentials
from yolo_postopt.utils.shell import quote_argument
from yolo_postopt.utils.yaml_io import format_yaml

MAX_CHILD_RUNS = 10
_METRIC_SECTIONS = ("baseline", "tuned", "expected", "expected_gain", "padding_gain", "milliseconds")

_TrialRow = Mapping[str, str]  # a row of `trials.csv`


@dataclass(frozen=True, kw_only=True)
class StudyRecord:
    """A saved study, in the form in which it is logged.

    Attributes:
        run: The study's run, with its best trials as children.
        recipe_params: The parameters of `run` that describe the recipe. A logged model has them too.
        settings: The study's options and inputs, without the search space.
        model_fingerprint: The fingerprint of the weights that were tuned.
        is_deployable: Whether the recipe meets its constraints, or the user has allowed it regardless.
    """

    run: RunRecord
    recipe: RecipeConfig
    recipe_params: Mapping[str, str]
    settings: Mapping[str, Any]
    model_fingerprint: str
    is_deployable: bool


def read_study_record(directory: Path, *, log_images: bool) -> StudyRecord:
    """Read and validate all of a study's files, so that invalid ones create no run.

    `results.json` is read as a plain mapping, because that of an earlier release has fewer keys.
    """
    if not (directory / "results.json").is_file():
        raise PostoptError(f"'{directory}' is not a study's directory: it has no results.json")
    texts = _read_artifacts(directory, log_images=log_images)
    with _name_file_in_errors(directory / "results.json"):
        results = _parse_results(texts["results.json"])
        settings = dict(results["settings"])
        texts["search_space.yaml"] = format_yaml(settings.pop("methods"))
        model_fingerprint = results["fingerprints"]["model"]
        provenance = flatten_values({key: results[key] for key in ("verdict", "versions", "fingerprints")})
        metrics = _list_study_metrics(results)
        dataset = _create_dataset_record(results)
        metric_names = set(results["tuned"])
        selected_number = results["best_trial"]
    with _name_file_in_errors(directory / "trials.csv"):
        trials = list(csv.DictReader(io.StringIO(texts["trials.csv"])))
        metric_columns = [column for column in trials[0] if column in metric_names]
        metrics += _list_trial_metrics(trials, metric_columns)
        best_trials = _select_best_trials(trials, selected_number)
        children = [_create_trial_record(trial, metric_columns) for trial in best_trials]
    recipe = RecipeConfig.load(directory / RECIPE_FILE)
    with _name_file_in_errors(directory / RECIPE_FILE):
        recipe_params = format_recipe_parameters(recipe)
    run = RunRecord(
        name=_get_run_name(directory.resolve()),
        params=settings | provenance | recipe_params,
        metrics=metrics,
        texts=texts,
        dataset=dataset,
        children=children,
    )
    return StudyRecord(
        run=run,
        recipe=recipe,
        recipe_params=recipe_params,
        settings=settings,
        model_fingerprint=model_fingerprint,
        is_deployable=results["verdict"] != "infeasible" or recipe.allow_infeasible,
    )


@contextmanager
def _name_file_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise PostoptError(f"{path} is not a study's file: it has no {error}") from None
    except (OSError, ValueError, TypeError, IndexError, csv.Error) as error:
        raise PostoptError(f"{path} cannot be read: {error}") from None


def _read_text(path: Path) -> str:
    with _name_file_in_errors(path):
        return path.read_text(encoding="utf-8-sig")


def _read_artifacts(directory: Path, *, log_images: bool) -> dict[str, str]:
    """Return the content of the study's files by name. Release 0.2.0 stored a URL's query, so two are redacted."""
    texts = {
        RECIPE_FILE: _read_text(directory / RECIPE_FILE),
        "results.json": redact_credentials(_read_text(directory / "results.json")),
        "trials.csv": _read_text(directory / "trials.csv"),
    }
    if (directory / "report.html").exists():
        report = redact_credentials(_read_text(directory / "report.html"))
        texts["report.html"] = report if log_images else _remove_images(report)
    return texts


def _remove_images(report: str) -> str:
    """Return the report without the user's images, which are its only `figure` elements."""
    note = "<p class='note'>The images are left out of this copy; log_images=True includes them.</p>"
    return re.sub(r"(?s)(?:\s*<figure.*?</figure>)+", note, report)


def _parse_results(text: str) -> dict[str, Any]:
    results = json.loads(text)
    if results["version"] != RESULTS_VERSION:
        raise ValueError(f"this release reads format {RESULTS_VERSION}, not {results['version']}; upgrade yolo-postopt")
    return results


def _get_run_name(directory: Path) -> str:
    """Return the directory's name, after that of its project unless that is the default."""
    project = directory.parent
    is_default = project.parts[-len(DEFAULT_PROJECT.parts) :] == DEFAULT_PROJECT.parts
    return directory.name if is_default else f"{project.name}/{directory.name}"


def _create_dataset_record(results: Mapping[str, Any]) -> DatasetRecord:
    settings = results["settings"]
    path = settings.get("data") or settings["labels"]
    name = "/".join(Path(path).parts[-2:])
    if "data" in settings:
        name += f" ({settings['split']})"
    profile = {key: results[key] for key in ("images", "labels")}
    return DatasetRecord(name=name, path=path, digest=results["fingerprints"]["data"], profile=profile)


def _list_study_metrics(results: Mapping[str, Any]) -> list[MetricPoint]:
    def select_tuned_metrics(row: Mapping[str, Any]) -> dict[str, Any]:
        return select_class_metrics(row.get("tuned", {}), results["settings"])

    def select_class_values(row: Mapping[str, Any]) -> dict[str, Any]:
        expected = select_class_metrics(row.get("expected", {}), results["settings"])
        return {"conf": row["conf"], **select_tuned_metrics(row), "expected": expected}

    sections = {section: results.get(section) for section in _METRIC_SECTIONS}
    sections["sweep"] = results.get("sweep", {}).get("metrics")
    sections["classes"] = results["classes"]
    sections["constraints"] = results.get("constraints", ())
    values = index_rows(sections, select_class_values)
    values["holdout"] = index_rows(results.get("holdout") or {}, select_tuned_metrics)
    return list_metrics(values)


def _list_trial_metrics(trials: Sequence[_TrialRow], metric_columns: Sequence[str]) -> list[MetricPoint]:
    """Return each metric's history, with a trial's number as the step."""
    return [
        MetricPoint(f"trial/{column}", float(trial[column]), step=int(trial["trial"]))
        for trial in trials
        for column in metric_columns
    ]


def _select_best_trials(trials: Sequence[_TrialRow], selected_number: int) -> list[_TrialRow]:
    """Return the selected trial and the best others. A sampler repeats recipes, so each counts once."""
    ranked_trials = sorted(trials, key=lambda trial: (int(trial["trial"]) != selected_number, -float(trial["merit"])))
    distinct_trials: dict[tuple[str, ...], _TrialRow] = {}
    for trial in ranked_trials:
        content = tuple(value for column, value in trial.items() if column not in ("trial", "seconds"))
        distinct_trials.setdefault(content, trial)
    return list(distinct_trials.values())[:MAX_CHILD_RUNS]


def _create_trial_record(trial: _TrialRow, metric_columns: Sequence[str]) -> RunRecord:
    return RunRecord(
        name=f"trial {trial['trial']}: {trial['method']}",
        params={column: value for column, value in trial.items() if value and column not in metric_columns},
        metrics=[MetricPoint(column, float(trial[column])) for column in metric_columns],
    )


def log_study(study: StudyRecord, bundle: ModelBundle | None, registered_name: str | None) -> None:
    """Log `study`, with `bundle` as its model, and register that model under `registered_name`.

    Raises:
        StoreError: If the store cannot be written.
    """
    if bundle and not study.is_deployable:
        LOGGER.warning("The recipe does not meet its constraints, so no model is logged or registered")
        bundle = None
    if bundle:
        result, model_uri = _write_run_with_model(study, bundle, registered_name)
        usage = f"Serve the model with: mlflow models serve --env-manager local --model-uri {quote_argument(model_uri)}"
    else:
        result = write_run(study.run)
        usage = f"The recipe is runs:/{result.run_id}/{RECIPE_FILE}"
    result.log_messages()
    LOGGER.info(usage)  # apart from the store's URI, whose password the logger masks wherever a message repeats it


def _write_run_with_model(
    study: StudyRecord, bundle: ModelBundle, registered_name: str | None
) -> tuple[WriteResult, str]:
    """Return the result of the write, and the URI of the model or of its registered version."""
    bundle.add_recipe(study.recipe)
    model_uri = ""

    def add_model(store: MlflowStore, run_id: str) -> None:
        nonlocal model_uri
        with store.allow_transfer():  # the import alone takes seconds
            from yolo_postopt.integrations.mlflow.models import log_model, register_model

        model_uri = log_model(store, run_id, bundle, study.recipe_params)
        if registered_name:
            model_uri = register_model(store, model_uri, registered_name)

    result = write_to_store(study.run, before_end=add_model)
    return result, model_uri
