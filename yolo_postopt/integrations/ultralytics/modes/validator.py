"""The mixin that puts a recipe in place of the NMS of Ultralytics' validators."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import distributed
from ultralytics.utils import RANK

from yolo_postopt.inference.decoding import ForwardOutput, decode_outputs
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.inference.postprocessor import apply_thresholds, run_plan
from yolo_postopt.integrations.ultralytics import upstream
from yolo_postopt.integrations.ultralytics.arguments import (
    apply_single_cls,
    override_input,
    resolve_arguments,
    validate_task_argument,
)
from yolo_postopt.integrations.ultralytics.data.images import get_batch_transforms, read_originals
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.integrations.ultralytics.model.masks import compute_masks
from yolo_postopt.integrations.ultralytics.model.origin import warn_about_other_weights
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner, wrap_raw_output
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.integrations.ultralytics.modes.threshold_metrics import MatchLog, ThresholdCounts
from yolo_postopt.integrations.ultralytics.upstream import Prediction
from yolo_postopt.integrations.ultralytics.versions import create_incompatibility_error
from yolo_postopt.recipe.counting import CountingRules
from yolo_postopt.recipe.guarantee import warn_about_void_guarantee
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import DEFAULT_IOU
from yolo_postopt.utils.attributes import override_attribute
from yolo_postopt.utils.errors import PostoptError

if TYPE_CHECKING:
    from ultralytics.models.yolo.detect import DetectionValidator as ValidatorMixin
else:
    ValidatorMixin = object


class RecipeValidator(ValidatorMixin):
    """Precedes a task's validator in the bases, and adds the metrics at the recipe's thresholds."""

    recipe: ClassVar[Recipe]

    def __init__(self, dataloader: Any = None, save_dir: Any = None, args: Any = None, _callbacks: Any = None) -> None:
        super().__init__(dataloader, save_dir, args, _callbacks)
        validate_task_argument(args, self.args.task, "validator")
        self._call = calls.find_call(self)
        self._constructor_arguments = args
        self._is_from_model = _callbacks is not None
        self._has_recipe_arguments = False

    @property
    def _explicit(self) -> Mapping[str, Any]:
        assert self._call is not None
        return self._call.explicit_arguments

    def __call__(self, trainer: Any = None, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._call is None:
            self._call = calls.infer_call(self, self._constructor_arguments, model, is_from_model=self._is_from_model)
        if not self._has_recipe_arguments:  # a trainer calls its validator after each epoch
            self._apply_recipe_arguments()
            self._has_recipe_arguments = True
        self._processed_batch_count = 0
        self._scored_batch_count = 0
        statistics = super().__call__(trainer, model, *args, **kwargs)
        self._validate_batch_counts()
        return statistics

    def _validate_batch_counts(self) -> None:
        """Raise `PostoptError` unless a batch has been scored, and the recipe has processed each such batch."""
        if not self._scored_batch_count or self._scored_batch_count != self._processed_batch_count:
            raise create_incompatibility_error("val", "its validator has not passed each batch to the recipe")

    def _apply_recipe_arguments(self) -> None:
        self.args.__dict__.update(resolve_arguments(self.recipe, self._explicit, self.args.mode))
        self._rules = CountingRules.from_recipes([self.recipe], classes=self._explicit.get("classes"))
        if self._rules.single_cls:  # the loader must leave the other classes out before it merges the labels
            self.args.__dict__.update(self._rules.to_arguments())
        if self.recipe.has_fixed_input:  # labels and masks then lie on an input that does not depend on the batch
            self.args.rect = False

    def init_metrics(self, model: Any) -> None:
        super().init_metrics(model)
        has_labels = any(len(label["cls"]) for label in self.dataloader.dataset.labels)
        if not (has_labels or self.training or self.args.save_json or self.args.save_txt):
            raise PostoptError(f"split '{self.args.split}' has no labels, so there is nothing to validate against")
        self._adapter = self._load_adapter(model)
        recipe = self._adapt_recipe()
        self._adapter.warn_about_built_in_nms(recipe)
        self._compile_plans(recipe)
        if self.args.mode == "val":
            self._adapter.validate_precision(self._explicit.get("quantize"))
        if not self.training:
            warn_about_void_guarantee(self.recipe, self._explicit)
            warn_about_other_weights(self.recipe, model, self.args.model, self.args.data, self.args.split)
        self._threshold_counts = ThresholdCounts.create_empty(max(len(self._adapter.names), self.data["nc"]))
        if recipe.has_fixed_input:
            self._view_runner = MultiViewRunner.from_views(self._adapter, recipe.resolve_views())
            if not self.training:  # this backend exists for this validation only, and its own pass would be wasted
                model.forward = lambda *_, **__: self._run_views()

    def _load_adapter(self, model: Any) -> ModelAdapter:
        config = override_input(self.recipe, self._explicit).input_config
        adapter = ModelAdapter.from_model(
            model,
            task=self.args.task,
            imgsz=config.imgsz or self.args.imgsz,
            flip_idx=config.flip_idx or self.data.get("flip_idx"),
        )
        if adapter.is_detr and "RTDETR" not in str(type(self).__mro__):
            raise PostoptError("an RT-DETR model needs its own validator: use register() and postprocess=")
        return adapter

    def _adapt_recipe(self) -> Recipe:
        """Return the recipe with the arguments of this validation applied."""
        recipe = self.recipe
        arguments = dict(self._explicit)
        if self.args.iou != DEFAULT_IOU and recipe.reproduces_ultralytics and not self._adapter.output_spec.is_nms_free:
            arguments.setdefault("iou", self.args.iou)  # stock NMS follows the default of the installed release
        if self.args.single_cls and len(self._adapter.names) > 1:
            recipe = apply_single_cls(recipe)
        return self._adapter.adapt_recipe(recipe, arguments, is_agnostic=self.args.agnostic_nms)

    def _compile_plans(self, recipe: Recipe) -> None:
        """Compile one plan for mAP, and one for what predict would report."""
        spec = self._adapter.create_model_spec(recipe, clips_boxes=recipe.has_fixed_input)
        uses_recipe_max_det = recipe.max_det is not None and "max_det" not in self._explicit
        compile_mode = partial(compile_recipe, recipe, spec, max_det=None if uses_recipe_max_det else self.args.max_det)
        val_classes, predict_classes = self._select_classes(recipe)
        conf = self._explicit.get("conf")
        val_conf = conf if recipe.has_fixed_input else self.args.conf
        self._val_plan = compile_mode(Mode.VAL, conf=val_conf, classes=val_classes)
        self._predict_plan = compile_mode(Mode.PREDICT, conf=conf, classes=predict_classes)
        self._differ_only_in_thresholds = recipe.input_config.multi_label is not None and predict_classes == val_classes

    def _select_classes(self, recipe: Recipe) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
        """Return the class ids that count for mAP, and those that count at the thresholds. None stands for all."""
        if self.args.classes is None:
            has_unlabeled_classes = not self.args.single_cls and self.data["nc"] < len(self._adapter.names)
            # Boxes of classes that the data lacks are no false positives.
            return None, tuple(range(self.data["nc"])) if has_unlabeled_classes else None
        classes = tuple(np.atleast_1d(self.args.classes).tolist())
        if recipe.has_fixed_input or self._adapter.is_detr:
            return classes, classes
        is_single_class = self.args.single_cls and self.nc == 1
        filters_predictions = upstream.filters_predictions_in_val() and not is_single_class
        return classes if filters_predictions else None, classes

    def preprocess(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch = super().preprocess(batch)
        self._image_transforms = get_batch_transforms(batch)
        if self.recipe.has_fixed_input:
            self._original_images = read_originals(batch["im_file"], self.dataloader.dataset)
        return batch

    def _run_views(self) -> list[ForwardOutput]:
        return self._view_runner.run(self._original_images, self._val_plan.candidate_filter.min_score)

    def postprocess(self, preds: Any, *args: Any, **kwargs: Any) -> list[Prediction]:
        candidate_filter = self._val_plan.candidate_filter
        if not self.recipe.has_fixed_input:
            self._outputs = wrap_raw_output(self._adapter, preds, self._image_transforms, candidate_filter.min_score)
        elif isinstance(preds[0], ForwardOutput):
            self._outputs = preds
        else:  # a training runs its own pass, for the loss
            self._outputs = self._run_views()
        # The candidates are kept, because the metrics at the thresholds may need another plan.
        keeps_input_boxes = self.recipe.reproduces_ultralytics
        self._batch_candidates = decode_outputs(self._outputs, candidate_filter, keeps_input_boxes=keeps_input_boxes)
        self._batch_detections = run_plan(self._val_plan, self._batch_candidates)
        self._processed_batch_count += 1
        assert self._call is not None
        self._call.image_count += len(self._image_transforms)
        return self._create_predictions(self._batch_detections)

    def _create_predictions(self, detections: Detections) -> list[Prediction]:
        """Return each image's detections on the batch's input, with one transfer per field."""
        transforms = self._image_transforms
        images = [detections.select_image(index) for index in range(len(transforms))]
        arrays_by_image = list(map(_map_to_input, images, transforms))
        row_counts = np.diff(detections.offsets).tolist()
        predictions: list[Prediction] = [{} for _ in images]
        for key in arrays_by_image[0]:
            column = np.concatenate([arrays[key] for arrays in arrays_by_image], dtype=np.float32)
            tensors = torch.from_numpy(column).to(self.device).split(row_counts)
            for prediction, tensor in zip(predictions, tensors, strict=True):
                prediction[key] = tensor
        if self.args.task == "segment":
            for prediction, image, transform in zip(predictions, images, transforms, strict=True):
                decode = partial(self.process, shape=transform.input_shape)
                prediction["masks"] = compute_masks(image, self._outputs, transform, decode)
        return predictions

    def update_metrics(self, preds: Sequence[Prediction], batch: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self._scored_batch_count += 1
        self._validate_batch_counts()
        if self.training:
            super().update_metrics(preds, batch, *args, **kwargs)
            return
        matches = MatchLog()
        with upstream.observe_matches(self, matches.add_image):
            super().update_metrics(preds, batch, *args, **kwargs)
        thresholds = self._predict_plan.score_thresholds
        detections = self._batch_detections
        if not self._differ_only_in_thresholds:
            detections = run_plan(self._predict_plan, self._batch_candidates)
        has_reusable_matches = (
            self._differ_only_in_thresholds
            and matches.image_count == len(preds)
            and self._rules.match_iou == self.iouv[0]
        )
        if not has_reusable_matches:
            detections = detections.filter(apply_thresholds(thresholds, detections))
            matches = self._match_at_recipe_iou(detections, batch)
        self._threshold_counts.add_matches(matches, is_reported=apply_thresholds(thresholds, detections))

    def _match_at_recipe_iou(self, detections: Detections, batch: dict[str, Any]) -> MatchLog:
        """Return the matches of `detections` at the `match_iou` of the recipe's study."""
        matches = MatchLog()
        pairs = zip(self._create_predictions(detections), upstream.prepare_ground_truth(self, batch), strict=True)
        match_ious = torch.full_like(self.iouv, self._rules.match_iou)
        with override_attribute(self, "iouv", match_ious), upstream.observe_matches(self, matches.add_image):
            for prediction, ground_truth in pairs:
                if self.args.single_cls:
                    prediction["cls"].zero_()
                upstream.match_prediction(self, prediction, ground_truth)
        return matches

    def gather_stats(self) -> None:
        super().gather_stats()
        if RANK >= 0 and not self.training:
            counts_by_rank: list[Any] = [None] * distributed.get_world_size()
            distributed.all_gather_object(counts_by_rank, self._threshold_counts)
            self._threshold_counts = ThresholdCounts.add_up(counts_by_rank)

    def print_results(self) -> None:
        super().print_results()
        if self.training:
            return
        counted_classes = None if self.args.single_cls else self._rules.classes
        self._threshold_counts.report(
            self.metrics, classes=counted_classes, match_iou=self._rules.match_iou, is_verbose=self.args.verbose
        )


def _map_to_input(detections: Detections, transform: ImageTransform) -> dict[str, np.ndarray]:
    """Return the fields of one image's `Prediction`, in pixels of the input."""
    boxes = detections.fields.get("input_boxes")
    if boxes is None:
        boxes = transform.map_boxes_to_input(detections.boxes)
    arrays = {"bboxes": boxes, "conf": detections.scores, "cls": detections.classes}
    keypoints = detections.keypoints
    if keypoints is not None:
        arrays["keypoints"] = np.dstack([transform.map_points_to_input(keypoints[..., :2]), keypoints[..., 2:]])
    return arrays
