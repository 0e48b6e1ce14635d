"""Several forward passes: views, ensembles and tiles, compared with Ultralytics' augment, ensemble-boxes and SAHI.

python benchmarks/views.py [passes] [ensembles] [tiles]
"""

import sys
import tempfile
import time
from dataclasses import replace

import cv2
import numpy as np
from common import capture_dataset, format_mean_gain, generate_splits, locate_dataset, print_table, run_holdout_studies
from ensemble_boxes import weighted_boxes_fusion
from priors import exclude_from_prior
from ultralytics import YOLO

import yolo_postopt
from yolo_postopt import Detections, Recipe
from yolo_postopt.evaluation.capture import BASELINE_VIEW_INDICES, Capture
from yolo_postopt.evaluation.matching import Matches, is_set_at_match_iou, match_detections
from yolo_postopt.evaluation.metrics.average_precision import compute_map
from yolo_postopt.evaluation.protocols.overlaps import find_box_overlaps
from yolo_postopt.evaluation.protocols.tasks import BoxProtocol
from yolo_postopt.evaluation.resampling import ResamplingWeights
from yolo_postopt.inference.plan import Mode
from yolo_postopt.inference.postprocessor import run_plan
from yolo_postopt.ops.validation import validate_detections
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.model_spec import DEFAULT_MAX_DET

SPLIT_COUNT = 10
TRIAL_COUNT = 40
MULTI_PASS_DATASETS = ("NEU-DET", "BCCD")
BORDER_PIXELS = 3
TILE_SIZES = {"BCCD": 640, "NEU-DET": 200}
TILE_OVERLAP = 0.2
TILE_CONF = 0.05
MOSAIC_COUNT = 6
GRID_SIZE = 4
NMS_RECIPE = Recipe.load("nms")


def compute_map_percent(detections, capture):
    matches = Matches.merge([match_detections(capture.clip(detections), capture)])
    return 100 * compute_map(matches, ResamplingWeights.from_capture(capture))["map"][0]


def run_recipe(recipe, capture, view_indices, mode=Mode.VAL):
    """Return the unthresholded detections of `recipe`, whose views have these indices in the capture."""
    return run_plan(capture.compile(recipe, mode), capture.select_views(view_indices).candidates)


def count_false_negatives(recipe, capture, view_indices, min_precision):
    """Count at the lowest threshold that reaches `min_precision` in predict: at the image border, and elsewhere."""
    ground_truth = capture.ground_truth
    detections = run_recipe(recipe, capture, view_indices, Mode.PREDICT_CURVE)
    matches = Matches.merge([match_detections(detections, capture)])
    precisions = matches.is_true_positive.cumsum() / np.arange(1, len(matches) + 1)
    score_threshold = matches.scores[np.flatnonzero(precisions >= min_precision)[-1]]
    detections = detections.filter(detections.scores >= score_threshold)
    _, matched_bits = BoxProtocol().match_boxes(detections, ground_truth, find_box_overlaps(detections, ground_truth))
    is_false_negative = ~is_set_at_match_iou(matched_bits)
    image_sizes = capture.candidates.image_sizes[ground_truth.get_image_indices()]
    border_distances = np.hstack([ground_truth.boxes[:, :2], image_sizes - ground_truth.boxes[:, 2:]]).min(axis=1)
    is_at_border = border_distances <= BORDER_PIXELS
    return (is_false_negative & is_at_border).sum(), (is_false_negative & ~is_at_border).sum()


def measure_augment_gain(dataset_name):
    """Return the mAP that `augment=True` adds in Ultralytics' val, as the mean over the splits val and test."""
    weights, data, imgsz = locate_dataset(dataset_name)
    with tempfile.TemporaryDirectory() as directory:
        arguments = {"data": data, "imgsz": imgsz, "plots": False, "project": directory}
        baseline_map, augmented_map = (
            np.mean([YOLO(weights).val(split=split, augment=augment, **arguments).box.map for split in ("val", "test")])
            for augment in (False, True)
        )
    return augmented_map - baseline_map


def measure_passes():
    for dataset_name in MULTI_PASS_DATASETS:
        exclude_from_prior(dataset_name)
        capture, view_space = capture_dataset(dataset_name, passes=3)
        runs = run_holdout_studies(capture, view_space, SPLIT_COUNT, trials=TRIAL_COUNT)
        false_negative_counts = []
        time_ratios = []
        for outcome, holdout, baseline, _ in runs:
            false_negative_counts.append(
                count_false_negatives(NMS_RECIPE, holdout, BASELINE_VIEW_INDICES, baseline["precision"] - 1e-9)
                + count_false_negatives(outcome.recipe, holdout, outcome.view_indices, baseline["precision"])
            )
            forward_milliseconds = sum(
                view_space.forward_milliseconds[view_index] for view_index in outcome.view_indices
            )
            time_ratios.append(outcome.results.milliseconds.tuned / forward_milliseconds)
        mean_counts = np.mean(false_negative_counts, axis=0)
        print_table(
            f"{dataset_name}: passes=3",
            ["mAP gain", format_mean_gain(runs, "map")],
            ["augment=True over yolo val", f"{100 * measure_augment_gain(dataset_name):+.2f}"],
            [
                "false negatives at the border, and elsewhere",
                "{:.0f} and {:.0f} to {:.0f} and {:.0f}".format(*mean_counts),
            ],
            ["time of the steps over that of the forward passes", f"{np.mean(time_ratios):.1%}"],
        )


def fuse_with_ensemble_boxes(members, capture, iou_threshold):
    """Return `capture` with the fused detections of `members` as its candidates. The images must be square."""
    image_sizes = capture.candidates.image_sizes
    fused = []
    for image, image_side in enumerate(image_sizes[:, 0]):
        per_member = [member.select_image(image) for member in members]
        boxes, scores, classes = weighted_boxes_fusion(
            [detections.boxes / image_side for detections in per_member],
            [detections.scores for detections in per_member],
            [detections.classes for detections in per_member],
            iou_thr=iou_threshold,
        )
        fused.append(validate_detections(boxes * image_side, scores.clip(max=1), classes).select_top(DEFAULT_MAX_DET))
    return replace(capture, candidates=Candidates.from_detections(Detections.concatenate(fused), image_sizes))


def measure_ensembles():
    weights_names = ["neu-yolov8n.pt", "neu-yolo11n.pt", "neu-yolo26n.pt"]
    exclude_from_prior("NEU-DET")
    capture, view_space = capture_dataset("NEU-DET", weights_names=weights_names)
    holdouts = [holdout for _, holdout in generate_splits(capture, SPLIT_COUNT)]
    best_single_map = max(
        np.mean([compute_map_percent(run_recipe(NMS_RECIPE, holdout, (view_index,)), holdout) for holdout in holdouts])
        for view_index in (0, 1)
    )
    rows = []
    for model_count in (2, 3):
        subspace = replace(
            view_space, eligible_view_indices=view_space.eligible_view_indices[:model_count], max_passes=model_count
        )
        runs = run_holdout_studies(capture, subspace, SPLIT_COUNT, trials=TRIAL_COUNT)
        ensemble_map = 100 * np.mean([run.tuned["map"] for run in runs])
        rows.append([f"{model_count} models", f"{ensemble_map - best_single_map:+.2f}"])
    members = [run_recipe(NMS_RECIPE, capture, (view_index,)) for view_index in (0, 1)]
    for iou_threshold in (0.6, 0.7, 0.8):
        splits = generate_splits(fuse_with_ensemble_boxes(members, capture, iou_threshold), SPLIT_COUNT)
        fused_map = np.mean([compute_map_percent(holdout.candidates.detections, holdout) for _, holdout in splits])
        rows.append([f"ensemble-boxes, iou {iou_threshold}", f"{fused_map - best_single_map:+.2f}"])
    print_table("NEU-DET ensembles: mAP over the better of the first two models", *rows)


def create_mosaics(capture):
    """Return `MOSAIC_COUNT` grids of the capture's images, with their ground truth and their sizes."""
    width, height = capture.candidates.image_sizes[0]
    images = []
    ground_truth = []
    for grid in np.arange(MOSAIC_COUNT * GRID_SIZE**2).reshape(MOSAIC_COUNT, GRID_SIZE, GRID_SIZE):
        images.append(np.vstack([np.hstack([cv2.imread(capture.files[image]) for image in row]) for row in grid]))
        targets = capture.select_images(grid.ravel()).ground_truth
        grid_rows, grid_columns = np.divmod(targets.get_image_indices(), GRID_SIZE)
        offsets = np.tile(np.column_stack([grid_columns * width, grid_rows * height]), 2)
        ground_truth.append(validate_detections(targets.boxes + offsets, np.ones(len(targets)), targets.classes))
    image_sizes = np.full((MOSAIC_COUNT, 2), (width * GRID_SIZE, height * GRID_SIZE), np.float32)
    return images, Detections.concatenate(ground_truth), image_sizes


def compare_with_sahi(dataset_name, tile_size):
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    weights, _, imgsz = locate_dataset(dataset_name)
    capture = capture_dataset(dataset_name)[0]
    images, ground_truth, image_sizes = create_mosaics(capture)
    views = [{"tile": {"size": tile_size, "overlap": TILE_OVERLAP}}]
    recipe = Recipe(views=views, steps=[{"nms": {"iou": 0.5}}, "vote"])  # SAHI also merges at 0.5
    model = YOLO(weights)
    forward_seconds = []
    sahi_model = AutoDetectionModel.from_pretrained(
        "ultralytics", str(weights), confidence_threshold=TILE_CONF, image_size=imgsz
    )

    def predict_with_recipe(image):
        (result,) = model.predict(image, postprocess=recipe, imgsz=imgsz, conf=TILE_CONF, max_det=5000)
        forward_seconds.append(result.speed["inference"] / 1000)
        return validate_detections(result.boxes.xyxy, result.boxes.conf, result.boxes.cls)

    def predict_with_sahi(image):
        predictions = get_sliced_prediction(
            image[..., ::-1], sahi_model, tile_size, tile_size, TILE_OVERLAP, TILE_OVERLAP, verbose=0
        ).object_prediction_list
        return validate_detections(
            [prediction.bbox.to_xyxy() for prediction in predictions],
            [prediction.score.value for prediction in predictions],
            [prediction.category.id for prediction in predictions],
        )

    row = [dataset_name]
    for predict_image in (predict_with_recipe, predict_with_sahi):
        predict_image(images[0])  # warm-up
        start = time.perf_counter()
        detections = Detections.concatenate([predict_image(image) for image in images])
        seconds = time.perf_counter() - start
        candidates = Candidates.from_detections(detections, image_sizes)
        files = ("",) * len(images)
        mosaic_capture = Capture(
            candidates=candidates,
            ground_truth=ground_truth,
            model_spec=capture.model_spec,
            files=files,
            ap_integration=capture.ap_integration,
        )
        row.append(f"{compute_map_percent(detections, mosaic_capture):.1f}, {seconds:.1f}")
    return [*row, f"{sum(forward_seconds[1:]):.1f}"]


def measure_tiles():
    yolo_postopt.register()
    header = ["mAP, seconds", "tiles, nms, vote", "SAHI", "the recipe's forward passes, seconds"]
    rows = [compare_with_sahi(dataset_name, tile_size) for dataset_name, tile_size in TILE_SIZES.items()]
    print_table(f"Mosaics of {GRID_SIZE} x {GRID_SIZE} images", header, *rows)


MODES = {"passes": measure_passes, "ensembles": measure_ensembles, "tiles": measure_tiles}

if __name__ == "__main__":
    for mode in sys.argv[1:] or MODES:
        MODES[mode]()
