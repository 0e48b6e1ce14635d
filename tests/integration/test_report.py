"""report.html, as a browser shows it."""

import csv
import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.browser import assert_slider_shows, launch_browser, open_page
from helpers.inputs import (
    SPECIAL_FILE_PREFIX,
    SPECIAL_NAMES,
    copy_with_special_names,
    create_detections,
    write_coco_files,
)
from helpers.mlflow_stores import list_runs, write_empty_database
from ultralytics import YOLO

import yolo_postopt
from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.error_analysis import ErrorAnalysis, ErrorType
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.model_spec import ModelSpec
from yolo_postopt.study.diagnostics import collection
from yolo_postopt.study.diagnostics.trials import compute_importances

FAST_OPTIONS = {"trials": 14, "mlflow": False}
FALSE_POSITIVE_TYPES = ("Duplicate", "Wrong class", "Poor location", "Background")


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@contextmanager
def open_report(browser, study, width=1280):
    url = (study.save_dir / "report.html").as_uri()
    with open_page(browser, url, width) as (page, errors):
        page.goto(url)
        yield page
    assert not errors


def read_error_counts(page):
    error_types = [text.split("\n")[0] for text in page.locator("#errors .bars > div:nth-child(odd)").all_inner_texts()]
    counts = [int(text.replace(",", "")) for text in page.locator("#errors .bar").all_inner_texts()]
    return {
        column: dict(zip(error_types, counts[start::2], strict=True))
        for start, column in enumerate(("baseline", "tuned"))
    }


def assert_page_matches_results(page, results):
    for column in ("baseline", "tuned"):
        assert_slider_shows(page, column, results[column], results["images"])
    counts = read_error_counts(page)["tuned"]
    assert sum(counts[error_type] for error_type in FALSE_POSITIVE_TYPES) == results["tuned"]["false_alarms"]
    assert counts["Lost in post-processing"] + counts["Never proposed"] == results["tuned"]["misses"]
    assert "nan" not in page.inner_text("main").split()


@pytest.fixture(scope="module")
def study(weights, data, tmp_path_factory):
    return yolo_postopt.tune(weights, data, project=tmp_path_factory.mktemp("report"), holdout="test", **FAST_OPTIONS)


def test_report_is_complete_and_matches_results(browser, study):
    assert (study.save_dir / "report.html").stat().st_size < 5_000_000
    with open_report(browser, study) as page:
        assert page.inner_text("h1") == "Use the tuned recipe"
        assert page.inner_text("#command") == study.results["command"]
        assert_page_matches_results(page, study.results)
        assert read_error_counts(page)["baseline"]["Duplicate"] == study.baseline["duplicates"]
        assert page.locator("#classes th.name").all_inner_texts() == ["melon", "pumpkin", "apple"]
        assert page.inner_text("#heat td.baseline") == f"{study.baseline['objective'] * 100:.1f}"
        assert page.locator("#heat td.tuned").count() == 1
        assert page.locator("#curves polyline").count() == 5
        baseline_name = page.inner_text("#heat tr:has(td.baseline) th")
        assert page.inner_text("#curves .legend span:has(.baseline.line)") == baseline_name
        assert page.inner_text("#verdict dd") == f"nms iou={baseline_name.removeprefix('NMS ')}, conf 0.25"
        assert page.locator("#latency circle").count() == page.locator("#methods .number").count() > 5
        assert page.locator("#history .trial circle").count() == FAST_OPTIONS["trials"]
        assert page.locator("#images figure").count() >= 4


def test_slider_matches_val_at_same_conf(browser, study, weights, data):
    val_metrics = YOLO(weights).val(data=data, postprocess=study.recipe, conf=0.6, plots=False).at_thresholds
    with open_report(browser, study) as page:
        stops = [stop["conf"] for stop in json.loads(page.text_content("#stops"))["stops"]]
        page.fill("#conf", str(stops.index(0.25)))
        assert_slider_shows(page, "baseline", study.baseline, study.results["images"])
        page.fill("#conf", str(stops.index(0.6)))
        assert page.inner_text("#setting") == "conf=0.60"
        for name in ("precision", "recall", "f1"):
            assert float(page.inner_text(f"#tuned-{name}")) == pytest.approx(val_metrics[name] * 100, abs=0.3)
        page.click("#reset")
        assert_slider_shows(page, "tuned", study.tuned, study.results["images"])


def test_report_fits_narrow_viewport(browser, study):
    with open_report(browser, study, width=360) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(
    "options",
    [
        {"trials": 1},
        {"objective": "cost", "miss_cost": 5},
        {"objective": "recall", "min_precision": 0.9},
        {"objective": lambda metrics: metrics["recall"] - metrics["count_error"]},
        {"passes": 2, "trials": 24},
    ],
    ids=["single_trial", "cost", "constraint", "custom_objective", "views"],
)
def test_report_matches_results_for_other_study_options(browser, weights, data, options):
    study = yolo_postopt.tune(weights, data, **FAST_OPTIONS | {"trials": 4} | options)
    with open_report(browser, study) as page:
        assert_page_matches_results(page, study.results)


def test_report_of_coco_files_has_no_images(browser):
    write_coco_files("predictions.json", "gt.json")
    study = yolo_postopt.tune(predictions="predictions.json", labels="gt.json", **FAST_OPTIONS)
    with open_report(browser, study) as page:
        assert_page_matches_results(page, study.results)
        assert page.locator("#images figure").count() == 0
        assert page.inner_text("#heat tr:has(td.baseline) th") == "no NMS"


def test_report_states_sample_size_of_large_capture(browser, weights, data, monkeypatch):
    monkeypatch.setattr(collection, "MAX_IMAGES", 25)
    study = yolo_postopt.tune(weights, data, **FAST_OPTIONS | {"trials": 4})
    with open_report(browser, study) as page:
        assert "a random 25 of the 40 images" in page.inner_text("#errors")
        assert_slider_shows(page, "tuned", study.tuned, 40)


def test_tune_skips_report_when_plots_is_false(weights, data):
    study = yolo_postopt.tune(weights, data, trials=2, mlflow=False, plots=False)
    assert {file.name for file in study.save_dir.iterdir()} == {"recipe.yaml", "results.json", "trials.csv"}


def test_report_escapes_special_names(browser, weights, data, tmp_path):
    write_empty_database()
    special_weights, special_data = copy_with_special_names(weights, data, tmp_path)
    study = yolo_postopt.tune(special_weights, special_data, trials=4, name="<script>", mlflow=True)
    with open_report(browser, study) as page:
        assert page.locator("#classes th.name").all_inner_texts() == list(SPECIAL_NAMES)
        assert page.locator("figcaption").first.inner_text().startswith(SPECIAL_FILE_PREFIX)
        tooltips = page.locator("polygon title").all_text_contents()
        assert all(any(tooltip.startswith(name) for tooltip in tooltips) for name in SPECIAL_NAMES)
        assert page.locator("script").count() == 2
    client, runs, _ = list_runs()
    (run,) = (run for run in runs if run.info.run_name == "<script>")
    assert len([key for key in run.data.metrics if key.startswith("class/") and key.endswith("/f1")]) == 3
    assert "report.html" in [artifact.path for artifact in client.list_artifacts(run.info.run_id)]


def test_trials_csv_has_no_formula_cell_for_ensemble_member_name(weights, data):
    """A member's file name is the only user-supplied text in trials.csv."""
    models = [weights, shutil.copy(weights, "=1+1.pt")]
    study = yolo_postopt.tune(models, data, pad=0, fraction=0.25, plots=False, **FAST_OPTIONS)
    with (study.save_dir / "trials.csv").open(encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file) for cell in row if "=1+1" in cell]
    assert "model==1+1.pt" in cells
    assert not any(cell.startswith("=") for cell in cells)


@pytest.mark.parametrize("rotated", [False, True])
def test_error_analysis_classifies_each_error_type(rotated):
    def create_squares(lefts):
        return [[x + 10, 10, 20, 20, 0] if rotated else [x, 0, x + 20, 20] for x in lefts]

    labels = create_detections(create_squares([0, 100, 200, 300]), [1] * 4, [0] * 4)
    detections = create_detections(
        create_squares([0, 1, 100, 212, 400, 300]), [0.9, 0.8, 0.7, 0.6, 0.5, 0.1], [0, 0, 1, 0, 0, 0]
    )
    capture = Capture(
        candidates=Candidates.from_detections(detections, np.array([[500, 50]], np.float32)),
        ground_truth=labels,
        model_spec=ModelSpec(("a", "b")),
        files=("",),
    )
    errors = ErrorAnalysis.from_detections(detections.filter(detections.scores > 0.25), capture)
    assert list(errors.error_types) == [
        ErrorType.TRUE_POSITIVE,
        ErrorType.DUPLICATE,
        ErrorType.WRONG_CLASS,
        ErrorType.POOR_LOCATION,
        ErrorType.BACKGROUND,
    ]
    assert (errors.count_by_type()["lost in post-processing"], errors.count_by_type()["never proposed"]) == (1, 2)
    assert errors.count_by_image().tolist() == [7]


def test_compute_importances_ranks_determining_parameter_first():
    samples = np.random.default_rng(0).random((200, 2)).round(2).tolist()
    trials = [
        SimpleNamespace(is_allowed=True, parameters={"irrelevant": irrelevant, "iou": iou}, metrics={"objective": iou})
        for irrelevant, iou in samples
    ]
    importances = compute_importances(trials)
    assert importances["iou"] > 0.9
    assert importances.get("irrelevant", 0) < 0.05
