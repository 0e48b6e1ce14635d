"""Predicting with a recipe on encoded images, as a server receives them."""

import re
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from ultralytics.engine.model import Model

from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.integrations.ultralytics.arguments import drop_none
from yolo_postopt.integrations.ultralytics.data.images import try_read_model_input
from yolo_postopt.integrations.ultralytics.model.loading import get_default_class, load_model
from yolo_postopt.integrations.ultralytics.plugin.routing import load_recipe_class
from yolo_postopt.utils.errors import PostoptError

_TIFF_SIGNATURES = (b"II", b"MM")
_HEIF_SIGNATURE = re.compile(rb".{4}ftyp(avi[fs]|hei[cx]|mif1)", re.DOTALL)  # AVIF and HEIC have one decoder
_DECIMALS = 12  # preserves every float32 from 0.001 up


def _detect_suffix(content: bytes) -> str:
    """Return the suffix of a format for which Ultralytics selects a decoder by name, and else none."""
    if content.startswith(_TIFF_SIGNATURES):
        return ".tiff"
    return ".avif" if _HEIF_SIGNATURE.match(content) else ""


@dataclass(kw_only=True)
class ImagePredictor:
    """A model with a recipe. Its methods may be called from several threads."""

    model: Model
    predictor_class: type
    channel_count: int
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @classmethod
    def load(cls, weights: Path, task: str, recipe: Recipe) -> Self:
        """Load the model, and run it once, so that the first request takes no longer than the others."""
        model = load_model(weights, task)
        base = load_recipe_class(get_default_class(model, "predictor"), recipe, "predictor")
        # The only callbacks of this model would be Ultralytics' analytics.
        predictor_class = type(base.__name__, (base,), {"run_callbacks": lambda self, event: None})
        channel_count = recipe.input_config.channels or 3
        predictor = cls(model=model, predictor_class=predictor_class, channel_count=channel_count)
        predictor.predict_image(np.zeros((32, 32, channel_count), np.uint8))
        return predictor

    def decode_image(self, content: bytes) -> np.ndarray:
        """Return the pixels that predict reads from a file with this content. Ultralytics decodes files only."""
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"image{_detect_suffix(content)}")
            path.write_bytes(content)
            image = try_read_model_input(path, self.channel_count)
        if image is None:
            raise PostoptError(f"its {len(content):,} bytes cannot be decoded as a {self.channel_count}-channel image")
        return image

    def predict_image(self, image: np.ndarray, conf: float | None = None) -> list[dict[str, Any]]:
        """Return Ultralytics' `Results.summary` for one image. `conf` replaces the recipe's thresholds."""
        arguments = drop_none({"conf": conf})
        with self._lock:
            (results,) = self.model.predict(image, predictor=self.predictor_class, verbose=False, **arguments)
        return results.summary(decimals=_DECIMALS)
