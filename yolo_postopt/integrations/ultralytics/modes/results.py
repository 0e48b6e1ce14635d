"""Converting detections to Ultralytics' `Results`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from ultralytics.engine.results import Results
from ultralytics.utils import ops

from yolo_postopt.inference.decoding import ForwardOutput
from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.model.masks import compute_masks
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import ImageTransform

# One image's input for re-identification: a map that is sampled inside each box, or a map per level of anchors.
FeatureMaps: TypeAlias = torch.Tensor | list[torch.Tensor]


def create_results(
    predictor: Any,
    *,
    image_index: int,
    image: np.ndarray,
    detections: Detections,
    outputs: Sequence[ForwardOutput],
    mask_transform: ImageTransform | None,
    feature_maps: FeatureMaps | None,
) -> Results:
    """Return one image's `Results`. A segment model needs `mask_transform`, on whose input its masks lie."""
    fields: dict[str, torch.Tensor] = {}
    if mask_transform is not None and len(detections):
        masks = _compute_result_masks(detections, outputs, mask_transform, image.shape, predictor.args.retina_masks)
        has_pixels = masks.amax((-2, -1)) > 0  # as Ultralytics does, drop a box whose mask is empty
        detections = detections.filter(has_pixels.cpu().numpy())
        fields["masks"] = masks[has_pixels]
    fields["obb" if detections.is_rotated else "boxes"] = _pack_rows(detections).to(predictor.device)
    if detections.keypoints is not None:
        fields["keypoints"] = torch.tensor(detections.keypoints, device=predictor.device)
    results = Results(image, path=predictor.batch[0][image_index], names=predictor.model.names, **fields)
    if feature_maps is not None:
        pass_index = next(index for index, output in enumerate(outputs) if output.image == image_index)
        results.feats = _extract_features(predictor, detections, outputs[pass_index], pass_index, feature_maps)
    return results


def _pack_rows(detections: Detections) -> torch.Tensor:
    """Return one row per box: its coordinates, its score and its class."""
    rows = np.empty((len(detections), detections.boxes.shape[1] + 2), np.float32)
    rows[:, :-2] = detections.boxes
    rows[:, -2] = detections.scores
    rows[:, -1] = detections.classes
    return torch.from_numpy(rows)


def _compute_result_masks(
    detections: Detections,
    outputs: Sequence[ForwardOutput],
    transform: ImageTransform,
    image_shape: Sequence[int],
    is_native: bool,
) -> torch.Tensor:
    mask_shape = tuple(image_shape[:2]) if is_native else transform.input_shape

    def decode_masks(prototypes: torch.Tensor, coefficients: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        if is_native:
            boxes = ops.scale_boxes(transform.input_shape, boxes, image_shape)
        return upstream.decode_masks(prototypes, coefficients, boxes, mask_shape, is_native=is_native)

    return compute_masks(detections, outputs, transform, decode_masks)


def _extract_features(
    predictor: Any, detections: Detections, output: ForwardOutput, pass_index: int, maps: FeatureMaps
) -> torch.Tensor:
    """Return a tracker's features of each box, from the `maps` of the pass `output`, which has `pass_index`."""
    if isinstance(maps, list):
        anchors = detections.anchor if output.kept_anchors is None else output.kept_anchors[detections.anchor]
        return predictor.get_obj_feats(maps, [torch.from_numpy(anchors)])[0]
    boxes = output.transform.map_boxes_to_input(detections.boxes)
    extras = boxes[:, 4:]
    if output.prototypes is not None:
        # The coefficients of another pass do not fit these prototypes. Zeros weight all pixels of a box alike.
        extras = np.zeros((len(detections), output.spec.extra_count))
        is_from_pass = detections.pass_index == pass_index
        extras[is_from_pass] = output.spec.get_extras(output.values, detections.anchor[is_from_pass])
    rows = np.column_stack([boxes[:, :4], detections.scores, detections.classes, extras]).astype(np.float32)
    input_shape = output.transform.input_shape
    return upstream.sample_box_features(predictor, maps, torch.from_numpy(rows), input_shape, output.prototypes)
