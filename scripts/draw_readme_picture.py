"""Draw docs/images/before-after.png: Ultralytics' NMS and the example study's recipe on a test scene of the demo.

The scene is not the best case: of those whose error reduction is at the upper quartile, it has the fewest errors.
"""

import tempfile
from pathlib import Path

import numpy as np

from yolo_postopt import Recipe
from yolo_postopt.demo.run import SCENE_COUNTS, WEIGHTS
from yolo_postopt.demo.scenes import write_dataset
from yolo_postopt.evaluation.error_analysis import ErrorAnalysis
from yolo_postopt.integrations.ultralytics.data.images import read_display_image
from yolo_postopt.recipe.views import View
from yolo_postopt.report.drawing import Panel, draw_panels
from yolo_postopt.report.overlays import create_error_overlays, format_role_counts
from yolo_postopt.sources.model import ModelSource
from yolo_postopt.study.config import TuningConfig

ROOT = Path(__file__).resolve().parents[1]
OUTPUT_PATH = ROOT / "docs" / "images" / "before-after.png"


def select_scene(baseline_errors: ErrorAnalysis, tuned_errors: ErrorAnalysis) -> int:
    tuned_counts = tuned_errors.count_by_image()
    reductions = baseline_errors.count_by_image() - tuned_counts
    quartile_scenes = np.flatnonzero(reductions == np.quantile(reductions, 0.75, method="nearest"))
    return int(quartile_scenes[tuned_counts[quartile_scenes].argmin()])


def main() -> None:
    recipe = Recipe.load(ROOT / "mlruns_example" / "demo" / "recipe.yaml")
    with tempfile.TemporaryDirectory() as directory:
        data = write_dataset(Path(directory), SCENE_COUNTS)
        source = ModelSource.load([WEIGHTS], data, config=TuningConfig(split="test"), arguments={})
        capture = source.model_split.capture_views([View(), View(pad=recipe.input_config.pad)])
        baseline_errors = ErrorAnalysis.from_recipe(Recipe.load("nms"), capture, (0,))
        tuned_errors = ErrorAnalysis.from_recipe(recipe, capture, (1,))
        scene_index = select_scene(baseline_errors, tuned_errors)
        image = read_display_image(capture.files[scene_index])
    assert image is not None
    panels = []
    for title, errors in (("Stock NMS", baseline_errors), ("Tuned recipe, same model", tuned_errors)):
        overlays = create_error_overlays(errors, scene_index)
        panels.append(Panel(title, format_role_counts(overlays), overlays))
    OUTPUT_PATH.parent.mkdir(parents=True, exist_ok=True)
    draw_panels(image, panels).save(OUTPUT_PATH, optimize=True)
    print(f"Wrote {OUTPUT_PATH}")


if __name__ == "__main__":
    main()
