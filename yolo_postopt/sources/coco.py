"""COCO-format results as the source of a capture."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.groups import ImageSignatures, find_groups
from yolo_postopt.evaluation.image_statistics import list_normalized_boxes
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.recipe.views import View
from yolo_postopt.sources import label_checks
from yolo_postopt.sources.base import CaptureSource, validate_name_limits, validate_split_size
from yolo_postopt.sources.coco_files import CocoFiles
from yolo_postopt.study.search.view_space import FileSearchSpace, ViewSearchSpace
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import compute_fingerprint, hash_file
from yolo_postopt.utils.shell import format_command


class CocoResultsSource(CaptureSource):
    """One or several files of results, with their labels."""

    def __init__(
        self, paths: Sequence[Path], labels: Path, groups: str | bool | None = None, max_det: int | None = None
    ) -> None:
        self._paths, self._labels, self._groups, self._max_det = paths, labels, groups, max_det
        self._capture = CocoFiles.read(paths, labels).capture
        self.names = self._capture.names
        validate_name_limits(self.names)
        self.identity = {"max_det": max_det} if max_det else {}
        self.identity |= {
            "model": compute_fingerprint(map(hash_file, paths)),
            "data": compute_fingerprint([hash_file(labels)]),
        }
        self.settings = {"predictions": ",".join(map(str, paths)), "labels": str(labels)}

    def load_capture(self) -> tuple[Capture, ViewSearchSpace]:
        capture, ground_truth, count = self._capture, self._capture.counted_ground_truth, len(self._paths)
        validate_split_size(len(capture), len(ground_truth), str(self._labels))
        for source, path in enumerate(self._paths):
            if not (capture.candidates.detections.view_index == source).any():
                raise PostoptError(f"{path} holds no results, so there is nothing to tune")
            label_checks.validate_box_format(capture, source, str(path))
            cause = f"Do its image_id values belong to {self._labels}, and is bbox in pixels of the original images?"
            label_checks.validate_image_pairing(capture, source, str(path), cause)
            label_checks.validate_class_pairing(capture, source, str(path))
        template = Recipe(steps=(), names=self.names, max_det=self._max_det)
        view_space = FileSearchSpace(template, (View(),) * count, tuple(range(count)), count)
        boxes = list_normalized_boxes(ground_truth, capture.candidates.image_sizes)
        signatures = ImageSignatures.from_ground_truth(capture.files, boxes, read_images=False)
        return replace(capture, groups=find_groups(self._groups, signatures)), view_space

    def format_next_command(self, recipe_path: Path) -> str:
        return format_command("yolo-postopt apply", **self.settings, postprocess=recipe_path, output="processed.json")
