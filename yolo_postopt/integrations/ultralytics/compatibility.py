"""What differs between the supported releases, and probes for changes that would give wrong results silently."""

from collections.abc import Iterable
from typing import Any
from unittest.mock import patch

import torch
from ultralytics import utils
from ultralytics.utils import downloads
from ultralytics.utils.metrics import compute_ap

from yolo_postopt.evaluation.capture import ApIntegration
from yolo_postopt.evaluation.protocols.tasks import BoxProtocol, PolygonProtocol
from yolo_postopt.integrations.ultralytics.versions import MIN_CURRENT_VERSION, create_version_error, get_version
from yolo_postopt.structures.model_spec import DEFAULT_IOU
from yolo_postopt.utils.redaction import redact_credentials

IS_LEGACY = get_version() < MIN_CURRENT_VERSION
PREDICT_IOU: float = DEFAULT_IOU if IS_LEGACY else utils.PREDICT_IOU
_AP_AT_HALF_RECALL: dict[ApIntegration, float] = {"trapezoid": 0.495, "mean": 51 / 101}


# The progress bar of a download bypasses the logger, and shows the user part of its URL.
downloads.clean_url = lambda url: redact_credentials(utils.clean_url(url))


def require_methods(base: type, names: Iterable[str]) -> None:
    """An override of a method that no longer exists would never be called, and Ultralytics' NMS would run."""
    for name in names:
        if not hasattr(base, name):
            raise create_version_error(f"{base.__name__} has no method {name}")


def validate_matching(validator: Any) -> None:
    """Raise `PostoptError` unless val matches greedily by score, as a study does."""
    # The second box overlaps the first object most, which is already matched, so it must match the second.
    ious, classes = torch.tensor([[0.9, 0.8], [0.0, 0.6]]), torch.zeros(2)
    if not validator.match_predictions(classes, classes, ious)[:, 0].all():
        raise create_version_error("it matches boxes to labels in another way")


def detect_ap_integration() -> ApIntegration:
    """Return how val integrates the precision-recall curve."""
    value = compute_ap([0.5], [1.0])[0]
    for integration, expected in _AP_AT_HALF_RECALL.items():
        if abs(value - expected) < 1e-6:
            return integration
    raise create_version_error("it computes AP in another way")


def get_box_protocol(task: str) -> BoxProtocol:
    """Return how val matches the boxes of this task to labels."""
    return PolygonProtocol() if task == "obb" and not IS_LEGACY else BoxProtocol()


def prepare_ground_truth(validator: Any, batch: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each image's YOLO labels in pixels of the batch's input, as `validator` prepares them."""
    if IS_LEGACY:
        return [validator._prepare_batch(image, batch) for image in range(len(batch["im_file"]))]
    with patch.object(validator, "coco_labels", None):
        return list(validator._prepare_batch(batch))
