"""The probes. Each compares this package with plain Ultralytics, and raises `ProbeFailure` if they differ."""

from collections.abc import Sequence
from typing import Any

import torch
from ultralytics.utils.callbacks import get_default_callbacks

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.metrics.resampled import ResampledMetrics
from yolo_postopt.evaluation.replay import Replay
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.data.capturing import capture_split
from yolo_postopt.integrations.ultralytics.data.split import Split
from yolo_postopt.integrations.ultralytics.model.loading import Role, get_default_class, load_adapter, load_data
from yolo_postopt.integrations.ultralytics.modes.classes import create_recipe_class
from yolo_postopt.integrations.ultralytics.modes.predictor import RecipePredictor
from yolo_postopt.integrations.ultralytics.modes.training import CALLBACK_EVENTS
from yolo_postopt.integrations.ultralytics.probes.network import RUN_ARGUMENTS, ProbeInput
from yolo_postopt.structures.model_spec import DEFAULT_CONF

_TOLERANCE = 1e-3  # of pixels, scores, features and mAP
_MIN_MASK_AGREEMENT = 0.999
_MIN_FEATURE_AGREEMENT = 0.99  # the cosine similarity of a box's features


class ProbeFailure(Exception):
    """A difference between this package and plain Ultralytics. The message is a clause about Ultralytics."""


def probe_predict(probe_input: ProbeInput) -> None:
    """Check that the `nms` preset gives Ultralytics' results, and that a recipe ends with its call."""
    images = probe_input.images
    expected = probe_input.predict(images)
    actual = probe_input.predict(images, predictor=_create_class(probe_input, _create_stock_recipe(), "predictor"))
    _compare_results(actual, expected, "its predict differs from the nms preset")

    limited_recipe = _create_stock_recipe(input={}, max_det=1)
    (limited,) = probe_input.predict(images[:1], predictor=_create_class(probe_input, limited_recipe, "predictor"))
    if len(limited) > 1:
        raise ProbeFailure("its predict ignores the recipe")


def probe_track(probe_input: ProbeInput) -> None:
    """Check that the default tracker receives the same boxes and features with a recipe, and rescaled scores."""
    frames = probe_input.images[:1] * 2
    # With a threshold, the recipe is not the `nms` preset, which the default tracker leaves to Ultralytics.
    predictor_class = _create_class(probe_input, _create_stock_recipe(conf=0.5), "predictor")
    expected = probe_input.predict(frames, mode="track", persist=True, conf=0.5)
    probe_input.model.predictor = None
    actual = probe_input.predict(frames, mode="track", persist=True, conf=0.5, predictor=predictor_class)
    probe_input.model.predictor = None
    # A tracker may ask Ultralytics for boxes below `conf`, which follow all others.
    expected_rows = [results[: len(other)] for results, other in zip(expected, actual, strict=True)]
    _compare_results(actual, expected_rows, "its tracker receives other boxes with a recipe")
    if not _have_same_features(actual[0], expected[0]):
        raise ProbeFailure("its tracker receives other appearance features with a recipe")


def probe_val(probe_input: ProbeInput) -> None:
    """Check that the `nms` preset gives Ultralytics' metrics, and that val adds those at the thresholds."""
    expected = probe_input.validate()
    actual = probe_input.validate(validator=_create_class(probe_input, _create_stock_recipe(), "validator"))
    for name, value in expected.results_dict.items():
        if abs(actual.results_dict[name] - value) > _TOLERANCE:
            raise ProbeFailure(f"its val differs from the nms preset in {name}")
    if not hasattr(actual, "at_thresholds"):
        raise ProbeFailure("its val bypasses print_results, which reports the metrics at the thresholds")


def probe_tune(probe_input: ProbeInput) -> None:
    """Check that the baseline of a study is Ultralytics' predict, and that a study measures what val does."""
    recipe = _create_stock_recipe(input={"multi_label": False}, conf=DEFAULT_CONF)
    images = probe_input.images
    expected = probe_input.predict(images)
    actual = probe_input.predict(images, predictor=_create_class(probe_input, recipe, "predictor"))
    # A study's masks lie on a plain letterbox, as predict's do, and its boxes are computed in pixels of the image.
    _compare_results(actual, expected, "its predict differs from the baseline of a study")

    metrics = probe_input.validate(validator=_create_class(probe_input, recipe, "validator"))
    task_metrics = {"segment": "seg", "pose": "pose"}.get(probe_input.task, "box")
    expected_metrics = {"map": getattr(metrics, task_metrics).map, "f1": metrics.at_thresholds["f1"]}
    actual_metrics = _replay_recipe(probe_input, recipe)
    for name, value in expected_metrics.items():
        if abs(actual_metrics[name][0] - value) > _TOLERANCE:
            raise ProbeFailure(f"its val computes another {name} than a study does")


def probe_export(probe_input: ProbeInput) -> None:
    """Check that the exporter calls the method of a format, and has what a recipe's export reads by then."""
    exporter_class = upstream.import_name("engine.exporter:Exporter", "export")
    attribute_names: set[str] = set()

    def record_attributes(exporter: Any, *args: Any, **kwargs: Any) -> None:
        attribute_names.update(vars(exporter))

    probe_class = type("ProbeExporter", (exporter_class,), {"export_torchscript": record_attributes})
    module = probe_input.model.model
    module.pt_path = str(probe_input.directory / "probe.pt")  # where an exporter that bypasses the method writes
    probe_class(overrides=RUN_ARGUMENTS | {"format": "torchscript", "mode": "export"})(model=module)
    if not attribute_names:
        raise ProbeFailure("its exporter bypasses the methods that add a recipe")
    if missing_names := {"file", "im", "metadata", "model"} - attribute_names:
        raise ProbeFailure(f"its exporter has no attribute {min(missing_names)}")


def probe_train(probe_input: ProbeInput) -> None:
    """Check that a training has the events at which a recipe or a study joins it."""
    if missing_events := set(CALLBACK_EVENTS) - get_default_callbacks().keys():
        raise ProbeFailure(f"its trainer has no callback {min(missing_events)}")


def probe_solutions(probe_input: ProbeInput) -> None:
    """Check that a solution passes `postprocess=` on to its model. It needs `register()`."""
    solution_class = upstream.import_name("solutions.solutions:BaseSolution", "solutions")
    recipe = _create_stock_recipe(conf=0.5)
    arguments = {key: RUN_ARGUMENTS[key] for key in ("imgsz", "device", "verbose")}
    solution = solution_class(model=str(probe_input.model_path), postprocess=recipe, **arguments)
    solution.extract_tracks(probe_input.images[0])
    if not isinstance(solution.model.predictor, RecipePredictor):
        raise ProbeFailure("its solutions do not pass the recipe to their model")


def _create_stock_recipe(**keys: Any) -> Recipe:
    """Return Ultralytics' NMS with these further keys."""
    return Recipe.load("nms").replace(**keys)


def _create_class(probe_input: ProbeInput, recipe: Recipe, role: Role) -> type:
    return create_recipe_class(get_default_class(probe_input.model, role), recipe, role)


def _replay_recipe(probe_input: ProbeInput, recipe: Recipe) -> Any:
    """Return the metrics that a study computes for `recipe`."""
    model = probe_input.model
    arguments = {key: RUN_ARGUMENTS[key] for key in ("imgsz", "device")}
    data = load_data(probe_input.data_path, "val")
    split = Split.load(model=model, adapter=load_adapter(model, arguments), data=data, name="val", arguments=arguments)
    capture = Capture.concatenate(list(capture_split(split, recipe.resolve_views())))
    return ResampledMetrics(Replay(capture).evaluate(recipe), ResamplingWeights.from_capture(capture)).compute_metrics()


def _compare_results(actual: Sequence[Any], expected: Sequence[Any], description: str) -> None:
    if not sum(map(len, expected)):
        raise ProbeFailure("its predict finds no box with the probe's network")
    for actual_results, expected_results in zip(actual, expected, strict=True):
        if len(actual_results) != len(expected_results):
            raise ProbeFailure(f"{description}: {len(expected_results)} boxes against {len(actual_results)}")
        for name in ("boxes", "obb", "keypoints", "masks"):
            if not _are_fields_equal(name, getattr(actual_results, name), getattr(expected_results, name)):
                raise ProbeFailure(f"{description} in the {name}")


def _are_fields_equal(name: str, actual: Any, expected: Any) -> bool:
    if actual is None or expected is None:
        return actual is expected
    if actual.data.shape != expected.data.shape:
        return False
    if name == "masks":
        return bool((actual.data == expected.data).float().mean() >= _MIN_MASK_AGREEMENT)
    return torch.allclose(actual.data, expected.data, rtol=0, atol=_TOLERANCE)


def _have_same_features(actual: Any, expected: Any) -> bool:
    actual_features = getattr(actual, "feats", None)
    expected_features = getattr(expected, "feats", None)
    if actual_features is None or expected_features is None:
        return actual_features is expected_features
    expected_features = expected_features[: len(actual)]
    if actual_features.shape != expected_features.shape:
        return False
    return bool(torch.cosine_similarity(actual_features, expected_features).median() >= _MIN_FEATURE_AGREEMENT)
