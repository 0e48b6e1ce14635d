"""Ultralytics' exporter, with a recipe around the network."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from ultralytics.engine.exporter import Exporter
from ultralytics.utils.checks import check_requirements

from yolo_postopt.graph import joining
from yolo_postopt.graph.postprocessor import GraphPostprocessor
from yolo_postopt.graph.spec import GraphSpec
from yolo_postopt.graph.views import run_views
from yolo_postopt.inference.export_limits import MAX_STATIC_TOP_K
from yolo_postopt.integrations.ultralytics.export.baseline import BaselinePredictor
from yolo_postopt.integrations.ultralytics.model.adapter import RECIPE_METADATA_KEY, unwrap_predictions
from yolo_postopt.integrations.ultralytics.model.origin import drop_origin
from yolo_postopt.utils.errors import CheckError, PostoptError
from yolo_postopt.utils.logging import suppress_info_messages
from yolo_postopt.utils.redaction import redact_credentials


class RecipeExporter(Exporter):
    """Ultralytics converts the network with its views as a raw model, and the post-processor is appended to that.

    The result is written to a temporary directory, and replaces an earlier export only if `check` accepts it.
    """

    file: Path

    def __init__(
        self, spec: GraphSpec, check: Callable[[Path], None], overrides: Mapping[str, Any], callbacks: Any
    ) -> None:
        super().__init__(overrides=dict(overrides), _callbacks=callbacks)
        self._spec = spec
        self._check = check

    def export_onnx(self, *args: Any, **kwargs: Any) -> str:
        return self._export_checked(self._write_onnx) if self.args.format == "onnx" else self._write_onnx()

    def export_engine(self, *args: Any, **kwargs: Any) -> str:
        return self._export_checked(super().export_engine)

    def export_openvino(self, *args: Any, **kwargs: Any) -> str:
        return self._export_checked(self._write_openvino)

    def export_torchscript(self, *args: Any, **kwargs: Any) -> str:
        return self._export_checked(self._write_torchscript)

    def _write_onnx(self) -> str:
        path = super().export_onnx()
        joining.append_to_onnx(Path(path), self._postprocessor, self._example)
        if self._spec.is_static and (count := joining.find_max_top_k(Path(path))) > MAX_STATIC_TOP_K:
            raise CheckError(
                f"the static graph has a TopK of {count:,} rows, above TensorRT's limit of {MAX_STATIC_TOP_K:,}, so it "
                "was not saved. Lower max_det="
            )
        return path

    def _write_openvino(self) -> str:
        check_requirements("onnx")  # installs it, as Ultralytics does for its own exports
        directory = super().export_openvino()
        joining.append_to_openvino(Path(directory), self._postprocessor, self._example)
        return directory

    def _write_torchscript(self) -> Path:
        path = self.file.with_suffix(".torchscript")
        joining.write_torchscript(path, self.model, self._postprocessor, self.im, self.metadata)
        return path

    def _add_views(self) -> None:
        """Make `self.model`, which is the exporter's own copy, run the views."""
        spec, network, anchor_counts = self._spec, self.model.forward, []

        def count_anchors(images: Tensor) -> Any:
            output = network(images)
            anchor_counts.append(unwrap_predictions(output).shape[spec.output_spec.anchor_axis])
            return output

        self._example = self.im, unwrap_predictions(run_views(spec, count_anchors, self.im))
        self._postprocessor = GraphPostprocessor(spec, anchor_counts)
        self.model.forward = partial(run_views, spec, network)
        self.metadata["args"]["nms"] = True
        self.metadata[RECIPE_METADATA_KEY] = json.dumps(drop_origin(spec.recipe).to_dict())
        self.metadata["description"] = redact_credentials(self.metadata["description"])  # it names the training data

    def _export_checked(self, write: Callable[[], Any]) -> str:
        self._add_views()
        file = self.file
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.stem}-export-") as staging_directory:
            self.file = Path(staging_directory, file.name)
            with suppress_info_messages(), joining.ignore_tracer_warnings():  # they would name the raw network's file
                staged = Path(write())
            self.file = file
            self._check(staged)
            if staged.is_dir():
                return str(shutil.copytree(staged, file.with_name(staged.name), dirs_exist_ok=True))
            return str(staged.replace(file.with_name(staged.name)))


def run_exporter(reference: BaselinePredictor, explicit: Mapping[str, Any], check: Callable[[Path], None]) -> str:
    """Export the graph of `reference`, with the caller's `explicit` arguments, and return its path."""
    model, spec = reference.model, reference.spec
    overrides = model.overrides | {"batch": 1, "device": None, "verbose": False} | dict(explicit)
    overrides |= {
        "mode": "export", "imgsz": list(spec.input_spec.imgsz), "data": None, "classes": None,
        "nms": False if spec.output_spec.is_nms_free else None, "max_det": reference.head_max_det,
    }  # fmt: skip
    try:
        return RecipeExporter(spec, check, overrides, model.callbacks)(model=model.model)
    except (AssertionError, ValueError) as error:  # how the exporter rejects an argument
        raise error if isinstance(error, PostoptError) else PostoptError(str(error)) from error
