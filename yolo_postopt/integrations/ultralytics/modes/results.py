"""Converting detections to Ultralytics' `Results`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from ultralytics.engine.results import OBB, Boxes, Masks, Results
from ultralytics.utils import ops

from yolo_postopt.inference.decoding import ForwardOutput
from yolo_postopt.integrations.ultralytics.compatibility import IS_LEGACY
from yolo_postopt.integrations.ultralytics.model.masks import compute_masks
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import ImageTransform

# One image's input for re-identification: a map that is sampled inside each box, or a map per level of anchors.
FeatureMaps: TypeAlias = torch.Tensor | list[torch.Tensor]


def _to_tensor(boxes: np.ndarray, detections: Detections, device: torch.device) -> torch.Tensor:
    rows = np.empty((len(boxes), boxes.shape[1] + 2), np.float32)
    rows[:, :-2], rows[:, -2], rows[:, -1] = boxes, detections.scores, detections.classes
    return torch.from_numpy(rows).to(device)


def create_results(
    predictor: Any,
    image_index: int,
    image: np.ndarray,
    detections: Detections,
    outputs: Sequence[ForwardOutput],
    mask_transform: ImageTransform | None,
    feature_maps: FeatureMaps | None,
) -> Results:
    """Return one image's `Results`. A segment model needs `mask_transform`, on whose input its masks lie."""
    device, fields = predictor.device, dict[str, Any]()
    if mask_transform is not None and len(detections):
        masks = _compute_result_masks(detections, outputs, mask_transform, image.shape, predictor.args.retina_masks)
        # As Ultralytics does, drop a box whose mask is empty; older releases keep it for re-identification.
        is_kept = (masks.amax((-2, -1)) > 0) | (IS_LEGACY and feature_maps is not None)
        detections, fields["masks"] = detections.filter(is_kept.cpu().numpy()), masks[is_kept]
    fields["obb" if detections.is_rotated else "boxes"] = _to_tensor(detections.boxes, detections, device)
    if detections.keypoints is not None:
        fields["keypoints"] = torch.tensor(detections.keypoints, device=device)
    results = Results(image, path=predictor.batch[0][image_index], names=predictor.model.names, **fields)
    if feature_maps is not None:
        output = next(output for output in outputs if output.image == image_index)
        results.feats = _extract_features(predictor, detections, output, feature_maps)
    return results


def _compute_result_masks(
    detections: Detections,
    outputs: Sequence[ForwardOutput],
    transform: ImageTransform,
    image_shape: Sequence[int],
    is_native: bool,
) -> torch.Tensor:
    def decode_masks(prototypes: torch.Tensor, coefficients: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        shape = tuple(image_shape[:2]) if is_native else transform.input_shape
        boxes = ops.scale_boxes(transform.input_shape, boxes, image_shape) if is_native else boxes
        # Ultralytics decodes a large stack box by box, which is faster and gives slightly different masks.
        if not IS_LEGACY and len(boxes) * shape[0] * shape[1] > 1 << (25 if boxes.is_cuda else 22):
            return Masks((*ops.process_mask_local(prototypes, coefficients, boxes, shape)[:2], shape), shape).data
        if is_native:
            return ops.process_mask_native(prototypes, coefficients, boxes, shape)
        return ops.process_mask(prototypes, coefficients, boxes, shape, upsample=True)

    return compute_masks(detections, outputs, transform, decode_masks)


def _extract_features(predictor: Any, detections: Detections, output: ForwardOutput, maps: FeatureMaps) -> torch.Tensor:
    if isinstance(maps, list):
        anchors = detections.anchor if output.kept_anchors is None else output.kept_anchors[detections.anchor]
        return predictor.get_obj_feats(maps, [torch.from_numpy(anchors)])[0]
    shape, boxes = output.transform.input_shape, output.transform.map_boxes_to_input(detections.boxes)
    container = OBB if detections.is_rotated else Boxes
    return predictor._spatial_features(maps, container(_to_tensor(boxes, detections, maps.device), shape), shape)
