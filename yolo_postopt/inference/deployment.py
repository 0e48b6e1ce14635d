"""The public `Recipe`, which runs around any network without torch or Ultralytics."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from yolo_postopt.inference.decoding import ForwardOutput
from yolo_postopt.inference.output_validation import convert_raw_outputs, infer_output_spec
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.inference.postprocessor import postprocess_outputs, run_plan
from yolo_postopt.inference.preprocessing import convert_channels, create_transforms, scale_input_spec, stack_inputs
from yolo_postopt.inference.warm_up import load_kernels
from yolo_postopt.ops.validation import ArrayLike, validate_choice, validate_detections, validate_fraction
from yolo_postopt.recipe.guarantee import validate_deployable, warn_about_void_guarantee
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import TASKS, InputSpec, ModelSpec, OutputSpec
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike

InputSize = int | Sequence[int]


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
        recipe = super().load(source)
        load_kernels(recipe)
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
        class_names = self.names if names is None else tuple(map(str, names))
        if conf:
            conf = validate_fraction("conf", conf)
        model_spec = ModelSpec(class_names, clips_boxes=image_shape is not None)
        plan = compile_recipe(self, model_spec, Mode.PREDICT, conf=conf)
        if scores is not None:
            candidates = self._create_candidates(validate_detections(output, scores, classes), image_shape)
            detections = run_plan(plan, candidates)
        elif image_shape is None:
            raise PostoptError("raw output needs image_shape=, the height and width of the original image")
        else:
            validate_choice("task", task, TASKS)
            if task == "pose" and keypoint_shape is None:
                raise PostoptError("task='pose' needs keypoint_shape=, such as (17, 3)")
            expected_spec = OutputSpec(
                len(class_names or ()), task=task, keypoint_shape=keypoint_shape, flip_idx=self.input_config.flip_idx
            )
            passes = self._list_passes(image_shape, input_size, stride)
            detections = postprocess_outputs(plan, self._create_forward_outputs(output, expected_spec, passes))
        return detections.replace(index=detections.anchor).drop("anchor")

    def _list_passes(
        self, image_shape: Sequence[int], input_size: InputSize | None, stride: int | None
    ) -> list[tuple[int, ImageTransform]]:
        """Return the view index and the transform of each forward pass."""
        if any(view.model for view in self.views):
            raise PostoptError("an ensemble recipe runs through Ultralytics only, not through Recipe.apply")
        config = self.input_config
        imgsz = config.imgsz
        if input_size is not None:
            height, width = np.broadcast_to(input_size, 2).tolist()
            imgsz = (height, width)
            config.validate_fixed_size(imgsz)
        if imgsz is None:
            raise PostoptError("this recipe has no imgsz, so pass input_size=")
        spec = InputSpec(imgsz, stride=stride or config.stride, is_fixed=input_size is not None)
        return [
            (view_index, transform)
            for view_index, view in enumerate(self.resolve_views())
            for transform in create_transforms(view, image_shape, scale_input_spec(view, spec))
        ]

    def _create_candidates(self, detections: Detections, image_shape: Sequence[int] | None) -> Candidates:
        """Return a detector's boxes as candidates, with each box's row in the input as its `anchor`."""
        if len(self.views) > 1:
            raise PostoptError("this recipe fuses several views, so it needs the raw output of each, not plain boxes")
        if image_shape is None:
            part = self.find_size_dependent_part()
            if part:
                raise PostoptError(f"{part} depends on the image's size, so pass image_shape=")
            image_shape = (1, 1)
        image_sizes = np.array([image_shape[1::-1]], np.float32)
        return Candidates.from_detections(detections.replace(anchor=detections.index), image_sizes)

    def _create_forward_outputs(
        self, output: ArrayLike, expected_spec: OutputSpec, passes: Sequence[tuple[int, ImageTransform]]
    ) -> list[ForwardOutput]:
        """Validate the caller's raw `output`, and pair each of its arrays with one of `passes`."""
        arrays = convert_raw_outputs(output, len(passes))
        spec = infer_output_spec(arrays[0], expected_spec)
        self.input_config.validate_output_type(spec.is_nms_free)
        return [
            ForwardOutput(image=0, view_index=view_index, spec=spec, transform=transform, values=array)
            for (view_index, transform), array in zip(passes, arrays, strict=True)
        ]


RecipeSource = Recipe | PathLike
