"""All access to the private names of Ultralytics, and to what differs between its releases.

A difference is detected by running the code in question on a synthetic input, or by its signature, and never by a
version number. `scripts/check_private_names.py` keeps private names out of all other files.
"""

import inspect
import pkgutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from ultralytics import utils
from ultralytics.cfg import DEFAULT_CFG_DICT
from ultralytics.data import utils as data_utils
from ultralytics.engine.predictor import BasePredictor
from ultralytics.engine.results import OBB, Boxes, Masks
from ultralytics.utils import downloads, ops

from yolo_postopt.evaluation.capture import ApIntegration
from yolo_postopt.evaluation.protocols.tasks import BoxProtocol, PolygonProtocol
from yolo_postopt.integrations.ultralytics.versions import IncompatibilityError, create_incompatibility_error
from yolo_postopt.structures.model_spec import DEFAULT_CONF, DEFAULT_MAX_DET
from yolo_postopt.utils.attributes import override_attribute
from yolo_postopt.utils.redaction import redact_credentials

# One image's tensors by key, such as `bboxes`, `conf` and `cls`, as Ultralytics' validators pass them around.
Prediction = dict[str, torch.Tensor]
GroundTruth = dict[str, Any]

_CLASS_PREFIXES = {"detect": "Detection", "segment": "Segmentation", "pose": "Pose", "obb": "OBB"}
_AP_AT_HALF_RECALL: dict[ApIntegration, float] = {"trapezoid": 0.495, "mean": 51 / 101}
_MATCH_KEYS = {"segment": "tp_m", "pose": "tp_p"}
_POSE_TARGET_KEY = "target_cls_p"  # the classes of the objects that have a visible keypoint
# Above this number of mask pixels, by whether they are on a GPU, Ultralytics decodes masks box by box.
_MAX_STACKED_MASK_PIXELS = {False: 1 << 22, True: 1 << 25}

# The progress bar of a download bypasses the logger, and shows the user part of its URL.
downloads.clean_url = lambda url: redact_credentials(utils.clean_url(url))


def import_name(name: str, feature: str) -> Any:
    """Return an object that only `feature` needs, such as `nn.tasks:torch_safe_load`, or refuse that feature."""
    try:
        return pkgutil.resolve_name(f"ultralytics.{name}")
    except (ImportError, AttributeError):
        raise create_incompatibility_error(feature, f"it has no ultralytics.{name.replace(':', '.')}") from None


def get_task_class(task: str, role: str) -> Any:
    """Return the `validator` or `predictor` class of YOLO models for `task`."""
    return import_name(f"models.yolo.{task}:{_CLASS_PREFIXES[task]}{role.title()}", f"task={task}")


def disable_analytics() -> AbstractContextManager[None]:
    """Return a context in which Ultralytics reports no call, for calls that the user did not make."""
    try:
        return override_attribute(import_name("utils.events:events", "analytics"), "enabled", False)
    except IncompatibilityError:  # the user's own setting `sync` then decides
        return nullcontext()


def disable_font_download() -> AbstractContextManager[None]:
    """Return a context in which loading data downloads no font. Older releases fetch one for their own plots."""
    return override_attribute(data_utils, "check_font", lambda *_, **__: None)


# Defaults


def get_predict_iou() -> float:
    """Return the IoU threshold of NMS in predict."""
    return getattr(BasePredictor, "default_iou", None) or DEFAULT_CFG_DICT["iou"]


def get_predict_max_det(predictor_class: type) -> int:
    return getattr(predictor_class, "default_max_det", DEFAULT_MAX_DET)


def list_injected_arguments() -> dict[str, Any]:
    """Return the values that `Model.predict` passes for absent arguments, where they are not the global defaults."""
    injects_conf = not hasattr(BasePredictor, "default_conf")
    return {"rect": True, "conf": DEFAULT_CONF} if injects_conf else {"rect": True}


# Predict and track


@cache
def rounds_corners_to_half() -> bool:
    """Return whether NMS computes the corners of half-precision boxes in half precision."""
    output = torch.tensor([[[1024.0], [1024.0], [0.5], [0.5], [0.9]]], dtype=torch.float16)
    (rows,) = import_name("utils.nms:non_max_suppression", "quantize=16")(output)
    return bool(rows[0, 2] == 1024)  # half precision cannot represent 1024.25


@cache
def clips_detr_boxes() -> bool:
    """Return whether the predictor of RT-DETR clips boxes to the image."""
    predictor_class = import_name("models.rtdetr:RTDETRPredictor", "RT-DETR")
    predictor = predictor_class(overrides={"conf": DEFAULT_CONF, "max_det": DEFAULT_MAX_DET})
    predictor.model = SimpleNamespace(names={0: "object"})
    predictor.batch = (["image.jpg"],)
    box_across_corner = torch.tensor([[[0.0, 0.0, 0.5, 0.5, 0.9, 0.0]]])
    (results,) = predictor.postprocess(box_across_corner, torch.zeros(1, 3, 32, 32), [np.zeros((32, 32, 3), np.uint8)])
    return bool(results.boxes.xyxy.min() == 0)


def decode_masks(
    prototypes: torch.Tensor, coefficients: torch.Tensor, boxes: torch.Tensor, shape: Sequence[int], *, is_native: bool
) -> torch.Tensor:
    """Return masks of `shape`, as predict does. With `is_native`, that is the shape of the original image."""
    is_large = len(boxes) * shape[0] * shape[1] > _MAX_STACKED_MASK_PIXELS[boxes.is_cuda]
    if is_large and hasattr(ops, "process_mask_local"):  # it is faster, and gives slightly different masks
        regions, pixels = ops.process_mask_local(prototypes, coefficients, boxes, shape)[:2]
        return Masks((regions, pixels, shape), shape).data
    if is_native:
        return ops.process_mask_native(prototypes, coefficients, boxes, shape)
    return ops.process_mask(prototypes, coefficients, boxes, shape, upsample=True)


def get_feature_maps(predictor: Any) -> torch.Tensor | list[torch.Tensor] | None:
    """Return what a tracker's hook has stored of the last forward call: one map, or one per level of anchors."""
    return getattr(predictor, "_feats", None)


def sample_box_features(
    predictor: Any,
    feature_map: torch.Tensor,
    rows: torch.Tensor,
    input_shape: Sequence[int],
    prototypes: torch.Tensor | None,
) -> torch.Tensor:
    """Return the appearance of each box, in the form that the default tracker reads.

    Args:
        predictor: The predictor, which has the sampling method.
        feature_map: One image's `(channels, height, width)` map.
        rows: Boxes in pixels of the input, as NMS outputs them: four coordinates, score, class, and then the angle or
            the mask coefficients.
        input_shape: The height and width of the input.
        prototypes: The mask prototypes of a segment model.
    """
    if hasattr(predictor, "_track_features"):
        mask_arguments = {} if prototypes is None else {"protos": prototypes[None]}
        return predictor._track_features(feature_map[None], rows[None].numpy(), input_shape, **mask_arguments)[0]
    if not hasattr(predictor, "_spatial_features"):
        raise create_incompatibility_error("track", "its tracker samples appearance features in an unknown way")
    rows = rows.to(feature_map.device)
    if predictor.args.task == "obb":
        return predictor._spatial_features(feature_map, OBB(rows[:, [0, 1, 2, 3, 6, 4, 5]], input_shape), input_shape)
    return predictor._spatial_features(feature_map, Boxes(rows[:, :6], input_shape), input_shape)


def rewrap_postprocess(predictor: Any) -> None:
    """Make a tracker that has wrapped `predictor.postprocess` wrap that of the predictor's new class."""
    if vars(predictor).pop("postprocess", None):
        vars(predictor).pop("_orig_postprocess", None)
        predictor.trackers[0].setup_predictor(predictor)


def reads_candidates(tracker: Any) -> bool:
    """Return whether `tracker` recovers boxes that Ultralytics' NMS has removed."""
    return hasattr(tracker, "recovery_floor")


# Val


def prepare_ground_truth(validator: Any, batch: dict[str, Any]) -> list[GroundTruth]:
    """Return each image's YOLO labels in pixels of the batch's input, as `validator` prepares them."""
    prepare = _get_method(validator, "_prepare_batch")
    takes_image_index = next(iter(inspect.signature(prepare).parameters.values())).annotation in (int, "int")
    if takes_image_index:
        return [prepare(image_index, batch) for image_index in range(len(batch["im_file"]))]
    with override_attribute(validator, "coco_labels", None):  # they would replace the YOLO labels
        return list(prepare(batch))


def match_prediction(validator: Any, prediction: Prediction, ground_truth: GroundTruth) -> dict[str, np.ndarray]:
    """Return the statistics of one image: by key, such as `tp`, which detections match at each IoU threshold."""
    return _get_method(validator, "_process_batch")(prediction, ground_truth)


@contextmanager
def observe_matches(validator: Any, observer: Callable[..., None]) -> Iterator[None]:
    """Within the block, call `observer` for each image that `validator` matches.

    It receives three arrays: the `classes` of the detections, their `outcomes` at the first IoU threshold (1 for a
    match, 0 for none, -1 if ignored), and the `target_classes` of the objects that count.
    """
    match = _get_method(validator, "_process_batch")
    match_key = _MATCH_KEYS.get(validator.args.task, "tp")

    def match_and_observe(prediction: Prediction, ground_truth: GroundTruth, *args: Any, **kwargs: Any) -> Any:
        statistics = match(prediction, ground_truth, *args, **kwargs)
        observer(
            classes=prediction["cls"].cpu().numpy(),
            outcomes=statistics[match_key][:, 0],
            target_classes=statistics.get(_POSE_TARGET_KEY, ground_truth["cls"].cpu().numpy()),
        )
        return statistics

    with override_attribute(validator, "_process_batch", match_and_observe):
        yield


def validate_matching(validator: Any) -> None:
    """Raise `PostoptError` unless val matches greedily by score, as a study does."""
    # The second box overlaps the first object most, which is already matched, so it must match the second.
    ious = torch.tensor([[0.9, 0.8], [0.0, 0.6]])
    classes = torch.zeros(2)
    if not validator.match_predictions(classes, classes, ious)[:, 0].all():
        raise create_incompatibility_error("tune", "it matches boxes to labels in another way")


def detect_ap_integration() -> ApIntegration:
    """Return how val integrates the precision-recall curve."""
    value = import_name("utils.metrics:compute_ap", "tune")([0.5], [1.0])[0]
    for integration, expected in _AP_AT_HALF_RECALL.items():
        if abs(value - expected) < 1e-6:
            return integration
    raise create_incompatibility_error("tune", "it computes AP in another way")


@cache
def get_box_protocol(task: str) -> BoxProtocol:
    """Return how val matches the boxes of this task to labels."""
    if task != "obb":
        return BoxProtocol()
    # A square and its copy at 45 degrees have a ProbIoU of 1, and their polygons an IoU of 0.71.
    classes = torch.zeros(1)
    prediction = {"bboxes": torch.tensor([[50, 50, 40, 40, np.pi / 4]]), "cls": classes, "conf": torch.ones(1)}
    ground_truth = {"bboxes": torch.tensor([[50.0, 50, 40, 40, 0]]), "cls": classes}
    matches_at_strictest_iou = match_prediction(_create_validator(task), prediction, ground_truth)["tp"][0, -1]
    return BoxProtocol() if matches_at_strictest_iou else PolygonProtocol()


@cache
def ignores_objects_without_keypoints() -> bool:
    """Return whether the val of a pose model leaves out the objects that have no visible keypoint."""
    validator = _create_validator("pose")
    validator.sigma = np.ones(1)
    fields = {"bboxes": torch.tensor([[0.0, 0, 9, 9]]), "cls": torch.zeros(1), "keypoints": torch.zeros(1, 1, 3)}
    statistics = match_prediction(validator, fields | {"conf": torch.ones(1)}, fields)
    return _POSE_TARGET_KEY in statistics


@cache
def filters_predictions_in_val() -> bool:
    """Return whether `classes=` applies to the predictions of val, and not to its labels only."""
    validator = _create_validator("detect", classes=[0], max_det=DEFAULT_MAX_DET)
    validator.nc = 2
    validator.end2end = False
    box_of_class_1 = torch.tensor([[[9.0], [9.0], [9.0], [9.0], [0.0], [0.9]]])
    (prediction,) = validator.postprocess(box_of_class_1)
    return not len(prediction["cls"])


def _create_validator(task: str, **arguments: Any) -> Any:
    return create_validator(get_task_class(task, "validator"), arguments)


def create_validator(validator_class: Any, arguments: Mapping[str, Any]) -> Any:
    """Return a validator whose methods are called directly, and which leaves no output directory behind."""
    with tempfile.TemporaryDirectory() as unused_directory:
        return validator_class(save_dir=Path(unused_directory), args=dict(arguments))


def _get_method(validator: Any, name: str) -> Any:
    if not hasattr(validator, name):
        raise create_incompatibility_error("matching boxes to labels", f"its validator has no method {name}")
    return getattr(validator, name)
