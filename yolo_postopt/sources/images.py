"""Images and videos without labels as the input of `check`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image

from yolo_postopt.checks.drift import label_selection
from yolo_postopt.checks.drift.detection import (
    DRIFT,
    IMAGE_COUNT_KEY,
    Comparison,
    compare_summaries,
    read_reference,
    summarize_values,
)
from yolo_postopt.checks.drift.frozen_frames import count_frozen_frames, sample_pixels
from yolo_postopt.checks.drift.results import DriftResult, DriftStatistic, ImageToLabel
from yolo_postopt.checks.drift.unlabeled_groups import create_thumbnail, group_unlabeled_images
from yolo_postopt.evaluation.image_statistics import (
    NO_PIXEL_VALUES,
    compute_image_values,
    get_pixel_side,
    measure_pixels,
)
from yolo_postopt.inference.decoding import decode_outputs
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.inference.plan import Mode, compile_recipe
from yolo_postopt.inference.postprocessor import apply_thresholds, run_plan
from yolo_postopt.integrations.ultralytics.data.frames import Frame, FrameSource
from yolo_postopt.integrations.ultralytics.model import loading
from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner
from yolo_postopt.recipe.reference_statistics import ReferenceStatistics
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.structures.detections import Detections
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike
from yolo_postopt.utils.logging import create_progress_bar

_DECIMALS = 4


@dataclass(frozen=True)
class Observation:
    """What is kept of one image. `detections` include the boxes just below the thresholds."""

    file: str
    frame: int | None
    size: tuple[int, int]
    detections: Detections
    pixel_values: np.ndarray
    thumbnail: np.ndarray
    pixel_sample: np.ndarray


class ImageObserver:
    """A model with a recipe, which reduces one image at a time to an `Observation`."""

    def __init__(self, model: Any, recipe: Recipe, arguments: Mapping[str, Any]) -> None:
        self._pixel_side, arguments = get_pixel_side(recipe), dict(arguments)
        selection = arguments.pop("classes", None)
        model = loading.load_model(model, arguments.get("task"))
        adapter, recipe = loading.load_adapter_for_recipe(model, recipe, arguments)
        spec = adapter.create_model_spec(recipe)
        self.names, self.channel_count = spec.names or (), adapter.channels
        classes = None if selection is None else tuple(ClassMap(self.names).resolve_selection(selection))
        self.score_thresholds = compile_recipe(recipe, spec, Mode.PREDICT).score_thresholds
        min_scores = tuple((self.score_thresholds / DRIFT.uncertain_score_ratio).tolist())
        self._plan = compile_recipe(
            recipe, spec, Mode.PREDICT, conf=min_scores, classes=classes, max_det=arguments.get("max_det")
        )
        self._runner = MultiViewRunner(adapter, recipe.resolve_views())

    def observe_frame(self, frame: Frame) -> Observation:
        pixels, candidate_filter = frame.pixels, self._plan.candidate_filter
        candidates = decode_outputs(self._runner.run([pixels], candidate_filter.min_score), candidate_filter)
        output = run_plan(self._plan, candidates)
        detections = output.drop(*output.fields.keys() - {"boxes", "scores", "classes", "is_withheld"})
        image = Image.fromarray(pixels[..., ::-1] if pixels.shape[2] == 3 else pixels[..., 0]).convert("L")
        pixel_values = measure_pixels(image, self._pixel_side) if self._pixel_side else NO_PIXEL_VALUES
        return Observation(
            str(frame.file),
            frame.number,
            image.size,
            detections,
            pixel_values,
            create_thumbnail(image),
            sample_pixels(image),
        )


def check_source(model: Any, recipe: Recipe, source: PathLike, arguments: Mapping[str, Any]) -> DriftResult:
    """Run `recipe` on `source` as predict does, and compare its output with the recipe's `origin.output`.

    Args:
        model: A path or an Ultralytics model.
        recipe: A tuned recipe.
        source: A directory, a glob pattern, an image or a video.
        arguments: The arguments that are forwarded to Ultralytics.

    Raises:
        PostoptError: If the recipe has no reference or does not fit the model, or `source` has too few images.
    """
    if recipe.origin is None or (reference := recipe.origin.output) is None:
        raise PostoptError(
            "this recipe has no origin.output to compare source= with; tune again, or check it on labels with data="
        )
    frame_source = FrameSource(source, DRIFT.max_images)
    observer = ImageObserver(model, recipe, arguments)
    frames = islice(frame_source.generate_frames(observer.channel_count), DRIFT.max_images)
    with create_progress_bar("Checking", frames, -(-frame_source.total_count // frame_source.stride)) as progress_bar:
        observations = list(map(observer.observe_frame, progress_bar))

    notes, unreadable_files = [], frame_source.unreadable_files
    if unreadable_files:
        remainder = f" and {len(unreadable_files) - 1:,} more files" if unreadable_files[1:] else ""
        notes.append(f"'{unreadable_files[0]}'{remainder} cannot be read as an image or a video.")
    if len(observations) < DRIFT.min_images:
        cause = (
            f"check needs at least {DRIFT.min_images} images or frames, and source '{source}' has {len(observations)}."
        )
        raise PostoptError(" ".join([cause, *notes]))
    if frame_source.stride > 1:
        notes.append(f"One in {frame_source.stride} of the {frame_source.total_count:,} images was checked.")
    elif len(observations) == DRIFT.max_images > frame_source.total_count:
        notes.append(f"A video does not state its length, so only the first {DRIFT.max_images:,} frames were checked.")
    result = check_observations(observations, reference, observer.names, observer.score_thresholds)
    return result.model_copy(update={"notes": notes + result.notes})


def check_observations(
    observations: Sequence[Observation],
    reference: ReferenceStatistics,
    names: Sequence[str],
    score_thresholds: np.ndarray,
) -> DriftResult:
    """Compare `observations` with `reference`. `score_thresholds` is the recipe's class table."""
    detections = Detections.concatenate([observation.detections for observation in observations])
    image_sizes = np.array([observation.size for observation in observations], np.float32)
    groups = group_unlabeled_images(
        [item.file if item.frame is None else f"{item.file}/{item.frame}" for item in observations],
        np.stack([observation.thumbnail for observation in observations]),
        detections,
        image_sizes,
    )
    recorded = read_reference(reference, names)
    values = compute_image_values(
        detections.filter(apply_thresholds(score_thresholds, detections)),
        image_sizes,
        np.stack([observation.pixel_values for observation in observations]),
        {key.class_id for key in recorded if key.class_id is not None},
    )
    is_frame = np.array([observation.frame is not None for observation in observations])
    is_sequence = bool(is_frame.any() or np.mean(groups[1:] == groups[:-1]) >= DRIFT.min_sequence_fraction)
    measured = summarize_values(values, groups, is_sequence=is_sequence)
    comparisons = compare_summaries(recorded, measured)
    if not recorded:
        raise PostoptError("origin.output has no statistic that this release knows; tune again")
    rankings = [
        label_selection.rank_atypical_images(values, recorded, comparisons, names),
        label_selection.rank_uncertain_images(detections, score_thresholds),
    ]
    failures = [_format_failure(comparison, names) for comparison in comparisons if comparison.has_drifted]
    frozen_count = count_frozen_frames([observation.pixel_sample for observation in observations])
    if frozen_count > DRIFT.max_frozen_fraction * len(observations):
        failures.insert(
            0, f"{frozen_count:,} of the {len(observations):,} images show one frame: is the camera frozen?"
        )
    return DriftResult(
        image_count=len(observations),
        failures=failures,
        undecided=_list_missing_evidence(measured[IMAGE_COUNT_KEY][2], reference),
        notes=_describe_evidence(len(observations), measured[IMAGE_COUNT_KEY][2], reference),
        statistics=[_create_statistic(comparison, names) for comparison in comparisons],
        images_to_label=[
            ImageToLabel(file=observations[image].file, frame=observations[image].frame, reason=reason)
            for image, reason in label_selection.select_images_to_label(rankings, groups, is_frame).items()
        ],
    )


def _create_statistic(comparison: Comparison, names: Sequence[str]) -> DriftStatistic:
    (metric, class_id), reference, value, has_drifted = comparison
    return DriftStatistic(
        metric=metric,
        class_name=None if class_id is None else names[class_id],
        reference=round(reference, _DECIMALS),
        value=round(value, _DECIMALS),
        passed=not has_drifted,
    )


def _format_failure(comparison: Comparison, names: Sequence[str]) -> str:
    key, reference, value, _ = comparison
    direction = "rose" if value > reference else "fell"
    return f"{key.format(names)} {direction} from {reference:.3g} on the tuning images to {value:.3g}."


def _count_independent_images(effective_count: int, reference: ReferenceStatistics) -> dict[str, int]:
    return {"new": effective_count, "tuning": max((count for _, _, count in reference.overall.values()), default=0)}


def _list_missing_evidence(effective_count: int, reference: ReferenceStatistics) -> list[str]:
    return [
        f"The {role} images count as {count} independent ones, and a check needs {DRIFT.min_images}."
        for role, count in _count_independent_images(effective_count, reference).items()
        if count < DRIFT.min_images
    ]


def _describe_evidence(image_count: int, effective_count: int, reference: ReferenceStatistics) -> list[str]:
    notes = []
    if effective_count < 0.9 * image_count:
        notes.append(
            f"Some of the {image_count:,} images are copies or consecutive frames, so they count as "
            f"{effective_count:,} independent ones."
        )
    for role, count in _count_independent_images(effective_count, reference).items():
        if DRIFT.min_images <= count < DRIFT.min_informative_images:
            notes.append(f"The {role} images count as only {count}, so only a large change can fail this check.")
    return notes
