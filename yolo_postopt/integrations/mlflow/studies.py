"""Reading a saved study, and logging it with its trials and its model."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from yolo_postopt.integrations.mlflow.bundle import RECIPE_FILE, ModelBundle
from yolo_postopt.integrations.mlflow.parameters import (
    flatten_values,
    format_recipe_parameters,
    index_rows,
    list_metrics,
    select_class_metrics,
)
from yolo_postopt.integrations.mlflow.store import MlflowStore, RunRecord, write_to_store
from yolo_postopt.integrations.mlflow.worker import write_run
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.study.results import RESULTS_VERSION
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import DEFAULT_PROJECT
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.redaction import redact_credentials
from yolo_postopt.utils.shell import quote_argument
from yolo_postopt.utils.yaml_io import format_yaml

MAX_CHILD_RUNS = 10
_ARTIFACTS = (RECIPE_FILE, "results.json", "trials.csv", "report.html")
_METRIC_SECTIONS = ("baseline", "tuned", "expected", "expected_gain", "padding_gain", "milliseconds")


def _select_best_trials(trials: Sequence[dict[str, str]], selected_number: int) -> list[dict[str, str]]:
    """Return the selected trial and the best others. A sampler repeats recipes, so each counts once."""
    distinct: dict[object, dict[str, str]] = {}
    for trial in sorted(trials, key=lambda trial: (int(trial["trial"]) != selected_number, -float(trial["merit"]))):
        distinct.setdefault(tuple(value for key, value in trial.items() if key not in ("trial", "seconds")), trial)
    return list(distinct.values())[:MAX_CHILD_RUNS]


def _remove_images(report: str) -> str:
    """Return the report without the user's images, which are its only `figure` elements."""
    note = "<p class='note'>The images are left out of this copy; log_images=True includes them.</p>"
    return re.sub(r"(?s)(?:\s*<figure.*?</figure>)+", note, report)


@contextmanager
def _name_file_in_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise PostoptError(f"{path} is not a study's file: it has no {error}") from None
    except (OSError, ValueError, TypeError, IndexError, csv.Error) as error:
        raise PostoptError(f"{path} cannot be read: {error}") from None


def _list_metrics(results: Mapping[str, Any]) -> list[tuple[str, float, int]]:
    def select_metrics(row: Mapping[str, Any], key: str = "tuned") -> dict[str, Any]:
        return select_class_metrics(row.get(key, {}), results["settings"])

    sections = {section: results.get(section) for section in _METRIC_SECTIONS}
    sections["sweep"] = results.get("sweep", {}).get("metrics")
    sections |= {"classes": results["classes"], "constraints": results.get("constraints", ())}
    values = index_rows(
        sections, lambda row: {"conf": row["conf"], **select_metrics(row), "expected": select_metrics(row, "expected")}
    )
    return list_metrics(values | {"holdout": index_rows(results.get("holdout") or {}, select_metrics)})


class SavedStudy:
    """A study's files. The constructor reads and validates them, so that invalid ones create no run.

    `results.json` is read as a plain mapping, because that of an earlier release has fewer keys.

    Attributes:
        settings: The study's options and source, without the search space.
        fingerprints: Those of the `model` and the `data`.
    """

    def __init__(self, directory: Path, *, log_images: bool) -> None:
        if not (directory / "results.json").is_file():
            raise PostoptError(f"'{directory}' is not a study's directory: it has no results.json")
        self._directory, self._texts = directory.resolve(), {}
        for file_name in _ARTIFACTS:
            if file_name != "report.html" or (directory / file_name).exists():
                with _name_file_in_errors(directory / file_name):
                    self._texts[file_name] = (directory / file_name).read_text(encoding="utf-8-sig")
        for file_name in self._texts.keys() & {"results.json", "report.html"}:  # release 0.2.0 stored a URL's query
            self._texts[file_name] = redact_credentials(self._texts[file_name])
        if "report.html" in self._texts and not log_images:
            self._texts["report.html"] = _remove_images(self._texts["report.html"])
        with _name_file_in_errors(directory / "results.json"):
            self._read_results(json.loads(self._texts["results.json"]))
        with _name_file_in_errors(directory / "trials.csv"):
            self._read_trials(list(csv.DictReader(io.StringIO(self._texts["trials.csv"]))))
        self._recipe = RecipeConfig.load(directory / RECIPE_FILE)
        with _name_file_in_errors(directory / RECIPE_FILE):
            self._recipe_params = format_recipe_parameters(self._recipe)

    def _read_results(self, results: Mapping[str, Any]) -> None:
        if results["version"] != RESULTS_VERSION:
            raise ValueError(
                f"this release reads format {RESULTS_VERSION}, not {results['version']}; upgrade yolo-postopt"
            )
        self.settings: dict[str, Any] = dict(results["settings"])
        self.fingerprints: dict[str, str] = {key: results["fingerprints"][key] for key in ("model", "data")}
        self._texts["search_space.yaml"] = format_yaml(self.settings.pop("methods"))
        provenance = flatten_values({key: results[key] for key in ("verdict", "versions", "fingerprints")})
        self._params, self._metrics = self.settings | provenance, _list_metrics(results)
        self._metric_names, self._selected_number = set(results["tuned"]), results["best_trial"]
        self._data_path = self.settings.get("data") or self.settings["labels"]
        self._data_profile = {key: results[key] for key in ("images", "labels")}

    def _read_trials(self, trials: Sequence[dict[str, str]]) -> None:
        keys = [key for key in trials[0] if key in self._metric_names]
        self._metrics += [(f"trial/{key}", float(trial[key]), int(trial["trial"])) for trial in trials for key in keys]
        self._children = [
            RunRecord(
                f"trial {trial['trial']}: {trial['method']}",
                {key: value for key, value in trial.items() if value and key not in keys},
                [(key, float(trial[key]), 0) for key in keys],
            )
            for trial in _select_best_trials(trials, self._selected_number)
        ]

    def log(self, bundle: ModelBundle | None = None, registered_name: str | None = None) -> str | None:
        """Log the study, with `bundle` as its model. Returns why the store could not be written, or None."""
        is_deployable = self._params["verdict"] != "infeasible" or self._recipe.allow_infeasible
        if bundle and not is_deployable:
            LOGGER.warning("The recipe does not meet its constraints, so no model is logged or registered")
            bundle = None
        if bundle:
            bundle.add_recipe(self._recipe)
        model_uris = []

        def add_model(store: MlflowStore, run_id: str) -> None:
            assert bundle is not None
            with store.allow_transfer():  # the import alone takes seconds
                from yolo_postopt.integrations.mlflow.models import log_model, register_model

            uri = log_model(store, run_id, bundle, self._recipe_params)
            model_uris.append(register_model(store, uri, registered_name) if registered_name else uri)

        record = self._create_record()
        run_id, text = write_to_store(record, add_model) if bundle else write_run(record)
        if run_id is None:
            return text
        usage = f"The recipe is runs:/{run_id}/{RECIPE_FILE}"
        for uri in model_uris:
            usage = f"Serve the model with: mlflow models serve --env-manager local --model-uri {quote_argument(uri)}"
        LOGGER.info(f"{text}\n{usage}")
        return None

    def _get_run_name(self) -> str:
        """Return the directory's name, after that of its project unless that is the default."""
        project = self._directory.parent
        is_default = project.parts[-len(DEFAULT_PROJECT.parts) :] == DEFAULT_PROJECT.parts
        return self._directory.name if is_default else f"{project.name}/{self._directory.name}"

    def _create_record(self) -> RunRecord:
        dataset_name = "/".join(Path(self._data_path).parts[-2:])
        if "data" in self.settings:
            dataset_name += f" ({self.settings['split']})"
        dataset = dataset_name, self._data_path, self.fingerprints["data"], self._data_profile
        params = self._params | self._recipe_params
        return RunRecord(self._get_run_name(), params, self._metrics, self._texts, dataset, self._children)
