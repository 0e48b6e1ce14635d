"""Loading kernels of the Numba back end without running a recipe."""

import numpy as np

from yolo_postopt.ops.network import CLASS_TERM_COUNT, WEIGHT_COUNT, run_network, shift_edges
from yolo_postopt.ops.numba.neighborhood import COLUMN_COUNT, compute_feature_rows


def load_network_kernels() -> None:
    """Run the refiner's kernels that follow `measure_neighborhoods`, on no box."""
    scores = np.empty(0, np.float32)
    classes = np.empty(0, np.int64)
    neighborhoods = np.empty((0, COLUMN_COUNT), np.float32)
    weights = np.zeros(WEIGHT_COUNT, np.float32)
    class_terms = np.zeros((1, CLASS_TERM_COUNT), np.float32)
    inputs, terms, logits, offsets, _, _ = compute_feature_rows(scores, neighborhoods)
    _, shifts = run_network(inputs, terms, logits, offsets, classes, weights, class_terms)
    shift_edges(shifts, shifts)
