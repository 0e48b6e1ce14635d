"""The forward pass of the refiner's network."""

import numpy as np
from torch import Tensor

from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.network import EDGE_UNIT, MAX_LOGIT, MAX_SHIFT, Network, run_network, shift_edges
from yolo_postopt.ops.refinement_features import TERM_COUNT
from yolo_postopt.ops.torch.tensors import to_tensor


@implements(run_network)
def _run_network(
    inputs: Tensor,
    terms: Tensor,
    logits: Tensor,
    offsets: Tensor,
    classes: Tensor,
    weights: np.ndarray,
    class_terms: np.ndarray,
) -> tuple[Tensor, Tensor]:
    *layers, calibration = Network.from_vector(weights)
    outputs = inputs
    for index in range(0, len(layers), 2):
        matrix, bias = (to_tensor(values, inputs) for values in layers[index : index + 2])
        outputs = (outputs.relu() if index else outputs) @ matrix + bias
    logits, constants = logits + outputs[..., 0], outputs[..., 3:]
    if class_terms.any():
        coefficients = look_up(classes, class_terms)
        logits = logits + (coefficients[..., :TERM_COUNT] * terms).sum(-1)
        constants = constants + coefficients[..., TERM_COUNT:]
    intercept, slope = calibration.tolist()
    odds = (intercept + slope * logits).clip(-MAX_LOGIT, MAX_LOGIT).exp()
    shifts = outputs[..., 1:2] * offsets[..., :4] + outputs[..., 2:3] * offsets[..., 4:]
    return odds / (1 + odds), shifts + EDGE_UNIT * constants


@implements(shift_edges)
def _shift_edges(boxes: Tensor, shifts: Tensor) -> Tensor:
    return boxes + shifts.clip(-MAX_SHIFT, MAX_SHIFT) * (boxes[..., 2:] - boxes[..., :2])[..., [0, 1, 0, 1]]
