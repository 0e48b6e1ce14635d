"""Reading one image's label file in YOLO format."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.errors import PostoptError


def _convert_to_box(values: np.ndarray, image_size: np.ndarray, task: str) -> list[float]:
    if len(values) == 4 or task == "pose":
        center, half_size = values[:2], values[2:4] / 2
        points = np.array([center + half_size * signs for signs in ((-1, -1), (1, -1), (1, 1), (-1, 1))]) * image_size
    else:
        points = values.reshape(-1, 2) * image_size
    if task != "obb":
        return [*points.min(axis=0), *points.max(axis=0)]
    import cv2

    center, sides, degrees = cv2.minAreaRect(points.astype(np.float32))
    return [*center, *sides, np.radians(degrees)]


def _parse_row(line: str, location: str) -> np.ndarray:
    with suppress(ValueError):
        values = np.array(line.split(), np.float64)
        if len(values) >= 5 and np.isfinite(values).all():
            return values
    raise PostoptError(f"{location}: expected a class id, then a box or a polygon")


def read_label_file(path: Path, image_size: np.ndarray, task: str, class_count: int) -> Detections:
    """Return an image's ground truth. `image_size` is its width and height. A polygon or pose counts as its box."""
    boxes, classes = [], []
    lines = enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1)
    rows = {line_number: _parse_row(line, f"{path}, line {line_number}") for line_number, line in lines if line.strip()}
    # A row of seven values is a triangle, unless every row ends in what can only be an id.
    has_track_ids = task != "pose" and all(len(row) == 7 and row[6] >= 1 and row[6] % 1 == 0 for row in rows.values())
    distinct_rows = {values.tobytes(): (line_number, values) for line_number, values in rows.items()}
    for line_number, values in distinct_rows.values():  # Ultralytics counts a repeated line once
        location, coordinates = f"{path}, line {line_number}", values[1:5] if task == "pose" else values[1:]
        if has_track_ids or len(coordinates) % 2:
            raise PostoptError(
                f"{location}: {len(values)} values are neither a box nor a polygon. "
                "Predictions saved with save_conf or "
                "track have extra columns, a score or a track id; labels must not"
            )
        if np.abs(coordinates - 0.5).max() > 0.51:  # Ultralytics' tolerance
            raise PostoptError(
                f"{location}: coordinates must be fractions of the image, from 0 to 1, got {coordinates.min():g} to "
                f"{coordinates.max():g}. Divide pixels by the image's width and height, and remove any track id"
            )
        if not 0 <= values[0] < class_count or values[0] % 1:
            raise PostoptError(f"{location}: the model has no class {values[0]:g}")
        boxes.append(_convert_to_box(values[1:], image_size, task))
        classes.append(values[0])
    box_array = np.array(boxes, np.float32).reshape(len(boxes), 5 if task == "obb" else 4)
    return Detections(np.array([0, len(boxes)]), boxes=box_array, classes=np.array(classes, np.int64))
