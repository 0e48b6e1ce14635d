"""Run a recipe with ONNX Runtime, without torch: `python onnx_runtime.py model.onnx recipe.yaml image.jpg`."""

import sys

import cv2
import onnxruntime

from yolo_postopt import Recipe

model_path, recipe_path, image_path = sys.argv[1:]
session, recipe, image = onnxruntime.InferenceSession(model_path), Recipe.load(recipe_path), cv2.imread(image_path)

(model_input,) = session.get_inputs()
fixed_size = model_input.shape[2:] if isinstance(model_input.shape[2], int) else None
outputs = [session.run(None, {model_input.name: array})[0] for array in recipe.prepare(image, input_size=fixed_size)]
detections = recipe.apply(outputs, image_shape=image.shape, input_size=fixed_size)

for box, score, class_id in zip(detections.boxes, detections.scores, detections.classes, strict=True):
    print(*box, score, class_id)
