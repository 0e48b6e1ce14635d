"""The neighborhoods, features and network of `refine`. test_torch.py compares the torch back end with these."""

import numpy as np
import pytest
import torch
from helpers import naive
from helpers.plans import create_candidates, run_recipe

from yolo_postopt import Recipe
from yolo_postopt.ops.network import WEIGHT_COUNT, Network, run_network
from yolo_postopt.ops.numba.neighborhood import measure_neighborhoods
from yolo_postopt.ops.refinement import select_boxes
from yolo_postopt.ops.refinement_features import Neighborhood
from yolo_postopt.structures.model_spec import IMAGE_FRAME, SizeFrame

VIEW_WEIGHTS = np.array([0.7, 0.3])


def create_two_views(seed):
    candidates = create_candidates(seed)
    candidates.detections.view_index[::3] = 1
    candidates.view_count = 2
    return candidates


@pytest.mark.parametrize("steps", [[{"nms": {"iou": 0.8}}], ["soft_nms", "vote"]])
@pytest.mark.parametrize("seed", range(3))
def test_measure_neighborhood_matches_reference_implementation(seed, steps):
    candidates = create_two_views(seed)
    raw = candidates.detections
    kept = run_recipe(Recipe(steps=steps), create_candidates(seed))
    expected = naive.measure_neighborhoods(kept, raw, VIEW_WEIGHTS)
    measure_neighborhoods(kept, candidates, VIEW_WEIGHTS[::-1], IMAGE_FRAME)  # must not stay in the cache
    table = measure_neighborhoods(kept, candidates, VIEW_WEIGHTS, SizeFrame(320, 320, 320))
    actual = Neighborhood(*table[:, :-8].T, table[:, -8:-4], table[:, -4:])._asdict()
    for name in ("log_gain_x", "log_gain_y"):  # 640 x 480 is halved
        assert actual.pop(name) == pytest.approx(np.log(0.5 / 320))
    for name, values in actual.items():
        np.testing.assert_allclose(values, [row[name] for row in expected], atol=1e-4, err_msg=name)


def test_network_inputs_do_not_depend_on_unit_origin_or_image_size():
    def compute_inputs(scale, offset):
        candidates = create_candidates(0)
        candidates.detections.boxes[:] = candidates.detections.boxes * scale + offset
        return select_boxes(candidates.detections, candidates, np.ones(1), IMAGE_FRAME)[1].inputs

    np.testing.assert_allclose(compute_inputs(6.5, -300), compute_inputs(1, 0), atol=2e-3)


def test_run_network_matches_torch_layers():
    candidates = create_candidates(0)
    features = select_boxes(candidates.detections, candidates, np.ones(1), IMAGE_FRAME)[1]
    vector = np.random.default_rng(0).normal(0, 0.2, WEIGHT_COUNT).astype("f")
    network = Network.from_vector(vector)
    class_terms = np.random.default_rng(1).normal(0, 0.2, (2, 10)).astype("f")
    outputs = torch.from_numpy(features.inputs)
    for index in (0, 2, 4):
        weights, bias = map(torch.from_numpy, network[index : index + 2])
        outputs = torch.nn.functional.linear(outputs.relu() if index else outputs, weights.T, bias)
    outputs = outputs.numpy()
    classes = np.arange(len(outputs)) % 3
    probabilities, shifts = run_network(*features[:4], classes, vector, class_terms)
    terms = class_terms[classes.clip(max=1)]
    logits = features.logits + outputs[:, 0] + (terms[:, :6] * features.terms).sum(axis=1)
    np.testing.assert_allclose(probabilities, 1 / (1 + np.exp(-vector[-2] - vector[-1] * logits)), atol=1e-5)
    gated = outputs[:, [1]] * features.offsets[:, :4] + outputs[:, [2]] * features.offsets[:, 4:]
    np.testing.assert_allclose(shifts, gated + 0.03 * (outputs[:, 3:] + terms[:, 6:]), atol=1e-5)
