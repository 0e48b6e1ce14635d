"""The kernels that differentiate the refiner's loss, which `refiner_training.py` defines, and its network."""

import numpy as np

from yolo_postopt.evaluation.protocols.overlaps import IOU_THRESHOLDS
from yolo_postopt.ops.network import EDGE_UNIT, LAYER_STARTS, OUTPUT_COUNT, WIDTH
from yolo_postopt.ops.numba.matrices import multiply_row
from yolo_postopt.ops.numba.rescoring import compute_sigmoid
from yolo_postopt.ops.refinement_features import TERM_COUNT
from yolo_postopt.utils.jit import helper, inline_helper, kernel

_IOU_STEP = float(IOU_THRESHOLDS[1] - IOU_THRESHOLDS[0])


@helper
def _count_thresholds(iou: float) -> int:
    """Return how many of `IOU_THRESHOLDS` are at most `iou`."""
    return min(max(int((iou - IOU_THRESHOLDS[0]) / _IOU_STEP + 1), 0), len(IOU_THRESHOLDS))


@inline_helper
def _differentiate_matched_fraction(iou: float, smoothing: float) -> float:
    """Return the derivative by `iou` of the fraction of the thresholds that it reaches, each of them smoothed."""
    low = IOU_THRESHOLDS[0] - _IOU_STEP / 2
    high = IOU_THRESHOLDS[-1] + _IOU_STEP / 2
    return (compute_sigmoid((iou - low) / smoothing) - compute_sigmoid((iou - high) / smoothing)) / (high - low)


@helper
def _measure_moved_box(row: int, shifts: np.ndarray, targets: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> float:
    """Return the IoU of the moved and clipped box with its target, and write its derivative by each edge to `out`."""
    left = max(shifts[row, 0] + 0.0, bounds[row, 0])
    top = max(shifts[row, 1] + 0.0, bounds[row, 1])
    right = min(shifts[row, 2] + 1.0, bounds[row, 2])
    bottom = min(shifts[row, 3] + 1.0, bounds[row, 3])
    edges = (left, top, right, bottom)
    sides = (right - left, bottom - top)
    common_sides = (
        min(right, targets[row, 2]) - max(left, targets[row, 0]),
        min(bottom, targets[row, 3]) - max(top, targets[row, 1]),
    )
    if min(common_sides) <= 0:
        return 0.0
    intersection = common_sides[0] * common_sides[1]
    target_area = (targets[row, 2] - targets[row, 0]) * (targets[row, 3] - targets[row, 1])
    union = sides[0] * sides[1] + target_area - intersection
    for edge in range(4):
        sign = 1.0 if edge >= 2 else -1.0
        other_axis = 1 - (edge & 1)
        is_inside_target = (targets[row, edge] - edges[edge]) * sign > 0
        growth = common_sides[other_axis] if is_inside_target else 0.0
        derivative = sign * (growth * (union + intersection) - intersection * sides[other_axis]) / union**2
        is_clipped = edges[edge] == bounds[row, edge]
        out[row, edge] = 0.0 if is_clipped else derivative
    return intersection / union


@inline_helper
def _find_better_iou(row: int, first_row: int, objects: np.ndarray, logits: np.ndarray, ious: np.ndarray) -> float:
    """Return the maximum IoU among the higher-scoring boxes on the object of `row`, whose rows start at `first_row`."""
    better_iou = 0.0
    other = first_row
    while objects[row] >= 0 and other < len(logits) and objects[other] == objects[row]:
        other_iou = ious[other]
        better_iou = max(better_iou, other_iou if logits[other] > logits[row] else 0.0)
        other += 1
    return better_iou


@kernel
def differentiate_loss(
    logits: np.ndarray,
    shifts: np.ndarray,
    calibration: np.ndarray,
    weights: np.ndarray,
    objects: np.ndarray,
    overlaps: np.ndarray,
    targets: np.ndarray,
    bounds: np.ndarray,
    match_iou: float,
    moves_boxes: bool,
    constants: tuple[float, float, float, float],
) -> tuple[np.ndarray, np.ndarray, tuple[float, float]]:
    """Return the gradients of `logits`, `shifts` and `calibration`. The rows of an object are consecutive."""
    localization_weight, duplicate_weight, box_weight, smoothing = constants
    logit_gradients = np.empty(len(logits), np.float32)
    shift_gradients = np.zeros((len(logits), 4), np.float32)
    ious = np.empty(len(logits))
    for row in range(len(logits)):
        is_moved = moves_boxes and objects[row] >= 0
        ious[row] = _measure_moved_box(row, shifts, targets, bounds, shift_gradients) if is_moved else overlaps[row]

    intercept_gradient = 0.0
    slope_gradient = 0.0
    first_row = 0
    for row in range(len(logits)):
        if objects[row] != objects[first_row]:
            first_row = row
        iou = ious[row]
        better_iou = _find_better_iou(row, first_row, objects, logits, ious)
        is_match = better_iou < match_iou <= iou
        is_duplicate = min(iou, better_iou) >= match_iou

        matched_fraction = max(_count_thresholds(iou) - _count_thresholds(better_iou), 0) / len(IOU_THRESHOLDS)
        match_term = 1 - localization_weight if is_match else 0.0
        target = localization_weight * matched_fraction + match_term
        probability = compute_sigmoid(logits[row])
        penalty = duplicate_weight * probability**3 * (1 - probability) if is_duplicate else 0.0
        logit_gradients[row] = weights[row] * (probability - target + penalty)

        calibrated_probability = compute_sigmoid(calibration[0] + calibration[1] * logits[row])
        residual = weights[row] * (calibrated_probability - is_match)
        intercept_gradient += residual
        slope_gradient += residual * logits[row]

        iou_gradient = 0.0
        if is_match:
            iou_gradient = -box_weight * weights[row] * _differentiate_matched_fraction(iou, smoothing)
        for edge in range(4):
            shift_gradients[row, edge] *= iou_gradient
    return logit_gradients, shift_gradients, (intercept_gradient, slope_gradient)


@helper
def _differentiate_layer(inputs: np.ndarray, errors: np.ndarray, out: np.ndarray) -> None:
    """Write the gradient of a layer's matrix to the front of `out`, and add that of its bias after it."""
    width = errors.shape[1]
    for index in range(inputs.shape[1]):
        if width == WIDTH:
            multiply_row(out[index * width :], inputs[:, index], errors, WIDTH)
        else:
            multiply_row(out[index * width :], inputs[:, index], errors, OUTPUT_COUNT)
    for row in range(len(errors)):
        for column in range(np.uint64(width)):
            out[np.uint64(inputs.shape[1] * width) + column] += errors[row, column]


@helper
def _propagate_errors(errors: np.ndarray, transposed_matrix: np.ndarray, activations: np.ndarray) -> None:
    """Replace the `activations` of a hidden layer with its errors, from the `errors` of the next layer."""
    for row in range(len(errors)):
        products = transposed_matrix[-1]
        multiply_row(products, errors[row], transposed_matrix, WIDTH)
        for column in range(WIDTH):
            activations[row, column] = products[column] if activations[row, column] > 0 else np.float32(0)


@kernel
def backpropagate(
    logit_gradients: np.ndarray,
    shift_gradients: np.ndarray,
    activations: tuple[np.ndarray, np.ndarray, np.ndarray],
    terms: np.ndarray,
    offsets: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    gradient: np.ndarray,
    class_gradients: np.ndarray,
) -> None:
    """Add the gradient of the network's `weights` to `gradient`, and that of the class terms to `class_gradients`.

    `activations` are the inputs of each layer, and those of the hidden layers are overwritten.
    """
    errors = np.zeros((len(classes), OUTPUT_COUNT), np.float32)
    transposed = np.empty((WIDTH + 1, WIDTH), np.float32)  # the last row is a buffer
    for row in range(len(classes)):
        errors[row, 0] = logit_gradients[row]
        for column in range(TERM_COUNT):
            class_gradients[classes[row], column] += terms[row, column] * logit_gradients[row]
        for edge in range(4):
            errors[row, 1] += shift_gradients[row, edge] * offsets[row, edge]
            errors[row, 2] += shift_gradients[row, edge] * offsets[row, 4 + edge]
            errors[row, 3 + edge] = shift_gradients[row, edge] * EDGE_UNIT
            class_gradients[classes[row], TERM_COUNT + edge] += errors[row, 3 + edge]
    for layer in range(2, -1, -1):
        _differentiate_layer(activations[layer], errors, gradient[LAYER_STARTS[layer] :])
        if layer:
            for index in range(WIDTH):
                for column in range(errors.shape[1]):
                    transposed[column, index] = weights[LAYER_STARTS[layer] + index * errors.shape[1] + column]
            _propagate_errors(errors, transposed, activations[layer])
            errors = activations[layer]
