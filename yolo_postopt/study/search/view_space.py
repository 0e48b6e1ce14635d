"""The search space of views: what a study captures, and the recipes that use it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.recipe.views import View
from yolo_postopt.steps.base import Step
from yolo_postopt.steps.nms import Nms
from yolo_postopt.structures.model_spec import DEFAULT_CONF, DEFAULT_IOU, InputSpec
from yolo_postopt.utils.errors import PostoptError

_AUGMENTATIONS = (
    {"flip": "lr"}, {"flip": "ud"}, {"rotate": 180}, {"rotate": 90}, {"scale": 0.83, "flip": "lr"}, {"scale": 1.2},
    {"scale": 1.2, "flip": "lr"}, {"scale": 1.4, "flip": "ud"},
)  # fmt: skip


@dataclass(frozen=True)
class ViewSearchSpace:
    """The views of one or several models. A source is an index into `views`.

    Attributes:
        template: A recipe without steps, with what all recipes of the study share.
        eligible_view_indices: The sources that a recipe may use.
        max_passes: The maximum number of sources that are selected for a recipe.
        uses_each_model_once: Whether a recipe may have only one view per model.
        baseline_has_max_det: Whether `template.max_det` applies to the baseline too.
        has_masks: Whether masks are scored, not boxes.
        forward_milliseconds: By source, the time of its forward pass; measured only if `max_passes` is above 1.
    """

    template: Recipe
    views: tuple[View, ...] = (View(),)
    eligible_view_indices: tuple[int, ...] = BASELINE_VIEW_INDICES
    max_passes: int = 1
    uses_each_model_once: bool = False
    baseline_has_max_det: bool = True
    has_masks: bool = False
    forward_milliseconds: Mapping[int, float] = field(default_factory=dict)

    @classmethod
    def from_model(
        cls,
        template: Recipe,
        spec: InputSpec,
        members: Sequence[Path] = (),
        passes: int | None = None,
        pad: int | None = 0,
        *,
        can_flip: bool = True,
    ) -> "ViewSearchSpace":
        """Return the views for a main model with this input, and for further ensemble `members`.

        With `pad=None`, each model has a view without padding and one with half its stride.
        """
        can_pad = not spec.is_fixed and spec.resize_mode == "letterbox"
        paddings = [pad] if pad is not None else [0, spec.stride // 2] if can_pad else [0]
        augmentations = [
            changes
            for changes in (_AUGMENTATIONS if (passes or 1) > 1 else ())
            if not (spec.is_fixed and "scale" in changes) and (can_flip or "flip" not in changes)
        ]
        if members and passes is not None and passes <= len(members):
            raise PostoptError(f"passes={passes} is too few for an ensemble of {len(members) + 1} models")
        eligible = []
        for model in [None, *map(str, members)]:
            eligible += [View(model=model, pad=padding or None) for padding in paddings]
            eligible += [View(model=model, pad=pad or None, **changes) for changes in augmentations]
        views = tuple(dict.fromkeys([View(), *eligible]))
        return cls(template, views, tuple(map(views.index, eligible)), passes or len(members) + 1, passes is None)

    @property
    def fixed_view_indices(self) -> tuple[int, ...] | None:
        """The sources of every recipe, if there is no choice."""
        return self.eligible_view_indices if len(self.eligible_view_indices) == 1 else None

    def is_allowed(self, view_indices: tuple[int, ...]) -> bool:
        return set(view_indices) <= set(self.eligible_view_indices) and self.fixed_view_indices in (None, view_indices)

    def get_member(self, view_index: int) -> str:
        """Return the name of the source's model: `1` for the main model, then `2` and so on."""
        models = list(dict.fromkeys(view.model for view in self.views))
        return str(models.index(self.views[view_index].model) + 1)

    def get_display_name(self, view_index: int) -> str:
        changes = self.views[view_index].model_dump(exclude_defaults=True)
        if "model" in changes:
            changes["model"] = Path(changes["model"]).name
        return " ".join(f"{key}={value}" for key, value in changes.items()) or "plain"

    def list_extensions(self, view_indices: tuple[int, ...]) -> list[tuple[int, ...]]:
        """Return every way to add one source to `sources`."""
        used_members = {self.get_member(view_index) for view_index in view_indices} if self.uses_each_model_once else ()
        unused_view_indices = (
            view_index for view_index in self.eligible_view_indices if view_index not in view_indices
        )
        return [
            (*view_indices, view_index)
            for view_index in unused_view_indices
            if self.get_member(view_index) not in used_members
        ]

    def find_unpadded_views(self, view_indices: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return the same views without padding, or None if those were not captured."""
        captured = [vars(view) for view in self.views]
        unpadded = [captured[view_index] | {"pad": None} for view_index in view_indices]
        return tuple(map(captured.index, unpadded)) if all(view in captured for view in unpadded) else None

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
        config = self.template.input and self.template.input.model_copy(update={"multi_label": True})
        if len(views) == 1 and not views[0].model_dump(exclude_defaults=True, exclude={"pad"}):
            config, views = config and config.model_copy(update={"pad": views[0].pad or 0}), []
        return self.template.replace(steps=steps, views=views, input=config)

    def create_baseline(self) -> Recipe:
        """Return what the user runs without a study. It leaves `multi_label` to each mode, as Ultralytics does."""
        nms = Nms(iou=DEFAULT_IOU if self.template.input_config.predict_iou is None else "auto", stock=True)
        max_det = self.template.max_det if self.baseline_has_max_det else None
        baseline = self.template.replace(
            steps=[nms], trust=None, untuned_classes=(), conf=DEFAULT_CONF, image_conf=None, max_det=max_det
        )
        return baseline.replace_input(max_candidates=None) if baseline.input else baseline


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
        views = [{}, *[{"weight": 0}] * (len(self.views) - 1)] if len(self.views) > 1 else []
        return super().create_baseline().replace(steps=(), views=views)
