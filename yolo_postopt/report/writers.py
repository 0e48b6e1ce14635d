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
    return _format_csv(rows, list(dict.fromkeys(key for row in rows for key in row)))


def write_json(path: Path, content: Mapping[str, Any]) -> str:
    """Write `content` without the credentials of any URL in it, and return the text."""
    text = json.dumps(redact_values(content), indent=1, ensure_ascii=False) + "\n"
    write_atomically(path, text := text.encode(errors="replace").decode())  # a file name need not be valid Unicode
    return text


def write_study_files(
    directory: Path, recipe: RecipeConfig, results: StudyResults, trials: Sequence[TrialResult]
) -> None:
    """`results.json` is written last, so a directory that has it is complete."""
    for stale_name in ("results.json", "report.html"):
        (directory / stale_name).unlink(missing_ok=True)
    recipe.save(directory / "recipe.yaml")
    write_atomically(directory / "trials.csv", _format_trials(trials))
    write_atomically(directory / "results.json", json.dumps(results.to_dict(), indent=1, ensure_ascii=False) + "\n")


def create_misses_row(image_name: str, false_negative: FalseNegative, names: Sequence[str]) -> dict[str, str]:
    target, candidate, suppressor = false_negative.ground_truth, false_negative.candidate, false_negative.suppressor
    cells = (
        image_name, names[target.classes[0]], format_box(target), false_negative.cause,
        format_box(candidate) if candidate else "", f"{candidate.scores[0]:.4f}" if candidate else "",
        format_box(suppressor) if suppressor else "", false_negative.explanation,
    )  # fmt: skip
    return dict(zip(_MISSES_COLUMNS, cells, strict=True))


def write_misses(path: Path, rows: Sequence[Mapping[str, str]]) -> None:
    """A cell that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    escaped = [
        {key: f"'{cell}" if cell.startswith(_FORMULA_PREFIXES) else cell for key, cell in row.items()} for row in rows
    ]
    write_atomically(path, _format_csv(escaped, _MISSES_COLUMNS))
