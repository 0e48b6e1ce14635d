"""COCO-format results as the source of a study's capture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.groups import ImageSignatures, find_groups
from yolo_postopt.evaluation.image_statistics import list_normalized_boxes
from yolo_postopt.inference.deployment import Recipe
from yolo_postopt.sources import label_checks
from yolo_postopt.sources.base import CaptureSource, Provenance, validate_name_limits, validate_split_size
from yolo_postopt.sources.coco_files import CocoFiles
from yolo_postopt.study.capture_provider import InferenceConfig, ResultFilesDescription, SplitRole
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import compute_fingerprint, hash_file
from yolo_postopt.utils.shell import format_command


@dataclass(frozen=True, kw_only=True)
class CocoResultsSource(CaptureSource):
    """One or several files of results, with their labels. Each file is one view. Create it with `read`.

    Attributes:
        capture: The content of all files, without groups.
        groups: The value of `groups=`.
        max_det: The value of `max_det=`.
    """

    result_paths: Sequence[Path]
    labels_path: Path
    capture: Capture
    groups: str | bool | None
    max_det: int | None

    @classmethod
    def read(
        cls, result_paths: Sequence[Path], labels_path: Path, *, groups: str | bool | None, max_det: int | None
    ) -> Self:
        capture = CocoFiles.read(result_paths, labels_path).capture
        validate_name_limits(capture.names)
        return cls(result_paths=result_paths, labels_path=labels_path, capture=capture, groups=groups, max_det=max_det)

    @property
    def names(self) -> tuple[str, ...]:
        return self.capture.names

    @cached_property
    def identity(self) -> dict[str, Any]:
        arguments = {"max_det": self.max_det} if self.max_det else {}
        return {
            **arguments,
            "model": compute_fingerprint(map(hash_file, self.result_paths)),
            "data": compute_fingerprint([hash_file(self.labels_path)]),
        }

    def count_training_images(self) -> int:
        return 0

    def describe_detector(self) -> ResultFilesDescription:
        template = Recipe(steps=(), names=self.names, max_det=self.max_det)
        return ResultFilesDescription(template=template, file_count=len(self.result_paths))

    def validate_config(self, config: InferenceConfig) -> None:
        if config.split is not SplitRole.TUNING or len(config.views) != len(self.result_paths):
            raise PostoptError("files of results have one view each, and no holdout")

    def load_capture(self, config: InferenceConfig) -> Capture:
        self.validate_config(config)
        capture = self.capture
        ground_truth = capture.counted_ground_truth
        validate_split_size(len(capture), len(ground_truth), str(self.labels_path))
        for view_index, path in enumerate(self.result_paths):
            self._validate_results(view_index, str(path))
        boxes = list_normalized_boxes(ground_truth, capture.candidates.image_sizes)
        signatures = ImageSignatures.from_ground_truth(capture.files, boxes, read_images=False)
        return replace(capture, groups=find_groups(self.groups, signatures))

    def measure_forward_milliseconds(self, config: InferenceConfig) -> dict[int, float]:
        return {}

    def get_provenance(self) -> Provenance:
        return Provenance(settings=self._get_path_options())

    def format_next_command(self, recipe_path: Path) -> str:
        return format_command(
            "yolo-postopt apply", **self._get_path_options(), postprocess=recipe_path, output="processed.json"
        )

    def _get_path_options(self) -> dict[str, Any]:
        return {"predictions": ",".join(map(str, self.result_paths)), "labels": str(self.labels_path)}

    def _validate_results(self, view_index: int, file_name: str) -> None:
        """Raise `PostoptError` if one file is empty, or does not fit the labels."""
        capture = self.capture
        if not (capture.candidates.detections.view_index == view_index).any():
            raise PostoptError(f"{file_name} holds no results, so there is nothing to tune")
        label_checks.validate_box_format(capture, view_index, file_name)
        cause = f"Do its image_id values belong to {self.labels_path}, and is bbox in pixels of the original images?"
        label_checks.validate_image_pairing(capture, view_index, file_name, cause)
        label_checks.validate_class_pairing(capture, view_index, file_name)
