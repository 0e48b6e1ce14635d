"""The public `Recipe`, which runs around any network without torch or Ultralytics."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from yolo_postopt.inference.decoding import ForwardOutput, decode_outputs
from yolo_postopt.inference.plan import Mode, Plan, compile_recipe
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.inference.preprocessing import convert_channels, create_transforms, scale_input_spec, stack_inputs
from yolo_postopt.inference.warm_up import load_kernels
from yolo_postopt.ops.validation import (
    ArrayLike,
    convert_array,
    validate_choice,
    validate_detections,
    validate_fraction,
)
from yolo_postopt.recipe.guarantee import validate_deployable, warn_about_void_guarantee
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import TASKS, InputSpec, ModelSpec, OutputSpec
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike

InputSize = int | Sequence[int]
_SAMPLED_ANCHOR_COUNT = 64
_LAYOUT_HINT = (
    "Expected (4 + classes + extras, anchors), or (boxes, 6 + extras) if NMS-free; "
    "pass task='segment', 'pose' or 'obb' for output with extras."
)


class Recipe(RecipeConfig):
    """Immutable post-processing configuration: input size, views, ordered `steps` and confidence thresholds.

    Its attributes and keyword arguments are the keys of a recipe file.
    """

    @classmethod
    def load(cls, source: Self | PathLike) -> Self:
        """Load a recipe and its kernels, so that its first image takes no longer than the others.

        Args:
            source: A preset's name, a file's path, or an MLflow `runs:/` or `models:/` URI. A `Recipe` is returned
                unchanged.

        Returns:
            The recipe, with the paths of ensemble members made absolute.

        Raises:
            PostoptError: If there is no such preset or file, or its content is invalid.
        """
        load_kernels(recipe := super().load(source))
        return recipe

    def prepare(
        self, image: Any, *, input_size: InputSize | None = None, channels: int | None = None, stride: int | None = None
    ) -> list[np.ndarray]:
        """Preprocess one image as `predict` does with this recipe.

        Args:
            image: A PIL image, or a `(height, width[, channels])` array: BGR, BGRA, grayscale or 16-bit.
            input_size: The height and width of a fixed-shape export. Required if the recipe has no `imgsz`.
            channels: The model's input channels, such as 3 for a BGRA image. A tuned recipe records them.
            stride: The model's stride, if it is not 32. A tuned recipe records it.

        Returns:
            One `(1, C, H, W)` float32 array in [0, 1] per forward pass.

        Raises:
            PostoptError: If the image or `input_size` does not match the recipe, or the recipe is an ensemble.
        """
        image = convert_channels(image, channels or self.input_config.channels)
        inputs = (transform.apply(image) for _, transform in self._list_passes(image.shape, input_size, stride))
        return [stack_inputs([pixels]).astype(np.float32) / np.float32(255) for pixels in inputs]

    def apply(
        self,
        output: ArrayLike,
        scores: ArrayLike = None,
        classes: ArrayLike = None,
        *,
        image_shape: Sequence[int] | None = None,
        names: Sequence[str] | Mapping[int, str] | None = None,
        conf: float | None = None,
        input_size: InputSize | None = None,
        stride: int | None = None,
        task: str = "detect",
        keypoint_shape: tuple[int, int] | None = None,
    ) -> Detections:
        """Post-process one image: either the network's raw output, or any detector's boxes.

        Args:
            output: A list with the raw output for each array of `prepare`, in input pixels: `(4 + classes + extras,
                anchors)`, or `(boxes, 6 + extras)` if NMS-free. With `scores`: `(N, 4)` `xyxy` or `(N, 5)` `xywhr`.
            scores: `(N,)` in [0, 1], if `output` holds boxes.
            classes: `(N,)` class ids, if `output` holds boxes; None for one class.
            image_shape: The original image's height and width. Required for raw output, and for most tuned recipes.
            names: The model's class names, if the recipe names classes and is not tuned.
            conf: One threshold in place of the recipe's.
            input_size: For raw output, the value that was passed to `prepare`.
            stride: For raw output, the value that was passed to `prepare`.
            task: For raw output: `detect`, `segment`, `pose` or `obb`.
            keypoint_shape: For `pose`, the number of keypoints and of values per keypoint, such as `(17, 3)`.

        Returns:
            The detections in pixels of the original image. `index` is each box's row in the input or, for raw output,
            its anchor, by which mask coefficients can be looked up.

        Raises:
            PostoptError: If the output's layout, the classes or the arguments do not match the recipe, or if its
                study was infeasible.
        """
        validate_deployable(self)
        warn_about_void_guarantee(self, {"conf": conf})
        if isinstance(names, Mapping):
            names = [name for _, name in sorted(names.items())]
        spec = ModelSpec(self.names if names is None else tuple(map(str, names)), clips_boxes=image_shape is not None)
        plan = compile_recipe(self, spec, Mode.PREDICT, conf=conf and validate_fraction("conf", conf))
        if scores is not None:
            candidates = self._wrap_boxes(validate_detections(output, scores, classes), image_shape)
        elif image_shape is None:
            raise PostoptError("raw output needs image_shape=, the height and width of the original image")
        else:
            validate_choice("task", task, TASKS)
            if task == "pose" and keypoint_shape is None:
                raise PostoptError("task='pose' needs keypoint_shape=, such as (17, 3)")
            class_count, flip_idx = len(spec.names or ()), self.input_config.flip_idx
            output_spec = OutputSpec(class_count, task, keypoint_shape=keypoint_shape, flip_idx=flip_idx)
            candidates = self._decode(output, output_spec, self._list_passes(image_shape, input_size, stride), plan)
        detections = run_plan(plan, candidates)
        return detections.replace(index=detections.anchor).drop("anchor")

    def _list_passes(
        self, image_shape: Sequence[int], input_size: InputSize | None, stride: int | None
    ) -> list[tuple[int, ImageTransform]]:
        """Return the source and the transform of each forward pass."""
        if any(view.model for view in self.views):
            raise PostoptError("an ensemble recipe runs through Ultralytics only, not through Recipe.apply")
        config, imgsz = self.input_config, self.input_config.imgsz
        if input_size is not None:
            height, width = np.broadcast_to(input_size, 2).tolist()
            config.validate_fixed_size(imgsz := (height, width))
        if imgsz is None:
            raise PostoptError("this recipe has no imgsz, so pass input_size=")
        spec = InputSpec(imgsz, stride or config.stride, is_fixed=input_size is not None)
        return [
            (source, transform)
            for source, view in enumerate(self.resolve_views())
            for transform in create_transforms(view, image_shape, scale_input_spec(view, spec))
        ]

    def _wrap_boxes(self, detections: Detections, image_shape: Sequence[int] | None) -> Candidates:
        if len(self.views) > 1:
            raise PostoptError("this recipe fuses several views, so it needs the raw output of each, not plain boxes")
        if image_shape is None and (part := self.find_size_dependent_part()):
            raise PostoptError(f"{part} depends on the image's size, so pass image_shape=")
        image_sizes = np.array([(1, 1) if image_shape is None else image_shape[1::-1]], np.float32)
        return Candidates.from_detections(detections.replace(anchor=detections.index), image_sizes)

    def _decode(
        self, output: ArrayLike, expected: OutputSpec, passes: Sequence[tuple[int, ImageTransform]], plan: Plan
    ) -> Candidates:
        """`expected.class_count` is 0 if it is not known."""
        arrays = [
            convert_array(item, np.dtype(np.float32), "output")
            for item in (output if isinstance(output, list) else [output])
        ]
        arrays = [array[0] if array.ndim == 3 and len(array) == 1 else array for array in arrays]
        if len(arrays) != len(passes) or any(array.ndim != 2 for array in arrays):
            shapes = [array.shape for array in arrays]
            raise PostoptError(f"expected {len(passes)} outputs for one image each, got shapes {shapes}")
        spec = expected.infer_layout(arrays[0].shape)
        _validate_layout(arrays[0], spec)
        if not spec.is_nms_free and (spec.class_count < 1 or expected.class_count not in (0, spec.class_count)):
            model = f"{spec.task} model" + (f" of {expected.class_count} classes" if expected.class_count else "")
            raise PostoptError(f"output of shape {arrays[0].shape} is not that of a {model}. {_LAYOUT_HINT}")
        self.input_config.validate_output_type(spec.is_nms_free)
        outputs = [
            ForwardOutput(0, source, spec, transform, array)
            for (source, transform), array in zip(passes, arrays, strict=True)
        ]
        return decode_outputs(outputs, plan.candidate_filter)


RecipeSource = Recipe | PathLike


def _validate_layout(output: np.ndarray, spec: OutputSpec) -> None:
    """Raise `PostoptError` if the values of `output` show that it does not have the layout of `spec`."""
    if spec.is_nms_free:
        rows = output[output[:, 4] != 0]
        boxes, scores, has_integer_classes = rows[:, :4], rows[:, 4], not (rows[:, 5] % 1 > 0).any()
    else:
        sample = output[:, :: max(output.shape[1] // _SAMPLED_ANCHOR_COUNT, 1)]
        boxes, scores, has_integer_classes = sample[:4], sample[4 : 4 + spec.class_count], True
    if boxes.size and np.abs(boxes).max() <= 2 and boxes.any():
        raise PostoptError(
            f"output of shape {output.shape} has coordinates from 0 to 1, but Recipe.apply takes input pixels. For "
            "LiteRT, multiply x and width by the input's width, and y and height by its height. RT-DETR runs through "
            "Ultralytics only."
        )
    if (np.abs(scores - 0.5) > 0.55).any() or not has_integer_classes:
        raise PostoptError(
            f"output of shape {output.shape} does not have the layout of task='{spec.task}': its scores range from "
            f"{scores.min():.3g} to {scores.max():.3g}. {_LAYOUT_HINT}"
        )
