"""Running a plan on the network's GPU, where that measures faster than copying the candidates to the host."""

import timeit
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from yolo_postopt.evaluation.agreement import FULL_PRECISION, Agreement
from yolo_postopt.graph.spec import GraphSpec
from yolo_postopt.inference.decoding import ForwardOutput, decode_outputs, unpack_rows
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.export_limits import find_unsupported_part
from yolo_postopt.inference.plan import Plan
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter, unwrap_predictions
from yolo_postopt.structures.detections import Detections

DEVICE_TYPES = ("cuda",)
# The measurement loads the device's kernels, which a short run would not amortize. A batch launches hundreds of them
# whatever its size, so a small one is never measured.
MIN_IMAGE_COUNT, MIN_BATCH_SIZE = 1_000, 4


class DeviceBackend:
    """Measures both back ends on one batch, and then uses torch for such batches if it was faster and agreed."""

    def __init__(self, adapter: ModelAdapter, recipe: Recipe, plan: Plan) -> None:
        self._adapter, self._recipe, self.plan, self._image_count = adapter, recipe, plan, 0
        self._min_batch_size: float | None = None  # None until it is measured
        task = adapter.output_spec.task
        has_host_part = recipe.views or task == "segment" or adapter.is_detr  # masks are looked up by anchor
        if (
            has_host_part
            or adapter.device.type not in DEVICE_TYPES
            or find_unsupported_part(recipe, task, is_static=False)
        ):
            self._min_batch_size = np.inf

    def try_postprocess(self, raw_output: Any, outputs: Sequence[ForwardOutput]) -> bool:
        """Set the `detections` of the `outputs` of one forward call and return true, or leave them to the host."""
        self._image_count += len(outputs)
        try:
            if self._min_batch_size is None and self._image_count > MIN_IMAGE_COUNT and len(outputs) >= MIN_BATCH_SIZE:
                self._min_batch_size = len(outputs) if self._is_device_better(raw_output, outputs) else np.inf
            if self._min_batch_size is None or len(outputs) < self._min_batch_size:
                return False
            for output, detections in zip(outputs, self._run_on_device(raw_output, outputs), strict=True):
                output.detections = detections
        except torch.cuda.OutOfMemoryError:  # the overlaps of all pairs are large for a crowded image
            self._min_batch_size = np.inf
            return False
        return True

    @cached_property
    def _graph(self) -> torch.nn.Module:
        """Without padding, so that its boxes stay in pixels of the network's input."""
        from yolo_postopt.graph.postprocessor import GraphPostprocessor

        adapter, recipe = self._adapter, self._recipe.replace_input(pad=0)
        return GraphPostprocessor(GraphSpec(recipe, self.plan, adapter.input_spec, adapter.output_spec), [])

    def _run_on_device(self, raw_output: Any, outputs: Sequence[ForwardOutput]) -> list[Detections]:
        values = unwrap_predictions(raw_output)
        pairs = zip(self._graph(values, values).numpy(force=True), outputs, strict=True)
        return [unpack_rows(rows, output.spec, output.transform) for rows, output in pairs]

    def _run_on_host(self, raw_output: Any, outputs: Sequence[ForwardOutput]) -> Detections:
        outputs = list(map(replace, outputs))
        self._adapter.store_outputs(raw_output, outputs, self.plan.candidate_filter.min_score)
        return run_plan(self.plan, decode_outputs(outputs, self.plan.candidate_filter))

    def _is_device_better(self, raw_output: Any, outputs: Sequence[ForwardOutput]) -> bool:
        run_on_host = partial(self._run_on_host, raw_output, outputs)
        run_on_device = partial(self._run_on_device, raw_output, outputs)
        expected, agreement = run_on_host(), Agreement(FULL_PRECISION)
        for image, actual in enumerate(run_on_device()):
            agreement = agreement.add_image(expected.select_image(image), actual)
        # Both end with a copy to the host, which waits for the device.
        host_seconds, device_seconds = (
            min(timeit.repeat(run, number=1, repeat=3)) for run in (run_on_host, run_on_device)
        )
        return agreement.is_sufficient and device_seconds < host_seconds


def collect_detections(outputs: Sequence[ForwardOutput], plan: Plan) -> Detections | None:
    """Return the detections of a batch in which `DeviceBackend` has finished any image; None for any other batch."""
    if all(output.detections is None for output in outputs):
        return None
    images = [
        run_plan(plan, decode_outputs([output], plan.candidate_filter))
        if output.detections is None
        else output.detections
        for output in outputs
    ]
    names = min(images, key=lambda image: len(image.fields)).fields.keys()
    return Detections.concatenate([image.drop(*image.fields.keys() - names) for image in images])
