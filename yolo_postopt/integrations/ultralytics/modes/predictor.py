"""Mixins that put a recipe in place of the NMS of Ultralytics' predictors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from ultralytics.engine.results import Results
from ultralytics.utils import DEFAULT_CFG

from yolo_postopt.inference.decoding import ForwardOutput
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, Plan, compile_recipe
from yolo_postopt.inference.postprocessor import postprocess_outputs
from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.arguments import override_input, resolve_arguments, validate_task_argument
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.integrations.ultralytics.model.origin import warn_about_other_weights
from yolo_postopt.integrations.ultralytics.model.runner import InputBatch, MultiViewRunner, wrap_raw_output
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.integrations.ultralytics.modes.results import FeatureMaps, create_results
from yolo_postopt.integrations.ultralytics.modes.trackers import TrackerScoreScale
from yolo_postopt.integrations.ultralytics.versions import create_incompatibility_error
from yolo_postopt.recipe.guarantee import validate_deployable, warn_about_void_guarantee
from yolo_postopt.structures.image_transform import ImageTransform, create_letterbox
from yolo_postopt.structures.model_spec import DEFAULT_CONF, DEFAULT_MAX_DET, InputSpec
from yolo_postopt.utils.attributes import override_attribute
from yolo_postopt.utils.errors import PostoptError

if TYPE_CHECKING:
    from ultralytics.engine.predictor import BasePredictor as PredictorMixin
else:
    PredictorMixin = object


@dataclass(frozen=True)
class _BatchOutput:
    """The forward passes of a batch, and by image index the feature maps that a tracker has asked for."""

    outputs: list[ForwardOutput]
    feature_maps: dict[int, FeatureMaps]

    def clone(self) -> Self:
        """Stand in for a tensor, which a tracker clones before it post-processes a batch a second time."""
        return self


class RecipePredictor(PredictorMixin):
    """Precedes `base`, a task's predictor, in the bases. Ultralytics preprocesses the images and runs the network.

    A model keeps its predictor for later calls. If one of those asks for no recipe, this class acts as `base`.
    """

    recipe: ClassVar[Recipe]
    base: ClassVar[type]
    # Class-level defaults, because `adopt_trackers` converts a predictor without calling the constructor.
    _call: calls.Call | None = None
    _uses_recipe = False
    _adapter_key: tuple[object, ...] = ()
    _score_scale: TrackerScoreScale | None = None

    def __init__(self, cfg: Any = DEFAULT_CFG, overrides: Any = None, _callbacks: Any = None) -> None:
        validate_deployable(self.recipe)
        super().__init__(cfg, overrides, _callbacks)
        validate_task_argument(overrides, self.args.task, "predictor")
        self._constructor_overrides = overrides
        self._is_from_model = _callbacks is not None
        self._call = calls.find_call(self, is_new_in_model=self._is_from_model)

    @classmethod
    def adopt_trackers(cls, predictor: Any) -> None:
        """Convert a predictor that has trackers to this class, because a new one would lose their tracks."""
        has_same_base = getattr(predictor, "base", type(predictor)) is cls.base
        if type(predictor) is cls or not has_same_base or not hasattr(predictor, "trackers"):
            return
        validate_deployable(cls.recipe)
        model = predictor.model
        needs_other_head = cls.recipe.input_config.nms_free and model.format == "pt" and not model.end2end
        if needs_other_head and not predictor.scale_fill:  # RT-DETR, which scales to fill, has one head only
            return
        predictor.__class__ = cls
        predictor._adapter_key = ()
        upstream.rewrap_postprocess(predictor)

    @property
    def has_selected_head(self) -> bool:
        """Whether the recipe has made the network run its NMS-free head."""
        return bool(self.recipe.input_config.nms_free and self.model.format == "pt" and self.model.end2end)

    @property
    def _explicit(self) -> Mapping[str, Any]:
        assert self._call is not None
        return self._call.explicit_arguments

    def get_setup(self) -> tuple[ModelAdapter, Recipe, Plan]:
        """Return the model, the recipe with the call's arguments, and the plan of the last call."""
        return self._adapter, self._adapted_recipe, self._plan

    def setup_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        if self._call is None:
            self._call = calls.infer_call(self, self._constructor_overrides, model, is_from_model=self._is_from_model)
        if self._call.recipe_class is None:
            super().setup_model(model, *args, **kwargs)
            return
        self._apply_recipe_arguments()
        with override_attribute(self.args, "quantize", self.args.quantize or self.recipe.input_config.quantize):
            super().setup_model(model, *args, **kwargs)

    def _apply_recipe_arguments(self) -> None:
        """Set the arguments that the recipe determines, except `quantize`: a change of it replaces the predictor."""
        arguments = resolve_arguments(self.recipe, self._explicit, self.args.mode)
        arguments.pop("quantize", None)
        self.args.__dict__.update(arguments)

    def setup_source(self, *args: Any, **kwargs: Any) -> None:
        self._call = calls.find_call(self) or self._call
        assert self._call is not None
        self._uses_recipe = self._call.recipe_class is not None
        self._score_scale = None
        if not self._uses_recipe:
            super().setup_source(*args, **kwargs)
            return
        self._apply_recipe_arguments()
        super().setup_source(*args, **kwargs)
        self._prepare_recipe()

    def _prepare_recipe(self) -> None:
        """Compile the plan of the current call."""
        explicit = self._explicit
        adapter_key = (id(self.model), explicit.get("rect"), *self.imgsz, *self.model.names.values())
        is_new_adapter = adapter_key != self._adapter_key
        if is_new_adapter:
            self._load_adapter()
            self._adapter_key = adapter_key
        self.scale_fill = self._adapter.is_detr
        if self.recipe.max_det and "max_det" not in explicit:
            self._adapter.reserve_detections(self.recipe.max_det)
        self._adapted_recipe = self._adapter.adapt_recipe(self.recipe, explicit, is_agnostic=self.args.agnostic_nms)
        self._conf: float | tuple[float, ...] | None = explicit.get("conf")
        if not self.recipe.has_thresholds and self.args.conf != DEFAULT_CONF:  # as in track, whose default is lower
            self._conf = self.args.conf
        self._plan = self._compile_plan(self._adapted_recipe)
        if explicit.get("quantize") != 16:  # as in Ultralytics, predict falls back from 16 bits on a CPU
            self._adapter.validate_precision(explicit.get("quantize"))
        warn_about_void_guarantee(self.recipe, explicit)
        if is_new_adapter:
            warn_about_other_weights(self.recipe, self.model, self.args.model)

    def _load_adapter(self) -> None:
        self._adapter = ModelAdapter.from_model(
            self.model, task=self.args.task, imgsz=self.imgsz, flip_idx=self.recipe.input_config.flip_idx
        )
        self._adapter.warn_about_built_in_nms(self.recipe)

    def _compile_plan(self, recipe: Recipe) -> Plan:
        follows_detr_predictor = self._adapter.is_detr and not recipe.has_fixed_input
        spec = self._adapter.create_model_spec(
            recipe,
            max_det=DEFAULT_MAX_DET if recipe.is_tuned else self.args.max_det,
            clips_boxes=not follows_detr_predictor or upstream.clips_detr_boxes(),
        )
        classes = None if self.args.classes is None else tuple(np.atleast_1d(self.args.classes).tolist())
        max_det = self._explicit.get("max_det")
        return compile_recipe(recipe, spec, Mode.PREDICT, conf=self._conf, classes=classes, max_det=max_det)

    def run_callbacks(self, event: str) -> None:
        """Run the callbacks, which include Ultralytics' trackers, with the recipe's scores rescaled for those."""
        score_scale = self._score_scale
        if event == "on_predict_postprocess_end" and score_scale:
            with score_scale.wrap_trackers(self.trackers):
                super().run_callbacks(event)
            self.results[:] = map(score_scale.filter_untracked_boxes, self.results)
            return
        super().run_callbacks(event)
        if event == "on_predict_start" and self.args.mode == "track" and self._uses_recipe:
            self._prepare_tracking(self.trackers[0])

    def _prepare_tracking(self, tracker: Any) -> None:
        if upstream.reads_candidates(tracker) and self.recipe == Recipe.load("nms"):
            self._uses_recipe = False
            return
        if not self.recipe.has_thresholds:
            return
        self._score_scale = TrackerScoreScale.from_config(self._plan.score_thresholds, tracker.args)
        if "conf" not in self._explicit and calls.STRICT_THRESHOLDS not in self._explicit:
            self._conf = tuple(self._score_scale.min_scores.tolist())
            self._plan = self._compile_plan(self._adapted_recipe)
        self.args.conf = float(self._plan.score_thresholds.min())  # Ultralytics filters single images by it again

    def postprocess(self, preds: Any, img: torch.Tensor, orig_imgs: Any, *args: Any, **kwargs: Any) -> list[Results]:
        if self._call is not None:
            self._call.image_count += len(orig_imgs)
        if not self._uses_recipe:
            return super().postprocess(preds, img, orig_imgs, *args, **kwargs)
        images = _convert_to_arrays(orig_imgs)
        recipe = self._adapted_recipe
        plan = self._plan
        if "iou" in kwargs and recipe.is_ultralytics_nms:  # a tracker asks for the boxes that a looser NMS keeps
            plan = self._compile_plan(recipe.replace(steps=[recipe.steps[0].replace(iou=kwargs["iou"])]))
        batch = self._get_batch_output(preds, img, images)
        detections = postprocess_outputs(plan, batch.outputs, keeps_input_boxes=recipe.reproduces_ultralytics)
        if self._score_scale and "is_withheld" in detections.fields:
            withheld_indices = np.unique(detections.get_image_indices()[detections.is_withheld])
            self._score_scale.withheld_images = {id(images[index]) for index in withheld_indices}
        has_masks = self.args.task == "segment"
        return [
            create_results(
                self,
                image_index=index,
                image=image,
                detections=detections.select_image(index),
                outputs=batch.outputs,
                mask_transform=self._get_mask_transform(image, batch.outputs[index]) if has_masks else None,
                feature_maps=batch.feature_maps.get(index),
            )
            for index, image in enumerate(images)
        ]

    def _get_batch_output(self, preds: Any, tensor: torch.Tensor, images: Sequence[np.ndarray]) -> _BatchOutput:
        spec = InputSpec(tuple(tensor.shape[2:]), is_fixed=True, resize_mode=self._adapter.input_spec.resize_mode)
        transforms = [create_letterbox((0, 0, image.shape[1], image.shape[0]), spec) for image in images]
        outputs = wrap_raw_output(self._adapter, preds, transforms, self._plan.candidate_filter.min_score)
        return _BatchOutput(outputs, dict(enumerate(self._list_feature_maps())))

    def _get_mask_transform(self, image: np.ndarray, output: ForwardOutput) -> ImageTransform:
        """Return the transform to the input on which the masks of `image` lie."""
        return output.transform

    def _list_feature_maps(self) -> list[FeatureMaps]:
        """Return, per input of the last forward call, the maps that a tracker's hook has stored."""
        maps = upstream.get_feature_maps(self)
        if maps is None:
            return []
        if isinstance(maps, torch.Tensor):
            return list(maps)
        views = self.recipe.views
        if len(views) > 1 or any(view.tile for view in views):  # these maps are read at the anchors of one pass
            raise PostoptError(
                f"tracker={self.args.tracker} re-identifies boxes by the features of one forward pass, and this recipe "
                "has several. Set 'with_reid: False' in that file, or use a recipe of one pass, such as auto"
            )
        return [[level[row : row + 1] for level in maps] for row in range(len(maps[0]))]


class FixedInputPredictor(RecipePredictor):
    """The predictor of a recipe that preprocesses the images itself, once per view."""

    _pending_batch: tuple[list[ForwardOutput], Iterator[InputBatch]] | None = None

    def _load_adapter(self) -> None:
        super()._load_adapter()
        views = override_input(self.recipe, self._explicit).resolve_views()
        self._view_runner = MultiViewRunner.from_views(self._adapter, views)

    def preprocess(self, im: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Return the first of the batch's inputs. `inference` generates the others."""
        if not self._uses_recipe:
            return super().preprocess(im, *args, **kwargs)
        images = _convert_to_arrays(im)
        outputs = self._view_runner.create_outputs(images)
        input_batches = self._view_runner.generate_batches(outputs, images)
        first_batch = next(input_batches)
        self._pending_batch = outputs, chain([first_batch], input_batches)
        return first_batch.tensor

    def inference(self, im: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._uses_recipe:
            return super().inference(im, *args, **kwargs)
        if self._pending_batch is None:
            raise create_incompatibility_error("a recipe with input or views", "its predictor bypasses preprocess")
        outputs, input_batches = self._pending_batch
        self._pending_batch = None
        first_outputs = {output.image: output for output in reversed(outputs)}
        feature_maps = {}
        for adapter, batch_outputs, tensor in input_batches:
            is_main_model = adapter is self._adapter
            raw_output = super().inference(tensor, *args, **kwargs) if is_main_model else adapter.forward(tensor)
            adapter.store_outputs(raw_output, batch_outputs, self._plan.candidate_filter.min_score)
            if not is_main_model:
                continue
            for output, maps in zip(batch_outputs, self._list_feature_maps(), strict=False):
                if output is first_outputs[output.image]:
                    feature_maps[output.image] = maps
        return _BatchOutput(outputs, feature_maps)

    def _get_batch_output(self, preds: Any, tensor: torch.Tensor, images: Sequence[np.ndarray]) -> _BatchOutput:
        if not isinstance(preds, _BatchOutput):
            raise create_incompatibility_error("a recipe with input or views", "its predictor bypasses inference")
        return preds

    def _get_mask_transform(self, image: np.ndarray, output: ForwardOutput) -> ImageTransform:
        """Return a plain letterbox of `image`, because Ultralytics reads a result's masks as lying on that."""
        return create_letterbox((0, 0, image.shape[1], image.shape[0]), self._adapter.input_spec)


def _convert_to_arrays(images: Any) -> list[np.ndarray]:
    """Return BGR arrays, as the predictor's loaders give them, also for a source that is a tensor."""
    if isinstance(images, list):
        return images
    batch = (images * 255).round().clamp(0, 255).byte()
    if batch.shape[1] == 3:
        batch = batch.flip(1)
    return list(batch.permute(0, 2, 3, 1).contiguous().cpu().numpy())
