"""The description of an exported graph."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from yolo_postopt.inference.export_limits import select_candidate_limit
from yolo_postopt.inference.plan import Plan
from yolo_postopt.inference.preprocessing import create_view_transform, scale_input_spec
from yolo_postopt.recipe.schema import RecipeConfig
from yolo_postopt.recipe.views import CanvasView
from yolo_postopt.structures.image_transform import ImageTransform
from yolo_postopt.structures.model_spec import DEFAULT_CONF, InputSpec, OutputSpec

_MIN_REPORTED_SCORE = DEFAULT_CONF + 0.002  # still above it when a client rounds to 16 bits
_RAISED_SCORE_SLOPE = 0.01


@dataclass(frozen=True, kw_only=True)
class GraphSpec:
    """All that determines a graph besides its network.

    Attributes:
        recipe: The recipe, with the arguments of the export applied.
        predict_plan: The plan that predict runs for it.
        input_spec: The network's input. Its `imgsz` is the input shape of the graph.
        output_spec: The layout of the network's output.
        is_static: Whether the graph has no loop, and no shape that depends on a value.
        is_dynamic: Whether it accepts any batch size and input shape, as with Ultralytics' `dynamic=True`.
        passes_default_filter: Whether every reported box must pass a client's usual filter at `DEFAULT_CONF`.
    """

    recipe: RecipeConfig
    predict_plan: Plan
    input_spec: InputSpec
    output_spec: OutputSpec
    is_static: bool = False
    is_dynamic: bool = False
    passes_default_filter: bool = False

    @cached_property
    def plan(self) -> Plan:
        """The plan that the graph runs.

        It does not clip boxes, which needs the image's size. For a static graph, it limits the number of candidates.
        """
        plan = self.predict_plan
        candidate_filter = plan.candidate_filter
        if self.is_static and candidate_filter.max_count is None:
            candidate_filter = candidate_filter._replace(max_count=select_candidate_limit(plan.max_det))
        return replace(plan, candidate_filter=candidate_filter, clips_boxes=False)

    @cached_property
    def transforms(self) -> dict[int, ImageTransform]:
        """By view index, the transform from the graph's input to the view's input. A view of weight 0 is not run."""
        return {
            view_index: create_view_transform(view, scale_input_spec(view, self.input_spec))
            for view_index, view in enumerate(map(CanvasView.from_view, self.recipe.resolve_views()))
            if view.weight
        }

    @property
    def raises_scores(self) -> bool:
        """Whether the graph reports a score under `DEFAULT_CONF` as one just above it."""
        return self.passes_default_filter and bool(self.plan.score_thresholds.min() < DEFAULT_CONF)

    def convert_scores(self, scores: Any) -> Any:
        """Return the scores that the graph reports for the recipe's `scores`, which are an array or a tensor."""
        return raise_low_scores(scores) if self.raises_scores else scores

    @property
    def pads_input(self) -> bool:
        """Whether it accepts a smaller input but needs `imgsz`, so that it pads the input itself."""
        return self.is_dynamic and needs_fixed_shape(self.recipe, self.is_static, self.output_spec.is_nms_free)


def raise_low_scores(scores: Any) -> Any:
    """Return an array or a tensor of scores with those under `DEFAULT_CONF` just above it, in the same order."""
    return scores.clip(min=_MIN_REPORTED_SCORE + scores * _RAISED_SCORE_SLOPE)


def needs_fixed_shape(recipe: RecipeConfig, is_static: bool, is_nms_free: bool) -> bool:
    """Return whether a graph computes on one input shape only. An NMS-free head needs a fixed number of anchors."""
    return is_static or is_nms_free or bool(recipe.views) or not recipe.input_config.rect
