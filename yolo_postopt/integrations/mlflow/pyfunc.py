"""The loader of a logged model. Each `MLmodel` file names this module, so it must keep its path."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from mlflow import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, Object, Property

from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.mlflow.bundle import RECIPE_FILE
from yolo_postopt.integrations.ultralytics.versions import require_ultralytics
from yolo_postopt.ops.validation import validate_fraction
from yolo_postopt.utils.errors import PostoptError

with require_ultralytics():
    from yolo_postopt.integrations.ultralytics.serving import ImagePredictor

_INPUT_COLUMN = "image"
_OUTPUT_COLUMN = "detections"


def create_signature(task: str) -> ModelSignature:
    """Return the schema of a request and of its response.

    The input is a string, because MLflow decodes the base64 of a binary column in some request formats only.
    """
    corner_count = 4 if task == "obb" else 2
    corners = [f"{axis}{index + 1}" for index in range(corner_count) for axis in "xy"]
    points = [Property(axis, Array("double")) for axis in "xy"]
    properties = [
        Property("name", "string"),
        Property("class", "long"),
        Property("confidence", "double"),
        Property("box", Object([Property(corner, "double") for corner in corners])),
    ]
    if task == "segment":
        properties.append(Property("segments", Object(points)))
    elif task == "pose":
        visibility = Property("visible", Array("double"), required=False)
        properties.append(Property("keypoints", Object([*points, visibility])))
    return ModelSignature(
        Schema([ColSpec("string", _INPUT_COLUMN)]),
        Schema([ColSpec(Array(Object(properties)), _OUTPUT_COLUMN)]),
        ParamSchema([ParamSpec("conf", "double", None)]),
    )


def create_input_example() -> pd.DataFrame:
    """Return a request with a blank image, which MLflow's UI shows as the format of a request."""
    _, content = cv2.imencode(".png", np.zeros((8, 8, 3), np.uint8))
    return pd.DataFrame({_INPUT_COLUMN: [base64.b64encode(content.tobytes()).decode()]})


def _decode_base64(value: object) -> bytes:
    """Return an image file's content from base64 text or from bytes. Text is never read as a path or a URL."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, str):
        raise PostoptError(f"expected an image file as base64 text or as bytes, got {type(value).__name__}")
    try:
        return base64.b64decode("".join(value.split()), validate=True)
    except ValueError:
        raise PostoptError("it is not base64; send the file's content, not a path or a URL") from None


def _list_images(column: pd.Series) -> list[object]:
    """Return the images of all rows. MLflow turns `{"image": [text, text]}` into one row that holds the list."""
    images: list[object] = []
    for cell in column:
        if isinstance(cell, list | tuple | np.ndarray):
            images.extend(cell)
        else:
            images.append(cell)
    return images


class RecipeModel:
    """The model that MLflow calls, after it has enforced the signature. It is pickled as the path of its files."""

    def __init__(self, predictor: ImagePredictor, data_path: str, model_config: Mapping[str, str]) -> None:
        self._predictor = predictor
        self._loader_arguments = data_path, model_config

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_pyfunc, self._loader_arguments

    def predict(self, model_input: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        """Return one row per image, with the input's index. A server answers invalid input with status 400."""
        images = _list_images(model_input[_INPUT_COLUMN])
        conf = (params or {}).get("conf")
        try:
            conf = conf and validate_fraction("conf", conf)
        except PostoptError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None
        rows = []
        for index, value in enumerate(images):
            try:
                image = self._predictor.decode_image(_decode_base64(value))
            except PostoptError as error:
                raise MlflowException.invalid_parameter_value(f"image {index}: {error}") from None
            rows.append(self._predictor.predict_image(image, conf))
        row_index = model_input.index if len(rows) == len(model_input) else None
        return pd.DataFrame({_OUTPUT_COLUMN: rows}, index=row_index)


def _load_pyfunc(data_path: str, model_config: Mapping[str, str]) -> RecipeModel:
    """The entry point of MLflow's `loader_module` protocol."""
    recipe = Recipe.load(Path(data_path, RECIPE_FILE))
    predictor = ImagePredictor.load(Path(data_path, model_config["weights"]), model_config["task"], recipe)
    return RecipeModel(predictor, str(Path(data_path).resolve()), model_config)
