"""The mixin that puts a recipe in place of the NMS of Ultralytics' validators."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import distributed
from ultralytics.utils import RANK

from yolo_postopt.evaluation.metrics.counts import ClassCounts
from yolo_postopt.inference.decoding import ForwardOutput, decode_outputs
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.inference.postprocessor import apply_thresholds, run_plan
from yolo_postopt.integrations.ultralytics.arguments import apply_single_cls, override_input, resolve_arguments
from yolo_postopt.integrations.ultralytics.compatibility import IS_LEGACY, prepare_ground_truth
from yolo_postopt.integrations.ultralytics.data.images import get_batch_transforms, read_originals
from yolo_postopt.integrations.ultralytics.device_backend import DeviceBackend, collect_detections
from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
from yolo_postopt.integrations.ultralytics.model.masks import compute_masks
from yolo_postopt.integrations.ultralytics.model.origin import warn_about_other_weights
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner, wrap_raw_output
from yolo_postopt.integrations.ultralytics.modes import calls
from yolo_postopt.recipe.counting import DEFAULT_MATCH_IOU, CountingRules
from yolo_postopt.recipe.guarantee import warn_about_void_guarantee
from yolo_postopt.structures.detections import Detections
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import LOGGER

if TYPE_CHECKING:
    from ultralytics.models.yolo.detect import DetectionValidator as ValidatorMixin
else:
    ValidatorMixin = object

_MATCH_KEYS = {"segment": "tp_m", "pose": "tp_p"}
_SUMMARY_FORMAT = "precision {precision:.3f}, recall {recall:.3f}, F1 {f1:.3f}"
Prediction = dict[str, torch.Tensor]


def _map_to_input(detections: Detections, transform: ImageTransform) -> dict[str, np.ndarray]:
    boxes = detections.fields.get("input_boxes")
    boxes = transform.map_boxes_to_input(detections.boxes) if boxes is None else boxes
    arrays = {"bboxes": boxes, "conf": detections.scores, "cls": detections.classes}
    if (keypoints := detections.keypoints) is not None:
        arrays["keypoints"] = np.dstack([transform.map_points_to_input(keypoints[..., :2]), keypoints[..., 2:]])
    return arrays


class RecipeValidator(ValidatorMixin):
    """Precedes a task's validator in the bases, and adds the metrics at the recipe's thresholds."""

    recipe: ClassVar[Recipe]

    def __init__(self, dataloader: Any = None, save_dir: Any = None, args: Any = None, _callbacks: Any = None) -> None:
        self._explicit = calls.get_explicit_arguments(
            calls.find_model_call(), args if isinstance(args, Mapping) else None
        )
        task = dict(args or {}).get("task")
        super().__init__(dataloader, save_dir, args, _callbacks)
        if task not in (None, self.args.task):
            raise PostoptError(f"this validator is for task '{self.args.task}'; pass task='{task}' for this model")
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
        recipe, config = self.recipe, override_input(self.recipe, self._explicit).input_config
        self._adapter = adapter = ModelAdapter(
            model, self.args.task, config.imgsz or self.args.imgsz, config.flip_idx or self.data.get("flip_idx")
        )
        if adapter.is_detr and "RTDETR" not in str(type(self).__mro__):
            raise PostoptError("an RT-DETR model needs its own validator: use register() and postprocess=")
        if self.args.single_cls and len(adapter.names) > 1:
            recipe = apply_single_cls(recipe)
        recipe = adapter.adapt_recipe(recipe, self._explicit, is_agnostic=self.args.agnostic_nms)
        adapter.warn_about_built_in_nms(recipe)
        self._compile_plans(recipe)
        if self.args.mode == "val":
            adapter.validate_precision(self._explicit.get("quantize"))
        if not self.training:
            warn_about_void_guarantee(self.recipe, self._explicit)
            warn_about_other_weights(self.recipe, model, self.args.model, self.args.data, self.args.split)
        self._matches: list[dict[str, np.ndarray]] = []
        self._counts = np.zeros((3, max(len(adapter.names), self.data["nc"])))  # the fields of `ClassCounts`
        if recipe.has_fixed_input:
            self._runner = MultiViewRunner(adapter, recipe.resolve_views())
            # A training needs the device's memory, and the output of a graph does not flag withheld boxes.
            needs_host = self.training or not self._differ_only_in_thresholds or bool(recipe.image_conf)
            self._device_backend = None if needs_host else DeviceBackend(adapter, recipe, self._val_plan)
            if not self.training:  # this backend exists for this validation only, and its own pass would be wasted
                model.forward = lambda *_, **__: self._run_views()

    def _compile_plans(self, recipe: Recipe) -> None:
        """Compile one plan for mAP, and one for what predict would report."""
        args, conf, is_fixed = self.args, self._explicit.get("conf"), recipe.has_fixed_input
        spec = self._adapter.create_model_spec(recipe, clips_boxes=is_fixed)
        max_det = args.max_det if "max_det" in self._explicit or recipe.max_det is None else None
        classes = None if args.classes is None else tuple(np.atleast_1d(args.classes).tolist())
        if is_fixed or self._adapter.is_detr:
            val_classes = classes
        else:  # older releases apply `classes` to the labels only
            val_classes = None if IS_LEGACY or (args.single_cls and self.nc == 1) else classes
        if classes is None and not args.single_cls and self.data["nc"] < len(self._adapter.names):
            classes = tuple(range(self.data["nc"]))  # boxes of classes that the data lacks are no false positives
        compile_mode = partial(compile_recipe, recipe, spec, max_det=max_det)
        self._val_plan = compile_mode(Mode.VAL, conf=conf if is_fixed else args.conf, classes=val_classes)
        self._predict_plan = compile_mode(Mode.PREDICT, conf=conf, classes=classes)
        self._differ_only_in_thresholds = recipe.input_config.multi_label is not None and classes == val_classes

    def preprocess(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch = super().preprocess(batch)
        self._transforms = get_batch_transforms(batch)
        if self.recipe.has_fixed_input:
            self._images = read_originals(batch["im_file"], self.dataloader.dataset)
        return batch

    def _run_views(self) -> list[ForwardOutput]:
        return self._runner.run(self._images, self._val_plan.candidate_filter.min_score, self._device_backend)

    def postprocess(self, preds: Any) -> list[Prediction]:
        recipe, candidate_filter = self.recipe, self._val_plan.candidate_filter
        if recipe.has_fixed_input:
            self._outputs = self._run_views() if self.training else preds
        else:
            self._outputs = wrap_raw_output(self._adapter, preds, self._transforms, candidate_filter.min_score)
        is_exact = recipe.reproduces_ultralytics
        if (detections := collect_detections(self._outputs, self._val_plan)) is None:
            self._candidates = decode_outputs(self._outputs, candidate_filter, keeps_input_boxes=is_exact)
            detections = run_plan(self._val_plan, self._candidates)
        self._detections = detections
        return self._to_predictions(detections)

    def _to_predictions(self, detections: Detections) -> list[Prediction]:
        """Return each image's detections on the batch's input, with one transfer per field."""
        images = [(detections.select_image(image), transform) for image, transform in enumerate(self._transforms)]
        arrays, counts = [_map_to_input(*image) for image in images], np.diff(detections.offsets).tolist()
        columns = {
            key: torch.from_numpy(np.concatenate([fields[key] for fields in arrays], dtype=np.float32))
            .to(self.device)
            .split(counts)
            for key in arrays[0]
        }
        predictions = [dict(zip(columns, tensors, strict=True)) for tensors in zip(*columns.values(), strict=True)]
        if self.args.task == "segment":
            for prediction, (image_detections, transform) in zip(predictions, images, strict=True):
                decode = partial(self.process, shape=transform.input_shape)
                prediction["masks"] = compute_masks(image_detections, self._outputs, transform, decode)
        return predictions

    def _process_batch(self, preds: Prediction, batch: dict[str, Any]) -> dict[str, np.ndarray]:
        stats = super()._process_batch(preds, batch)
        if self.training:
            return stats
        targets = stats["target_cls_p"] if "target_cls_p" in stats else batch["cls"].cpu().numpy()
        outcomes = stats[_MATCH_KEYS.get(self.args.task, "tp")][:, 0]  # -1 for a detection that is ignored
        self._matches.append({"classes": preds["cls"].cpu().numpy(), "outcomes": outcomes, "targets": targets})
        return stats

    def update_metrics(self, preds: Sequence[Prediction], batch: dict[str, Any]) -> None:
        self._matches = []
        super().update_metrics(preds, batch)
        if self.training:
            return
        detections = self._detections
        if not self._differ_only_in_thresholds:
            self._matches, detections = [], run_plan(self._predict_plan, self._candidates)
        if len(self._matches) != len(preds) or self._rules.match_iou != self.iouv[0]:
            detections = detections.filter(apply_thresholds(self._predict_plan.score_thresholds, detections))
            self._match_again(detections, batch)
        classes, outcomes, targets = (
            np.concatenate([matches[key] for matches in self._matches]) for key in ("classes", "outcomes", "targets")
        )
        is_counted = apply_thresholds(self._predict_plan.score_thresholds, detections) & (outcomes >= 0)
        for totals, class_ids in zip(
            self._counts, (classes[is_counted & (outcomes > 0)], classes[is_counted], targets), strict=True
        ):
            totals += np.bincount(class_ids.astype(np.int64), minlength=len(totals))

    def _match_again(self, detections: Detections, batch: dict[str, Any]) -> None:
        """Replace `_matches` with those of `detections`, at the `match_iou` of the recipe's study."""
        self._matches = []
        map_ious: torch.Tensor = self.iouv
        self.iouv: torch.Tensor = torch.full_like(map_ious, self._rules.match_iou)
        try:
            pairs = zip(self._to_predictions(detections), prepare_ground_truth(self, batch), strict=True)
            for prediction, ground_truth in pairs:
                self._process_batch(self._prepare_pred(prediction), ground_truth)
        finally:
            self.iouv = map_ious

    def gather_stats(self) -> None:
        super().gather_stats()
        if RANK >= 0 and not self.training:
            counts_by_rank: list[Any] = [None] * distributed.get_world_size()
            distributed.all_gather_object(counts_by_rank, self._counts)
            self._counts = np.sum(counts_by_rank, axis=0)

    def print_results(self) -> None:
        super().print_results()
        if self.training:
            return
        counts, names = ClassCounts(*self._counts[:, None]), self.metrics.names
        columns, scope = counts.compute_class_metrics(), ""
        is_counted = np.ones(self._counts.shape[1], np.bool_)
        if self._rules.classes is not None and not self.args.single_cls:
            is_counted = np.isin(np.arange(len(is_counted)), self._rules.classes)
            scope += f", classes={self._rules.classes}"
        if self._rules.match_iou != DEFAULT_MATCH_IOU:
            scope += f", match_iou={self._rules.match_iou}"
        totals = ClassCounts(*(self._counts * is_counted)[:, None]).compute_metrics()
        self.metrics.at_thresholds = {name: float(totals[name][0]) for name in columns}
        self.metrics.classes_at_thresholds = rows = {
            class_id: {name: float(column[0, class_id]) for name, column in columns.items()}
            for class_id in np.flatnonzero(counts.ground_truth[0]).tolist()
        }
        LOGGER.info(f"At the recipe's thresholds{scope}: {_SUMMARY_FORMAT.format(**self.metrics.at_thresholds)}")
        for class_id, row in rows.items() if self.args.verbose and len(names) > 1 else ():
            LOGGER.info(f"{names[class_id]:>26}: {_SUMMARY_FORMAT.format(**row)}")
