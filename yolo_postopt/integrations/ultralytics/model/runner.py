"""Running the forward passes of a recipe's views, for val, predict and the study alike."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from yolo_postopt.inference.decoding import ForwardOutput
from yolo_postopt.inference.plan import Plan
from yolo_postopt.inference.postprocessor import postprocess_outputs
from yolo_postopt.inference.preprocessing import create_transforms, scale_input_spec
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.recipe.views import View
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import InputSpec, OutputSpec
from yolo_postopt.utils.errors import PostoptError

_MIN_GPU_BATCH_SIZE = 8
_CPU_BATCH_PIXELS = 640 * 640 * 2  # larger batches exceed the processor's cache and run slower


class _LoadedView(NamedTuple):
    """A view with the model that runs it."""

    view: View
    adapter: ModelAdapter
    input_spec: InputSpec
    output_spec: OutputSpec


class InputBatch(NamedTuple):
    """The input of one call of `adapter`'s network, and the outputs that it fills."""

    adapter: ModelAdapter
    outputs: list[ForwardOutput]
    tensor: torch.Tensor


@dataclass(frozen=True)
class MultiViewRunner:
    """The views of a recipe, each with its model."""

    loaded_views: Sequence[_LoadedView]

    @classmethod
    def from_views(cls, adapter: ModelAdapter, views: Sequence[View]) -> Self:
        """Load the ensemble members beside the main model, or raise `PostoptError` if a view cannot run."""
        load_member = cache(adapter.load_member)
        loaded_views = []
        for view in views:
            member = adapter
            output_spec = adapter.output_spec
            if view.model:
                member = load_member(Path(view.model), view.imgsz)
                output_spec = replace(member.output_spec, class_id_map=_map_classes(member, adapter, view.model))
            elif view.imgsz and view.imgsz != adapter.input_spec.imgsz:
                raise PostoptError("a view's imgsz is for ensemble members; give this view a scale instead")
            if view.tile and output_spec.task != "detect":
                raise PostoptError(f"tiles work for detect models only, not for task '{output_spec.task}'")
            member.reset_anchors()
            loaded_views.append(_LoadedView(view, member, scale_input_spec(view, member.input_spec), output_spec))
        return cls(loaded_views)

    def create_outputs(self, images: Sequence[np.ndarray]) -> list[ForwardOutput]:
        """Return an empty output per forward pass, by image and then by view."""
        return [
            ForwardOutput(image=image_index, view_index=view_index, spec=loaded_view.output_spec, transform=transform)
            for image_index, image in enumerate(images)
            for view_index, loaded_view in enumerate(self.loaded_views)
            for transform in create_transforms(loaded_view.view, image.shape, loaded_view.input_spec)
        ]

    def generate_batches(self, outputs: Sequence[ForwardOutput], images: Sequence[np.ndarray]) -> Iterator[InputBatch]:
        """Batch the passes that have the same model and input shape."""
        groups = defaultdict(list)
        for output in outputs:
            groups[self.loaded_views[output.view_index].adapter, output.transform.input_shape].append(output)
        for (adapter, input_shape), group in groups.items():
            batch_size = _select_batch_size(adapter, input_shape, len(images))
            for start in range(0, len(group), batch_size):
                batch = group[start : start + batch_size]
                inputs = [output.transform.apply(images[output.image]) for output in batch]
                yield InputBatch(adapter, batch, adapter.to_tensor(inputs))

    @torch.inference_mode()
    def run(self, images: Sequence[np.ndarray], min_score: float) -> list[ForwardOutput]:
        """Run every view on these BGR images. Anchors up to `min_score` may be dropped."""
        outputs = self.create_outputs(images)
        for adapter, batch, tensor in self.generate_batches(outputs, images):
            adapter.store_outputs(adapter.forward(tensor), batch, min_score)
        return outputs

    def detect(self, images: Sequence[np.ndarray], plan: Plan) -> Detections:
        """Return the final detections of `plan` for these BGR images."""
        return postprocess_outputs(plan, self.run(images, plan.candidate_filter.min_score))


def _select_batch_size(adapter: ModelAdapter, input_shape: tuple[int, int], image_count: int) -> int:
    if adapter.max_batch_size:
        return adapter.max_batch_size
    if adapter.device.type == "cpu":
        return max(_CPU_BATCH_PIXELS // (input_shape[0] * input_shape[1]), 2)
    return max(image_count, _MIN_GPU_BATCH_SIZE)


def wrap_raw_output(
    adapter: ModelAdapter, raw_output: Any, transforms: Sequence[ImageTransform], min_score: float
) -> list[ForwardOutput]:
    """Return the outputs for a batch that Ultralytics has preprocessed, with these transforms, and run."""
    outputs = [
        ForwardOutput(image=image, view_index=0, spec=adapter.output_spec, transform=transform)
        for image, transform in enumerate(transforms)
    ]
    adapter.store_outputs(raw_output, outputs, min_score)
    return outputs


def _map_classes(member: ModelAdapter, main: ModelAdapter, member_path: str) -> tuple[int, ...] | None:
    """Return the main model's id of each class of `member`, or -1. None stands for equal classes."""
    if member.names == main.names:
        return None
    class_ids = {name: class_id for class_id, name in enumerate(main.names)}
    if ambiguous := [name for name in member.names if main.names.count(name) > 1]:
        raise PostoptError(
            f"ensemble member '{member_path}': classes are matched by name, but several are named '{ambiguous[0]}'"
        )
    if not class_ids.keys() & member.names:
        raise PostoptError(
            f"ensemble member '{member_path}' has no class in common with the model: "
            f"{list(member.names[:5])} against {list(main.names[:5])}. Classes are matched by name."
        )
    return tuple(class_ids.get(name, -1) for name in member.names)
