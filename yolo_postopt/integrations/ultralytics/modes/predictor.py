"""Mixins that put a recipe in place of the NMS of Ultralytics' predictors."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from ultralytics.cfg import get_cfg
from ultralytics.engine.results import Results
from ultralytics.utils import DEFAULT_CFG

from yolo_postopt.inference.decoding import ForwardOutput, decode_outputs
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, Plan, compile_recipe
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.integrations.ultralytics.arguments import override_input, resolve_arguments
from yolo_postopt.integrations.ultralytics.compatibility import IS_LEGACY
from yolo_postopt.integrations.ultralytics.device_backend import DeviceBackend, collect_detections
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.integrations.ultralytics.model.origin import warn_about_other_weights
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner, wrap_raw_output
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.integrations.ultralytics.modes.results import FeatureMaps, create_results
from yolo_postopt.integrations.ultralytics.modes.trackers import TrackerScoreScale
from yolo_postopt.recipe.guarantee import validate_deployable, warn_about_void_guarantee
from yolo_postopt.structures.image_transform import ImageTransform, create_letterbox
from yolo_postopt.structures.model_spec import DEFAULT_MAX_DET, InputSpec
from yolo_postopt.utils.errors import PostoptError

if TYPE_CHECKING:
    from ultralytics.engine.predictor import BasePredictor as PredictorMixin
else:
    PredictorMixin = object


class _Call(NamedTuple):
    """One call of `Model.predict`, which its `kwargs` object identifies."""

    kwargs: object
    explicit_arguments: Mapping[str, Any]
    uses_recipe: bool = True


class RecipePredictor(PredictorMixin):
    """Precedes `base`, a task's predictor, in the bases. Ultralytics preprocesses the images and runs the network."""

    recipe: ClassVar[Recipe]
    base: ClassVar[type]

    def __init__(self, cfg: Any = DEFAULT_CFG, overrides: Any = None, _callbacks: Any = None) -> None:
        validate_deployable(self.recipe)
        super().__init__(cfg, overrides, _callbacks)
        if (task := get_cfg(cfg, overrides).task) != self.args.task and "task" in (overrides or {}):
            raise PostoptError(f"this predictor is for task '{self.args.task}'; pass task='{task}' for this model")
        self._reset_state()
        call = calls.find_model_call()
        explicit = calls.get_explicit_arguments(call, overrides)
        self._pending_calls.append(_Call(call and call["kwargs"], explicit))
        self._apply_recipe_arguments(explicit)

    def _apply_recipe_arguments(self, explicit: Mapping[str, Any]) -> None:
        """`quantize` stays the caller's, because `Model.predict` replaces a predictor that has another."""
        arguments = resolve_arguments(self.recipe, explicit, self.args.mode)
        arguments.pop("quantize", None)
        self.args.__dict__.update(arguments)

    def setup_model(self, *args: Any, **kwargs: Any) -> None:
        quantize = self.args.quantize
        self.args.quantize = quantize or self.recipe.input_config.quantize
        try:
            super().setup_model(*args, **kwargs)
        finally:
            self.args.quantize = quantize

    def _reset_state(self) -> None:
        self._pending_calls: list[_Call] = []  # those that have not started; only the first can be a stream
        self._model_key: tuple[object, ...] = ()

    @classmethod
    def adopt_trackers(cls, predictor: Any) -> None:
        """Convert a predictor that has trackers to this class, because a new one would lose their tracks."""
        is_compatible = type(predictor) is not cls and getattr(predictor, "base", type(predictor)) is cls.base
        if not (is_compatible and hasattr(predictor, "trackers")):
            return
        validate_deployable(cls.recipe)
        model = predictor.model
        if not cls.recipe.input_config.nms_free or model.format != "pt" or model.end2end or predictor.scale_fill:
            predictor.__class__ = cls
            predictor._reset_state()
            if vars(predictor).pop("_orig_postprocess", None):  # a tracker's wrapper of the former class's method
                del predictor.postprocess
                predictor.trackers[0].setup_predictor(predictor)

    def __bool__(self) -> bool:
        """Tell `Model.predict` whether it may reuse this predictor, and record its call if so.

        It reuses its last predictor even for a call that asks for no recipe, and this test is the only point at which
        it consults that predictor before a stream starts. A predictor with trackers stays, and then acts as `base`.
        """
        if (call := calls.get_model_call(sys._getframe(1))) is None or "predictor" not in call:
            return True
        if any(pending.kwargs is call["kwargs"] for pending in self._pending_calls):
            return True
        uses_recipe = call["predictor"] is type(self)
        has_selected_head = self.recipe.input_config.nms_free and self.model.format == "pt" and self.model.end2end
        if not uses_recipe and has_selected_head and call["args"].get("nms") is not False:
            return False
        if not IS_LEGACY and self._lock.locked() and self.stream:
            return False  # Ultralytics would create another predictor of this class, even for a call without a recipe
        if self._pending_calls and call["stream"]:
            return False  # two streams may start in either order, or run in turn
        is_busy = bool(self._pending_calls) or self._lock.locked()
        if (is_busy or not uses_recipe) and not hasattr(self, "trackers"):
            return False
        self._pending_calls.append(_Call(call["kwargs"], calls.get_explicit_arguments(call), uses_recipe))
        return True

    def setup_source(self, *args: Any, **kwargs: Any) -> None:
        if self._pending_calls:
            _, self._explicit, self._uses_recipe = self._pending_calls.pop()
        self._score_scale: TrackerScoreScale | None = None
        if self._uses_recipe:
            self._apply_recipe_arguments(self._explicit)
        super().setup_source(*args, **kwargs)
        if not self._uses_recipe:
            return
        key = (id(self.model), self._explicit.get("rect"), *self.imgsz, *self.model.names.values())
        if is_new_model := key != self._model_key:
            self._load_adapter()
            self._model_key = key
        self.scale_fill = self._adapter.is_detr
        if self.recipe.max_det and "max_det" not in self._explicit:
            self._adapter.reserve_detections(self.recipe.max_det)
        self._adapted_recipe = self._adapter.adapt_recipe(
            self.recipe, self._explicit, is_agnostic=self.args.agnostic_nms
        )
        uses_tracker_conf = self.args.mode == "track" and not self.recipe.has_thresholds
        self._conf: float | tuple[float, ...] | None = (
            self.args.conf if uses_tracker_conf else self._explicit.get("conf")
        )
        self._plan = self._compile_plan(self._adapted_recipe)
        if self._explicit.get("quantize") != 16:  # as in Ultralytics, predict falls back from 16 bits on a CPU
            self._adapter.validate_precision(self._explicit.get("quantize"))
        warn_about_void_guarantee(self.recipe, self._explicit)
        if is_new_model:
            warn_about_other_weights(self.recipe, self.model, self.args.model)

    def _load_adapter(self) -> None:
        self._adapter = ModelAdapter(self.model, self.args.task, self.imgsz, self.recipe.input_config.flip_idx)
        self._adapter.warn_about_built_in_nms(self.recipe)

    def _compile_plan(self, recipe: Recipe) -> Plan:
        is_unclipped = IS_LEGACY and self._adapter.is_detr and not recipe.has_fixed_input  # as RT-DETR's predictor
        default_max_det = DEFAULT_MAX_DET if recipe.is_tuned else self.args.max_det
        spec = self._adapter.create_model_spec(recipe, max_det=default_max_det, clips_boxes=not is_unclipped)
        classes = None if self.args.classes is None else tuple(np.atleast_1d(self.args.classes).tolist())
        return compile_recipe(
            recipe, spec, Mode.PREDICT, conf=self._conf, classes=classes, max_det=self._explicit.get("max_det")
        )

    def get_setup(self) -> tuple[ModelAdapter, Recipe, Plan]:
        """Return the model, the recipe with the call's arguments, and the plan of the last call."""
        return self._adapter, self._adapted_recipe, self._plan

    def run_callbacks(self, event: str) -> None:
        scale = getattr(self, "_score_scale", None) if event == "on_predict_postprocess_end" else None
        with scale.wrap_trackers(self.trackers) if scale else nullcontext():
            super().run_callbacks(event)
        if scale:
            self.results[:] = map(scale.filter_untracked_boxes, self.results)
        if event == "on_predict_start" and self.args.mode == "track" and self._uses_recipe:
            self._prepare_tracking(self.trackers[0])

    def _prepare_tracking(self, tracker: Any) -> None:
        recipe = self.recipe
        reads_candidates = hasattr(tracker, "recovery_floor")  # it recovers boxes that Ultralytics' NMS has removed
        if reads_candidates and recipe == Recipe.load("nms"):
            self._uses_recipe = False
            return
        has_several_passes = len(recipe.views) > 1 or any(view.tile for view in recipe.views)
        if (
            getattr(self, "_hook", None)
            and getattr(tracker.args, "with_reid", False)
            and has_several_passes
            and not reads_candidates
        ):
            raise PostoptError(
                f"tracker={self.args.tracker} re-identifies boxes by the features of one forward pass, and this recipe "
                "has several. Set 'with_reid: False' in that file, or use a recipe of one pass, such as auto"
            )
        if recipe.has_thresholds:
            self._score_scale = TrackerScoreScale(self._plan.score_thresholds, tracker.args)
            if "conf" not in self._explicit and calls.STRICT_THRESHOLDS not in self._explicit:
                self._conf = tuple(self._score_scale.min_scores.tolist())
                self._plan = self._compile_plan(self._adapted_recipe)
            self.args.conf = float(self._plan.score_thresholds.min())  # Ultralytics filters single images by it again

    def postprocess(self, preds: Any, img: torch.Tensor, orig_imgs: Any, **kwargs: Any) -> list[Results]:
        if not self._uses_recipe:
            return super().postprocess(preds, img, orig_imgs, **kwargs)
        images, plan, recipe = _to_arrays(orig_imgs), self._plan, self._adapted_recipe
        if "iou" in kwargs and recipe.is_ultralytics_nms:  # a tracker asks for the boxes that a looser NMS keeps
            plan = self._compile_plan(recipe.replace(steps=[recipe.steps[0].replace(iou=kwargs["iou"])]))
        outputs, feature_maps = self._get_outputs(preds, img, images)
        is_exact = recipe.reproduces_ultralytics
        if (detections := collect_detections(outputs, plan)) is None:
            detections = run_plan(plan, decode_outputs(outputs, plan.candidate_filter, keeps_input_boxes=is_exact))
        if self._score_scale and "is_withheld" in detections.fields:
            withheld_indices = np.unique(detections.get_image_indices()[detections.is_withheld])
            self._score_scale.withheld_images = {id(images[index]) for index in withheld_indices}
        return [
            create_results(
                self, index, image, detections.select_image(index), outputs,
                self._get_mask_transform(image, outputs[index]) if self.args.task == "segment" else None,
                feature_maps.get(index),
            )
            for index, image in enumerate(images)
        ]  # fmt: skip

    def _get_outputs(
        self, preds: Any, tensor: torch.Tensor, images: Sequence[np.ndarray]
    ) -> tuple[list[ForwardOutput], dict[int, FeatureMaps]]:
        spec = InputSpec(tuple(tensor.shape[2:]), is_fixed=True, resize_mode=self._adapter.input_spec.resize_mode)
        transforms = [create_letterbox((0, 0, *image.shape[1::-1]), spec) for image in images]
        outputs = wrap_raw_output(self._adapter, preds, transforms, self._plan.candidate_filter.min_score)
        return outputs, dict(enumerate(self._list_feature_maps()))

    def _get_mask_transform(self, image: np.ndarray, output: ForwardOutput) -> ImageTransform:
        return output.transform

    def _list_feature_maps(self) -> list[FeatureMaps]:
        """Return, per input of the last forward call, the maps that a tracker's hook has stored."""
        maps = getattr(self, "_feats", None)
        if maps is None or isinstance(maps, torch.Tensor):
            return [] if maps is None else list(maps)
        return [[level[row : row + 1] for level in maps] for row in range(len(maps[0]))]


class _NoRawOutput:
    """What `inference` returns in place of a tensor. A tracker that post-processes again clones it first."""

    def clone(self) -> Self:
        return self


class FixedInputPredictor(RecipePredictor):
    """For a recipe that preprocesses the images itself, once per view."""

    def _load_adapter(self) -> None:
        super()._load_adapter()
        self._runner = MultiViewRunner(self._adapter, override_input(self.recipe, self._explicit).resolve_views())
        self._device_backend: DeviceBackend | None = None

    def preprocess(self, im: Any) -> torch.Tensor:
        if not self._uses_recipe:
            return super().preprocess(im)
        images = _to_arrays(im)
        self._outputs = self._runner.create_outputs(images)
        batches = self._runner.generate_batches(self._outputs, images)
        first_batch = next(batches)
        self._input_batches = chain([first_batch], batches)
        return first_batch.tensor

    def inference(self, im: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._uses_recipe:
            return super().inference(im, *args, **kwargs)
        self._feature_maps: dict[int, FeatureMaps] = {}
        first_outputs = {output.image: output for output in reversed(self._outputs)}
        if self._device_backend is None or self._device_backend.plan is not self._plan:
            self._device_backend = DeviceBackend(self._adapter, self._adapted_recipe, self._plan)
        needs_host = self.args.mode == "track"  # trackers read anchors, and post-process again
        for adapter, outputs, tensor in self._input_batches:
            is_main = adapter is self._adapter
            raw_output = super().inference(tensor, *args, **kwargs) if is_main else adapter.forward(tensor)
            if needs_host or not self._device_backend.try_postprocess(raw_output, outputs):
                adapter.store_outputs(raw_output, outputs, self._plan.candidate_filter.min_score)
            for output, maps in zip(outputs, self._list_feature_maps() if is_main else (), strict=False):
                if output is first_outputs[output.image]:
                    self._feature_maps[output.image] = maps
        return [_NoRawOutput()]

    def _get_outputs(
        self, preds: Any, tensor: torch.Tensor, images: Sequence[np.ndarray]
    ) -> tuple[list[ForwardOutput], dict[int, FeatureMaps]]:
        return self._outputs, self._feature_maps

    def _get_mask_transform(self, image: np.ndarray, output: ForwardOutput) -> ImageTransform:
        """Ultralytics reads a result's masks as lying on a plain letterbox of the image."""
        return create_letterbox((0, 0, image.shape[1], image.shape[0]), self._adapter.input_spec)


def _to_arrays(images: Any) -> list[np.ndarray]:
    """Return BGR arrays, as the predictor's loaders give them, also for a source that is a tensor."""
    if isinstance(images, list):
        return images
    batch = (images * 255).round().clamp(0, 255).byte()
    return list((batch.flip(1) if batch.shape[1] == 3 else batch).permute(0, 2, 3, 1).contiguous().cpu().numpy())
