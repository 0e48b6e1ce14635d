"""The data files of a study and of `inspect`."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from yolo_postopt.evaluation.tracing import FalseNegative, format_box
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.study.results import StudyResults, TrialResult
from yolo_postopt.utils.files import write_atomically
from yolo_postopt.utils.redaction import redact_values

_MISSES_COLUMNS = ("image", "class", "label", "cause", "candidate", "candidate_score", "suppressor", "explanation")
_FORMULA_PREFIXES = tuple("=+-@\t\r")


def _format_csv(rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _format_trials(trials: Sequence[TrialResult]) -> str:
    rows = [
        {
            "trial": trial.number,
            "method": trial.method,
            "views": ", ".join(trial.views),
            "merit": trial.selection_score,
            **trial.metrics,
            "allowed": trial.is_allowed,
            "seconds": round(trial.seconds, 5),
            **{name: value for name, value in trial.parameters.items() if "." in name},
        }
        for trial in trials
    ]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return _format_csv(rows, columns)


def write_json(path: Path, content: Mapping[str, Any]) -> str:
    """Write `content` without the credentials of any URL in it, and return the text."""
    text = json.dumps(redact_values(content), indent=1, ensure_ascii=False) + "\n"
    text = text.encode(errors="replace").decode()  # a file name need not be valid Unicode
    write_atomically(path, text)
    return text


def write_study_files(
    directory: Path, recipe: RecipeConfig, results: StudyResults, trials: Sequence[TrialResult]
) -> None:
    """Write the recipe, the trials and, last, `results.json`, so that a directory that has that file is complete."""
    for stale_name in ("results.json", "report.html"):
        (directory / stale_name).unlink(missing_ok=True)
    recipe.save(directory / "recipe.yaml")
    write_atomically(directory / "trials.csv", _format_trials(trials))
    write_atomically(directory / "results.json", json.dumps(results.to_dict(), indent=1, ensure_ascii=False) + "\n")


def create_misses_row(image_name: str, false_negative: FalseNegative, names: Sequence[str]) -> dict[str, str]:
    ground_truth = false_negative.ground_truth
    candidate = false_negative.candidate
    suppressor = false_negative.suppressor
    return {
        "image": image_name,
        "class": names[ground_truth.classes[0]],
        "label": format_box(ground_truth),
        "cause": false_negative.cause,
        "candidate": format_box(candidate) if candidate else "",
        "candidate_score": f"{candidate.scores[0]:.4f}" if candidate else "",
        "suppressor": format_box(suppressor) if suppressor else "",
        "explanation": false_negative.explanation,
    }


def _escape_formula(cell: str) -> str:
    """Prepend an apostrophe to a cell that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell


def write_misses(path: Path, rows: Sequence[Mapping[str, str]]) -> None:
    escaped_rows = [{key: _escape_formula(cell) for key, cell in row.items()} for row in rows]
    write_atomically(path, _format_csv(escaped_rows, _MISSES_COLUMNS))
