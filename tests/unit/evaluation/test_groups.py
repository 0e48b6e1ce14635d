"""Groups of related images."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers.scenes import create_noisy_capture

from yolo_postopt.evaluation.groups import ImageSignatures, detect_groups, match_groups
from yolo_postopt.evaluation.resampling import ResamplingWeights, assign_folds


def read_boxes(file):
    return np.loadtxt(file.replace("images", "labels").replace("png", "txt"), ndmin=2)[:, 1:]


@pytest.mark.parametrize("relation", ["noise", "flip", "frames", "names", "fixed camera", "16 bits"])
def test_detect_groups_finds_related_images(data, relation):
    rng = np.random.default_rng(0)
    originals = sorted(map(str, Path(data).parent.glob("images/val/*")))[:36]
    files = []
    boxes = []
    for scene, copy in np.ndindex(12, 3):
        index = scene * 3 + copy
        original = originals[index if relation in ("names", "fixed camera") else scene]
        image = cv2.imread(original).astype(float)
        ground_truth = read_boxes(original)
        name = str(rng.integers(10**9))
        if relation == "flip" and copy:
            image = image[:, ::-1] * 0.8
            ground_truth = ground_truth * [-1, 1, 1, 1] + [1, 0, 0, 0]
        elif relation == "frames":
            image = np.roll(image, 6 * copy, 1)
            ground_truth = ground_truth + np.array([6 * copy / 192, 0, 0, 0])
            name = f"v_{index}"
        elif relation == "names":
            name = f"scene{scene}_png.rf.{name}"
        elif relation == "fixed camera":  # one background, with different objects on it
            image = 0.95 * cv2.imread(originals[0]) + 0.05 * image
            name = f"part_{index}"
        image = (image + rng.normal(0, 8, image.shape)).clip(0, 255).astype(np.uint8)
        files.append(f"{name}.png")
        cv2.imwrite(files[-1], image[..., 0] * np.uint16(200) if relation == "16 bits" else image)
        boxes.append(ground_truth)
    groups = detect_groups(ImageSignatures.from_ground_truth(files, boxes, read_images=True))
    group_size = 1 if relation == "fixed camera" else 3
    assert groups.tolist() == (np.arange(36) // group_size).tolist()


def test_matched_groups_share_fold_and_bootstrap_weight():
    frame_files = [f"dir/{name}_frame{index}.jpg" for index in range(4) for name in "abcdefg"]
    groups = match_groups([*frame_files, "x", "y"], "^(.*)_frame")
    assert groups.tolist() == [*range(7)] * 4 + [7, 8]
    weights = ResamplingWeights.from_bootstrap(replace(create_noisy_capture(0, 30), groups=groups), 0).weights
    for by_image in (assign_folds(groups, 0), *weights[:5]):
        assert len(set(zip(groups, by_image, strict=True))) == 9
    assert sorted(np.bincount(assign_folds(groups, 0))) == [4, 5, 5, 8, 8]
