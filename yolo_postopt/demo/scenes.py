"""Deterministic synthetic images: clusters of overlapping plant seeds, in classes of similar appearance."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np
from ruamel.yaml import YAML

SIZE = 192
NAMES = ("melon", "pumpkin", "apple")
# Per class: BGR color, length in pixels, width over length. The distributions of the first two classes overlap.
_APPEARANCES = (((140, 195, 220), 34, 0.46), ((160, 212, 214), 38, 0.58), ((50, 85, 150), 25, 0.56))
_SPLITS = ("train", "val", "test")
_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_UNIT_POLYGON = np.stack([np.cos(_ANGLES), np.sin(_ANGLES) * (1 - 0.3 * np.cos(_ANGLES))], axis=1) / 2
_KEYPOINT_VERTICES = [0, 7, 17]  # the tip and both sides


def _draw_background(rng: np.random.Generator) -> np.ndarray:
    noise = cv2.resize(rng.normal(0, 9, (6, 6)), (SIZE, SIZE), interpolation=cv2.INTER_CUBIC)
    return (rng.uniform(70, 105) + noise[..., None] + [14, 4, -8]).clip(0, 255).astype(np.uint8)


def _sample_polygon(rng: np.random.Generator, center: np.ndarray, length: float, aspect_ratio: float) -> np.ndarray:
    """Return the outline of one object, with a random rotation and a random deviation from the given size."""
    angle = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    unrotated = _UNIT_POLYGON * [1, aspect_ratio * rng.normal(1, 0.08)] * length * rng.uniform(0.8, 1.25)
    return unrotated @ rotation + center


def _draw_polygon(image: np.ndarray, polygon: np.ndarray, color: np.ndarray) -> None:
    points = np.round((polygon - 0.5) * 16).astype(np.int32)  # fixed point, with 4 fractional bits
    cv2.fillPoly(image, [points], color.tolist(), cv2.LINE_AA, shift=4)
    cv2.polylines(image, [points], True, (color * 0.65).tolist(), 1, cv2.LINE_AA, shift=4)


def draw_scene(rng: np.random.Generator) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
    """Return a BGR image, and the class id and polygon of each object in it."""
    image = _draw_background(rng)
    objects: list[tuple[int, np.ndarray]] = []
    centers: list[np.ndarray] = []
    cluster_centers = rng.uniform(40, SIZE - 40, (rng.integers(2, 5), 2))
    for _ in range(rng.integers(10, 26)):
        class_id = int(rng.choice(len(NAMES), p=(0.42, 0.36, 0.22)))
        base_color, length, aspect_ratio = _APPEARANCES[class_id]
        center = rng.normal(rng.choice(cluster_centers), 19)
        polygon = _sample_polygon(rng, center, length, aspect_ratio)
        is_occluding = any(np.hypot(*(center - other)) < 9 for other in centers)
        if is_occluding or polygon.min() < 1 or polygon.max() > SIZE - 1:
            continue
        color = (np.array(base_color) * rng.normal(1, 0.07) + rng.normal(0, 6, 3)).clip(0, 255)
        _draw_polygon(image, polygon, color)
        objects.append((class_id, polygon))
        centers.append(center)
    blurred = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.1))
    noisy = blurred + rng.normal(0, 4, image.shape)
    return noisy.clip(0, 255).astype(np.uint8), objects


def _compute_label_coordinates(polygon: np.ndarray, task: str) -> np.ndarray:
    if task == "segment":
        return polygon.ravel() / SIZE
    if task == "obb":
        return cv2.boxPoints(cv2.minAreaRect(polygon.astype(np.float32))).clip(0, SIZE).ravel() / SIZE
    top_left = polygon.min(0) / SIZE
    bottom_right = polygon.max(0) / SIZE
    box = np.concatenate([(top_left + bottom_right) / 2, bottom_right - top_left])
    if task == "pose":
        return np.concatenate([box, *([*point, 2] for point in polygon[_KEYPOINT_VERTICES] / SIZE)])
    return box


def _format_label(class_id: int, polygon: np.ndarray, task: str) -> str:
    coordinates = " ".join(f"{value:.5f}" for value in _compute_label_coordinates(polygon, task))
    return f"{class_id} {coordinates}\n"


def write_dataset(directory: Path, scene_counts: Mapping[str, int], *, seed: int = 0, task: str = "detect") -> Path:
    """Draw `scene_counts[split]` scenes per split, in YOLO format, and return the path of their `data.yaml`."""
    for split, scene_count in scene_counts.items():
        image_directory = directory / "images" / split
        label_directory = directory / "labels" / split
        image_directory.mkdir(parents=True, exist_ok=True)
        label_directory.mkdir(parents=True, exist_ok=True)
        for index in range(scene_count):
            image, objects = draw_scene(np.random.default_rng([seed, _SPLITS.index(split), index]))
            (image_directory / f"{index:04d}.png").write_bytes(cv2.imencode(".png", image)[1].tobytes())
            rows = (_format_label(class_id, polygon, task) for class_id, polygon in objects)
            (label_directory / f"{index:04d}.txt").write_text("".join(rows), encoding="utf-8")
    # Ultralytics requires the key `train` even if nothing is trained.
    data: dict[str, object] = {"train": "images/train", **{split: f"images/{split}" for split in scene_counts}}
    data["names"] = list(NAMES)
    if task == "pose":
        data |= {"kpt_shape": [3, 3], "flip_idx": [0, 2, 1]}
    YAML(typ="safe").dump(data, directory / "data.yaml")
    return directory / "data.yaml"
