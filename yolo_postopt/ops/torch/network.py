"""The forward pass of the refiner's network."""

import numpy as np
from torch import Tensor

from yolo_postopt.ops.dispatch import implements, look_up
from yolo_postopt.ops.network import EDGE_UNIT, MAX_LOGIT, MAX_SHIFT, Network, run_network, shift_edges
from yolo_postopt.ops.refinement_features import TERM_COUNT
from yolo_postopt.ops.torch.tensors import to_tensor


def _apply_layer(inputs: Tensor, matrix: np.ndarray, bias: np.ndarray) -> Tensor:
    return inputs @ to_tensor(matrix, inputs) + to_tensor(bias, inputs)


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
    network = Network.from_vector(weights)
    hidden = _apply_layer(inputs, network.first_weights, network.first_bias).relu()
    hidden = _apply_layer(hidden, network.second_weights, network.second_bias).relu()
    outputs = _apply_layer(hidden, network.output_weights, network.output_bias)
    logits = logits + outputs[..., 0]
    constants = outputs[..., 3:]
    if class_terms.any():
        coefficients = look_up(classes, class_terms)
        logits = logits + (coefficients[..., :TERM_COUNT] * terms).sum(-1)
        constants = constants + coefficients[..., TERM_COUNT:]
    intercept, slope = network.calibration.tolist()
    odds = (intercept + slope * logits).clip(-MAX_LOGIT, MAX_LOGIT).exp()
    shifts = outputs[..., 1:2] * offsets[..., :4] + outputs[..., 2:3] * offsets[..., 4:]
    return odds / (1 + odds), shifts + EDGE_UNIT * constants


@implements(shift_edges)
def _shift_edges(boxes: Tensor, shifts: Tensor) -> Tensor:
    sides = boxes[..., 2:] - boxes[..., :2]
    return boxes + shifts.clip(-MAX_SHIFT, MAX_SHIFT) * sides[..., [0, 1, 0, 1]]
