"""The search space of views: what a study captures, and the recipes that use it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.recipe.views import CanvasView, View
from yolo_postopt.steps.base import Step
from yolo_postopt.steps.nms import Nms
from yolo_postopt.structures.model_spec import DEFAULT_CONF, DEFAULT_IOU
from yolo_postopt.study.capture_provider import InferenceConfig, SplitRole
from yolo_postopt.study.spaces.step_space import Point


@dataclass(frozen=True)
class ViewSearchSpace:
    """The views of one or several models. A view index is an index into `views`.

    Attributes:
        template: A recipe without steps, with what all recipes of the study share.
        views: All that are captured. The first is the baseline's.
        eligible_view_indices: The views that a tuned recipe may use.
        max_passes: The maximum number of views that are selected for a recipe.
        uses_each_model_once: Whether a recipe may have only one view per model.
        baseline_has_max_det: Whether `template.max_det` applies to the baseline too.
        has_masks: Whether masks are scored, not boxes.
        forward_milliseconds: By view index, the time of its forward pass; measured only if `max_passes` is above 1.
    """

    template: Recipe
    _: KW_ONLY
    views: tuple[View, ...] = (View(),)
    eligible_view_indices: tuple[int, ...] = BASELINE_VIEW_INDICES
    max_passes: int = 1
    uses_each_model_once: bool = False
    baseline_has_max_det: bool = True
    has_masks: bool = False
    forward_milliseconds: Mapping[int, float] = field(default_factory=dict)

    @property
    def fixed_view_indices(self) -> tuple[int, ...] | None:
        """The views of every recipe, if there is no choice."""
        return self.eligible_view_indices if len(self.eligible_view_indices) == 1 else None

    def is_allowed(self, view_indices: tuple[int, ...]) -> bool:
        return set(view_indices) <= set(self.eligible_view_indices) and self.fixed_view_indices in (None, view_indices)

    def get_member(self, view_index: int) -> str:
        """Return the name of the view's model: `1` for the main model, then `2` and so on."""
        models = list(dict.fromkeys(view.model for view in self.views))
        return str(models.index(self.views[view_index].model) + 1)

    def get_display_name(self, view_index: int) -> str:
        changes = self.views[view_index].model_dump(exclude_defaults=True)
        if "model" in changes:
            changes["model"] = Path(changes["model"]).name
        return " ".join(f"{key}={value}" for key, value in changes.items()) or "plain"

    def create_inference_config(
        self, view_indices: Sequence[int] | None = None, split: SplitRole = SplitRole.TUNING
    ) -> InferenceConfig:
        """Return what a `CaptureProvider` must run for these views, by default for all."""
        views = self.views
        if view_indices is not None:
            views = tuple(views[view_index] for view_index in view_indices)
        if not self.template.input_config.rect:
            views = tuple(map(CanvasView.from_view, views))
        return InferenceConfig(views=views, split=split)

    def list_extensions(self, view_indices: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return every way to add one view to `view_indices`."""
        additions = [view_index for view_index in self.eligible_view_indices if view_index not in view_indices]
        if self.uses_each_model_once:
            used_members = set(map(self.get_member, view_indices))
            additions = [view_index for view_index in additions if self.get_member(view_index) not in used_members]
        return [(*view_indices, view_index) for view_index in additions]

    def find_unpadded_views(self, view_indices: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return the same views without padding, or None if those were not captured."""
        captured = [vars(view) for view in self.views]
        unpadded = [captured[view_index] | {"pad": None} for view_index in view_indices]
        if not all(view in captured for view in unpadded):
            return None
        return tuple(map(captured.index, unpadded))

    def get_weights(self, recipe: Recipe, view_indices: tuple[int, ...]) -> dict[str, float]:
        """Return the `weights` from which `create_recipe` made `recipe`."""
        return {
            self.get_member(view_index): view.weight
            for view_index, view in zip(view_indices, recipe.views, strict=False)
        }

    def create_recipe(
        self, steps: Sequence[Step], view_indices: tuple[int, ...], weights: Mapping[str, float]
    ) -> Recipe:
        """Return a trial's recipe. `weights` are by member."""
        views = [
            self.views[view_index].model_copy(update={"weight": weights.get(self.get_member(view_index), 1.0)})
            for view_index in view_indices
        ]
        input_changes: dict[str, object] = {"multi_label": True}
        if len(views) == 1 and not views[0].model_dump(exclude_defaults=True, exclude={"pad"}):
            # A single view that at most pads the image is written as `input.pad`.
            input_changes["pad"] = views[0].pad or 0
            views = []
        input_config = self.template.input and self.template.input.model_copy(update=input_changes)
        return self.template.replace(steps=steps, views=views, input=input_config)

    def create_baseline(self) -> Recipe:
        """Return what the user runs without a study. It leaves `multi_label` to each mode, as Ultralytics does."""
        nms = Nms(iou=DEFAULT_IOU if self.template.input_config.predict_iou is None else "auto", stock=True)
        max_det = self.template.max_det if self.baseline_has_max_det else None
        baseline = self.template.replace(
            steps=[nms], trust=None, untuned_classes=(), conf=DEFAULT_CONF, image_conf=None, max_det=max_det
        )
        return baseline.replace_input(max_candidates=None) if baseline.input else baseline

    def get_baseline_parameters(self) -> Point:
        """Return the parameters that are recorded for the baseline's trial: those of Ultralytics' NMS in predict."""
        predict_iou = self.template.input_config.predict_iou
        return {"method": Nms.name, f"{Nms.name}.iou": DEFAULT_IOU if predict_iou is None else predict_iou}


class FileSearchSpace(ViewSearchSpace):
    """Files of results as views. Every recipe uses all of them, so that `apply` can take the same list."""

    @property
    def fixed_view_indices(self) -> tuple[int, ...]:
        return self.eligible_view_indices

    def get_member(self, view_index: int) -> str:
        return str(view_index + 1)

    def get_display_name(self, view_index: int) -> str:
        return f"file {view_index + 1}"

    def find_unpadded_views(self, view_indices: tuple[int, ...]) -> tuple[int, ...]:
        return view_indices

    def create_baseline(self) -> Recipe:
        """Return the first file unchanged: it has had its NMS."""
        excluded_views = [{"weight": 0}] * (len(self.views) - 1)
        views = [{}, *excluded_views] if excluded_views else []
        return super().create_baseline().replace(steps=(), views=views)
