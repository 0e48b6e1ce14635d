"""The exact IoU of oriented boxes against Shapely."""

import numpy as np
import pytest
from shapely import affinity, box

from yolo_postopt.evaluation.protocols.tasks import PolygonProtocol
from yolo_postopt.structures.detections import Detections


def create_polygon(x, y, width, height, angle):
    rectangle = box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return affinity.rotate(rectangle, angle, use_radians=True)


@pytest.mark.parametrize(("match_iou", "spread"), [(0.5, 1), (0.3, 2), (0.1, 4)])
def test_polygon_protocol_finds_every_pair_with_shapely_iou(match_iou, spread):
    rng = np.random.default_rng(0)
    count = 2_000
    sides = np.exp(rng.uniform(2, 5, (count, 2)))
    angles = rng.uniform(-1, 2, count)
    targets = np.column_stack([np.full((count, 2), 300), sides, angles])
    factors = np.exp(rng.normal(0, 0.25 * spread, (count, 5)) * (0.02, 0.02, 1, 1, 0))
    boxes = targets * factors + rng.normal(0, 0.2, (count, 5))
    boxes[:50] = targets[:50]
    detections, ground_truth = (
        Detections(np.arange(count + 1), boxes=array.astype(np.float32), classes=np.zeros(count, np.int64))
        for array in (boxes, targets)
    )
    pairs = zip(detections.boxes.tolist(), ground_truth.boxes.tolist(), strict=True)
    polygons = [(create_polygon(*first), create_polygon(*second)) for first, second in pairs]
    expected = np.array([first.intersection(second).area / first.union(second).area for first, second in polygons])

    overlaps = PolygonProtocol(match_iou=match_iou).find_overlaps(detections, ground_truth)

    assert 0.2 < (expected >= match_iou).mean() < 0.9
    np.testing.assert_array_equal(np.diff(overlaps.offsets), expected >= match_iou)
    np.testing.assert_allclose(overlaps.ious, expected[expected >= match_iou], atol=1e-5)
