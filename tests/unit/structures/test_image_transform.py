"""The transform from an image to a network's input, and its inverse."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from yolo_postopt.inference.preprocessing import create_transforms, scale_input_spec
from yolo_postopt.recipe.views import View
from yolo_postopt.structures.model_spec import InputSpec


@given(
    st.tuples(st.integers(60, 333), st.integers(60, 333)),
    st.floats(0.8, 2),
    st.sampled_from([None, "lr", "ud"]),
    st.sampled_from([0, 90, 180, 270, -90]),
    st.integers(0, 40),
    st.sampled_from([None, 128]),
    st.tuples(*[st.floats(0.05, 0.4)] * 4),
)
def test_map_boxes_to_image_inverts_any_view_within_half_a_pixel(shape, scale, flip, rotate, pad, tile, insets):
    view = View(scale=scale, flip=flip, rotate=rotate, pad=pad, tile=tile)
    transform = create_transforms(view, shape, scale_input_spec(view, InputSpec((448, 448))))[-1]
    sides = np.subtract(transform.crop[2:], transform.crop[:2])
    box = (transform.crop + np.multiply(insets, [*sides, *-sides])).astype(int)
    x1, y1, x2, y2 = box
    image = np.zeros((*shape, 3), np.uint8)
    image[y1:y2, x1:x2, 0] = 255
    pixels = transform.apply(image).astype(float)
    coverage = (pixels[..., 0] - pixels[..., 1]) / 255
    edges = []
    for profile in (coverage.max(axis=0), coverage.max(axis=1)):
        center = np.average(np.arange(len(profile)) + 0.5, weights=profile)
        edges.append([center - profile.sum() / 2, center + profile.sum() / 2])
    assert not any(side % 32 for side in transform.input_shape)
    np.testing.assert_allclose(transform.map_boxes_to_image(np.array(edges, "f").T.reshape(1, 4))[0], box, atol=0.5)
