"""The `inspect` command."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from yolo_postopt.evaluation.protocols.tasks import BoxProtocol
from yolo_postopt.evaluation.tracing import Trace
from yolo_postopt.inference.decoding import decode_outputs
from yolo_postopt.inference.plan import Mode, Plan, compile_recipe
from yolo_postopt.integrations.ultralytics.versions import require_ultralytics
from yolo_postopt.options import InspectOptions
from yolo_postopt.recipe.counting import CountingRules
from yolo_postopt.report.console import format_threshold_range
from yolo_postopt.report.drawing import Panel, draw_panels
from yolo_postopt.report.overlays import create_error_overlays, create_neutral_overlays, format_role_counts
from yolo_postopt.report.writers import create_misses_row, write_misses
from yolo_postopt.sources.label_files import read_label_file
from yolo_postopt.structures.class_map import ClassMap
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike, create_output_directory, name_path_in_errors
from yolo_postopt.utils.logging import LOGGER
from yolo_postopt.utils.options import accept_options

with require_ultralytics():
    from yolo_postopt.integrations.ultralytics.data import images
    from yolo_postopt.integrations.ultralytics.model import loading, origin
    from yolo_postopt.integrations.ultralytics.model.adapter import ModelAdapter
    from yolo_postopt.integrations.ultralytics.model.runner import MultiViewRunner
    from yolo_postopt.integrations.ultralytics.probes.features import require_feature
    from yolo_postopt.integrations.ultralytics.upstream import get_box_protocol


@dataclass(frozen=True, kw_only=True)
class _Inspector:
    """A model with a recipe, which traces one image at a time."""

    adapter: ModelAdapter
    runner: MultiViewRunner
    plan: Plan
    names: tuple[str, ...]
    protocol: BoxProtocol

    @classmethod
    def load(cls, options: InspectOptions) -> Self:
        loaded_recipe = origin.load_recipe(options.postprocess)
        arguments = options.get_ultralytics_arguments()
        model = loading.load_model(options.model, options.task)
        require_feature("predict", model.task)
        adapter, recipe = loading.load_adapter_for_recipe(model, loaded_recipe.replace_conf(options.conf), arguments)
        spec = adapter.create_model_spec(recipe)
        names = spec.names or ()
        rules = CountingRules.from_recipes([loaded_recipe], options.match_iou, options.classes)
        classes = None if rules.classes is None else tuple(ClassMap(names).resolve_selection(rules.classes))
        plan = compile_recipe(recipe, spec, Mode.INSPECT, classes=classes, max_det=options.max_det)
        protocol = replace(get_box_protocol(adapter.output_spec.task), match_iou=rules.match_iou)
        runner = MultiViewRunner.from_views(adapter, recipe.resolve_views())
        origin.warn_about_other_weights(loaded_recipe, model, model.model_name)
        return cls(adapter=adapter, runner=runner, plan=plan, names=names, protocol=protocol)

    def inspect_image(self, file: Path, label_file: Path | None, output_path: Path) -> list[dict[str, str]] | None:
        """Save the image of the stages, and return the rows of `misses.csv`; None if `file` is no image."""
        image = images.read_display_image(file)
        if image is None:
            return None
        pixels = image if self.adapter.channels == 3 else images.read_model_input(file, self.adapter.channels)
        candidate_filter = self.plan.candidate_filter
        candidates = decode_outputs(self.runner.run([pixels], candidate_filter.min_score), candidate_filter)
        trace = Trace(self.plan, candidates, self.names, self.protocol)
        panels = _create_panels(trace, self.plan)
        summary = f"{file.name}: " + ", ".join(f"{stage.name} {len(stage.detections)}" for stage in trace.stages)
        rows = []
        if label_file:
            task = self.adapter.output_spec.task
            ground_truth = read_label_file(label_file, candidates.image_sizes[0], task, len(self.names))
            if self.plan.classes is not None:
                ground_truth = ground_truth.filter(np.isin(ground_truth.classes, self.plan.classes))
            errors, false_negatives = trace.analyze_errors(ground_truth)
            overlays = create_error_overlays(errors, 0)
            panels[-1] = replace(panels[-1], note=format_role_counts(overlays), overlays=overlays)
            rows = [create_misses_row(file.name, false_negative, self.names) for false_negative in false_negatives]
            summary += f" ({panels[-1].note})"
        with name_path_in_errors(output_path):
            draw_panels(image, panels, self.names).save(output_path, quality=90, subsampling=0)
        miss_lines = [f"  missed {row['class']} at {row['label']}: {row['explanation']}" for row in rows]
        LOGGER.info("\n".join([summary, *miss_lines]))
        return rows


@accept_options(InspectOptions)
def inspect(options: InspectOptions) -> Path:
    """Draw the candidates and each step's output for an image, and explain each missed object.

    Returns:
        The directory with one picture per image, and with `misses.csv` if there are labels.

    Raises:
        PostoptError: If an option, the recipe or a label file is invalid.
    """
    files = images.list_images(Path(options.source).expanduser())
    label_files = _find_label_files(files, options.labels)
    inspector = _Inspector.load(options)
    rows = []
    stem_counts = Counter(file.stem for file in files)
    with create_output_directory(options.project, options.name or "inspect", options.exist_ok) as directory:
        for file, label_file in zip(files, label_files, strict=True):
            stem = file.stem if stem_counts[file.stem] == 1 else file.name
            image_rows = inspector.inspect_image(file, label_file, directory / f"{stem}-steps.jpg")
            if image_rows is not None:
                rows += image_rows
            elif len(files) == 1:
                raise PostoptError(f"'{file}' cannot be read as an image")
            else:
                LOGGER.warning(f"'{file}' cannot be read as an image, and is left out")
        if any(label_files):
            write_misses(directory / "misses.csv", rows)
    if causes := Counter(row["cause"] for row in rows).most_common():
        LOGGER.info("Misses by cause: " + ", ".join(f"{cause} {count}" for cause, count in causes))
    elif not any(label_files):
        LOGGER.info("No labels were found, so no misses are explained; labels= names their directory.")
    LOGGER.info(f"Saved to {directory}")
    return directory


def _find_label_files(files: Sequence[Path], labels: PathLike | None) -> list[Path | None]:
    location = Path(labels or "").expanduser()
    if labels is None:
        paths = images.list_label_paths(files)
    elif location.is_dir():
        paths = [location / f"{file.stem}.txt" for file in files]
    elif location.is_file() and len(files) == 1:
        paths = [location]
    else:
        raise PostoptError(f"labels '{labels}' must be a directory of label files, or one file for one image")
    return [path if path.is_file() else None for path in paths]


def _create_panels(trace: Trace, plan: Plan) -> list[Panel]:
    last_title = f"After conf {format_threshold_range(plan.score_thresholds.tolist())}"
    titles = ["Raw candidates", *(f"After {stage.name}" for stage in trace.stages[1:-1]), last_title]
    return [
        Panel(title, f"{len(stage.detections)} boxes", create_neutral_overlays(stage.detections))
        for title, stage in zip(titles, trace.stages, strict=True)
    ]
