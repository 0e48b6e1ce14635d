"""Run an export with a recipe built in. It needs only ONNX Runtime, NumPy and OpenCV.

Usage: python onnx_client.py MODEL.onnx IMAGE
"""

import json
import sys

import cv2
import numpy as np
import onnxruntime


def letterbox_image(image: np.ndarray, height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the `(1, 3, height, width)` input for a BGR image, and the gain and offset of its x and y."""
    gain = min(height / image.shape[0], width / image.shape[1])
    size = np.array([round(image.shape[1] * gain), round(image.shape[0] * gain)])
    offset = (np.array([width, height]) - size) // 2
    left, top = offset
    canvas = np.full((height, width, 3), 114, np.uint8)
    canvas[top : top + size[1], left : left + size[0]] = cv2.resize(image, size.tolist())
    tensor = canvas[None, ..., ::-1].transpose(0, 3, 1, 2).astype(np.float32) / 255
    return tensor, size / image.shape[1::-1], offset


def detect_objects(session: onnxruntime.InferenceSession, image: np.ndarray) -> np.ndarray:
    """Return one row per object: `xyxy` in pixels of the image, the score and the class id."""
    height, width = json.loads(session.get_modelmeta().custom_metadata_map["imgsz"])
    tensor, gain, offset = letterbox_image(image, height, width)
    rows = session.run(None, {"images": tensor})[0][0, :, :6]
    rows = rows[rows[:, 4] > 0]  # the rows after the last box are zero; the thresholds have been applied
    corners = (rows[:, :4].reshape(-1, 2, 2) - offset) / gain
    rows[:, :4] = corners.clip(0, image.shape[1::-1]).reshape(-1, 4)
    return rows


if __name__ == "__main__":
    model_path, image_path = sys.argv[1:]
    pixels = cv2.imdecode(np.fromfile(image_path, np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        sys.exit(f"'{image_path}' is not an image")
    for *box, score, class_id in detect_objects(onnxruntime.InferenceSession(model_path), pixels):
        print(f"class {class_id:.0f}, score {score:.3f}, box {np.round(box).astype(int).tolist()}")
