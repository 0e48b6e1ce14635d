"""Ultralytics' exporter, with a recipe around the network."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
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
from yolo_postopt.integrations.ultralytics.model.adapter import RECIPE_METADATA_KEY
from yolo_postopt.integrations.ultralytics.model.origin import drop_origin
from yolo_postopt.integrations.ultralytics.model.raw_output import unwrap_predictions
from yolo_postopt.integrations.ultralytics.versions import create_incompatibility_error
from yolo_postopt.utils.errors import CheckError, PostoptError
from yolo_postopt.utils.logging import suppress_info_messages
from yolo_postopt.utils.redaction import redact_credentials


class RecipeExporter(Exporter):
    """Ultralytics converts the network with its views as a raw model, and the post-processor is appended to that.

    Whatever Ultralytics writes goes to a temporary directory. It replaces an earlier export only if `check` accepts it.

    Attributes:
        checked_path: The export, once it has passed `check`.
    """

    def __init__(
        self, *, spec: GraphSpec, check: Callable[[Path], None], overrides: Mapping[str, Any], callbacks: Any
    ) -> None:
        self._spec = spec
        self._check = check
        self._cleanup = ExitStack()
        self.checked_path: str | None = None
        super().__init__(overrides=dict(overrides), _callbacks=callbacks)

    def __call__(self, *args: Any, **kwargs: Any) -> str:
        with self._cleanup:
            super().__call__(*args, **kwargs)
        if self.checked_path is None:
            raise create_incompatibility_error("export with a recipe", "its exporter bypasses the methods that add it")
        return self.checked_path

    @property
    def file(self) -> Path:
        """The path from which Ultralytics derives that of the export: a temporary one, until the check has passed."""
        return self._weights_path if self.checked_path else self._staged_path

    @file.setter
    def file(self, path: Path) -> None:
        staging_directory = tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.stem}-export-")
        self._weights_path = path
        self._staged_path = Path(self._cleanup.enter_context(staging_directory), path.name)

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
        count = joining.find_max_top_k(Path(path)) if self._spec.is_static else 0
        if count > MAX_STATIC_TOP_K:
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
        spec = self._spec
        network = self.model.forward
        anchor_counts = []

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
        with suppress_info_messages(), joining.ignore_tracer_warnings():  # they would name the raw network's file
            staged = Path(write())
        self._check(staged)
        path = self._weights_path.with_name(staged.name)
        if staged.is_dir():
            shutil.copytree(staged, path, dirs_exist_ok=True)
        else:
            staged.replace(path)
        self.checked_path = str(path)
        return self.checked_path


def run_exporter(baseline: BaselinePredictor, explicit: Mapping[str, Any], check: Callable[[Path], None]) -> str:
    """Export the graph of `baseline`, with the caller's `explicit` arguments, and return its path."""
    model = baseline.model
    spec = baseline.spec
    overrides = model.overrides | {"batch": 1, "device": None, "verbose": False} | dict(explicit)
    overrides |= {
        "mode": "export",
        "imgsz": list(spec.input_spec.imgsz),
        "data": None,
        "classes": None,
        "nms": False if spec.output_spec.is_nms_free else None,
        "max_det": baseline.head_max_det,
    }
    try:
        exporter = RecipeExporter(spec=spec, check=check, overrides=overrides, callbacks=model.callbacks)
        return exporter(model=model.model)
    except PostoptError:
        raise
    except (AssertionError, ValueError) as error:  # how the exporter rejects an argument
        raise PostoptError(str(error)) from error
