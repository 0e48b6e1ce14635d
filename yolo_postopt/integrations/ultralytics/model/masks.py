"""Instance masks. A detection has the mask of the candidate that it came from, whichever view proposed that."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional

from yolo_postopt.inference.decoding import ForwardOutput
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import PROTOTYPE_STRIDE

# One of Ultralytics' functions, from prototypes, coefficients and boxes in input pixels to masks.
MaskDecoder = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def _resample_prototypes(output: ForwardOutput, target: ImageTransform) -> torch.Tensor:
    """Return a pass's prototypes as they would lie on the input of `target`."""
    prototypes = output.prototypes
    if output.transform == target:
        return prototypes

    def create_normalization(shape: tuple[int, int]) -> np.ndarray:
        return np.array([[2 / shape[1], 0, -1], [0, 2 / shape[0], -1], [0, 0, 1]])

    to_pass_input = np.linalg.inv(output.transform.to_image_matrix) @ target.to_image_matrix
    theta = create_normalization(output.transform.input_shape) @ to_pass_input
    theta = theta @ np.linalg.inv(create_normalization(target.input_shape))
    size = [1, 1, *(side // PROTOTYPE_STRIDE for side in target.input_shape)]
    grid = functional.affine_grid(torch.tensor(theta[None, :2], device=prototypes.device).float(), size, False)
    return functional.grid_sample(prototypes[None].float(), grid, padding_mode="border", align_corners=False)[0]


def compute_masks(
    detections: Detections, outputs: Sequence[ForwardOutput], target: ImageTransform, decode: MaskDecoder
) -> torch.Tensor:
    """Return the masks of one image's detections, on the input of `target`."""
    boxes = detections.fields.get("input_boxes")
    if boxes is None:
        boxes = target.map_boxes_to_input(detections.mask_boxes)
    pass_indices = detections.pass_index
    used_passes = np.unique(pass_indices) if len(detections) else [0]
    masks = []
    for pass_index in used_passes:
        output = outputs[pass_index]
        is_from_pass = pass_indices == pass_index
        prototypes = _resample_prototypes(output, target)
        coefficients = output.spec.get_extras(output.values, detections.anchor[is_from_pass])
        coefficient_tensor = torch.tensor(coefficients, device=prototypes.device)
        box_tensor = torch.tensor(boxes[is_from_pass], device=prototypes.device)
        masks.append(decode(prototypes, coefficient_tensor, box_tensor))
    if len(masks) == 1:
        return masks[0]
    row_order = np.argsort(np.argsort(pass_indices, kind="stable"))
    return torch.cat(masks)[torch.from_numpy(row_order)]
