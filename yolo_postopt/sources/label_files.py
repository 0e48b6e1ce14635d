"""Reading one image's label file in YOLO format."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.errors import PostoptError

_CORNER_SIGNS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


def _convert_to_box(values: np.ndarray, image_size: np.ndarray, task: str) -> list[float]:
    """Return the box in pixels around a row's normalized `values`: `xywhr` for the task `obb`, else `xyxy`."""
    if len(values) == 4 or task == "pose":
        center = values[:2]
        half_size = values[2:4] / 2
        points = (center + half_size * _CORNER_SIGNS) * image_size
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


def _read_rows(path: Path) -> dict[str, np.ndarray]:
    """Return the file's rows by location. A repeated line counts once, as it does in Ultralytics."""
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    distinct_rows = {}
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            location = f"{path}, line {line_number}"
            values = _parse_row(line, location)
            distinct_rows[values.tobytes()] = (location, values)
    return dict(distinct_rows.values())


def _may_end_in_track_id(values: np.ndarray) -> bool:
    return len(values) == 7 and values[6] >= 1 and values[6] % 1 == 0


def read_label_file(path: Path, image_size: np.ndarray, task: str, class_count: int) -> Detections:
    """Return an image's ground truth. `image_size` is its width and height. A polygon or pose counts as its box."""
    rows = _read_rows(path)
    # A row of seven values is a triangle, unless every row ends in what can only be an id.
    has_track_ids = task != "pose" and all(map(_may_end_in_track_id, rows.values()))
    boxes = []
    classes = []
    for location, values in rows.items():
        class_id = values[0]
        coordinates = values[1:5] if task == "pose" else values[1:]
        if has_track_ids or len(coordinates) % 2:
            raise PostoptError(
                f"{location}: {len(values)} values are neither a box nor a polygon. Predictions saved with save_conf "
                "or track have extra columns, a score or a track id; labels must not"
            )
        if np.abs(coordinates - 0.5).max() > 0.51:  # Ultralytics' tolerance
            raise PostoptError(
                f"{location}: coordinates must be fractions of the image, from 0 to 1, got {coordinates.min():g} to "
                f"{coordinates.max():g}. Divide pixels by the image's width and height, and remove any track id"
            )
        if not 0 <= class_id < class_count or class_id % 1:
            raise PostoptError(f"{location}: the model has no class {class_id:g}")
        boxes.append(_convert_to_box(values[1:], image_size, task))
        classes.append(class_id)
    box_array = np.array(boxes, np.float32).reshape(len(boxes), 5 if task == "obb" else 4)
    return Detections(np.array([0, len(boxes)]), boxes=box_array, classes=np.array(classes, np.int64))
