"""A capture on disk: one raw file per array, and `capture.json` with their shapes and checksums."""

import json
import mmap
import shutil
import tempfile
import zlib
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from yolo_postopt.evaluation.capture import Capture, renumber_rows
from yolo_postopt.evaluation.protocols.tasks import BoxProtocol, KeypointProtocol, MaskProtocol, PolygonProtocol
from yolo_postopt.structures.candidates import Candidates
from yolo_postopt.structures.detections import Detections, compute_offsets
from yolo_postopt.structures.model_spec import ModelSpec
from yolo_postopt.utils.files import name_path_in_errors

FORMAT_VERSION = 8
TEMPORARY_PREFIX = ".partial-capture-"
MARKER_FILES = ("capture.json", "label_counts")  # captures of every format have these
_PROTOCOL_TYPES = {
    protocol.__name__: protocol for protocol in (BoxProtocol, MaskProtocol, KeypointProtocol, PolygonProtocol)
}
_READ_BYTES = 2**20


def _list_arrays(capture: Capture, first_row: int) -> dict[str, np.ndarray]:
    candidates, ground_truth = capture.candidates.detections, capture.ground_truth
    sections = {
        "candidates": renumber_rows(candidates, first_row).fields,
        "ground_truth": ground_truth.fields,
        "protocol": capture.protocol.to_arrays(candidates),
    }
    return {
        "image_sizes": capture.candidates.image_sizes,
        "candidate_counts": np.diff(candidates.offsets),
        "label_counts": np.diff(ground_truth.offsets),
        **{f"{section}.{name}": array for section, arrays in sections.items() for name, array in arrays.items()},
    }


def save_capture(batches: Iterable[Capture], directory: Path) -> None:
    """Write `batches` as one capture, with one in memory at a time. The directory appears atomically."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent, prefix=TEMPORARY_PREFIX) as temporary_root:
        staging_directory = Path(temporary_root, "capture")
        staging_directory.mkdir()
        metadata: dict[str, Any] = {"files": [], "arrays": {}, "checksums": {}}
        first_row = 0
        for batch in batches:
            for name, array in _list_arrays(batch, first_row).items():
                content = array.tobytes()
                with name_path_in_errors(directory), (staging_directory / name).open("ab") as file:
                    file.write(content)
                metadata["arrays"].setdefault(name, (array.dtype.name, [0, *array.shape[1:]]))[1][0] += len(array)
                metadata["checksums"][name] = zlib.crc32(content, metadata["checksums"].get(name, 0))
            metadata["files"] += batch.files
            first_row += len(batch.candidates.detections)
        metadata |= {
            "model_spec": asdict(batch.model_spec),
            "protocol": type(batch.protocol).__name__,
            "ap_integration": batch.ap_integration,
            "label_fingerprint": batch.label_fingerprint,
            "view_count": batch.candidates.view_count,
            "nms_free_views": batch.candidates.nms_free_views,
        }
        with name_path_in_errors(directory):
            text = json.dumps([metadata, _compute_checksum(metadata)])
            (staging_directory / "capture.json").write_text(text, encoding="utf-8")
        if load_capture(directory) is None:
            shutil.rmtree(directory, ignore_errors=True)
        try:
            staging_directory.rename(directory)
        except OSError:
            if load_capture(directory) is None:  # else another process has just written the same capture
                raise


def _compute_checksum(metadata: Any) -> int:
    return zlib.crc32(json.dumps([FORMAT_VERSION, metadata]).encode())


def _map_array(path: Path, dtype: str, shape: list[int], expected_checksum: int, maps: list[mmap.mmap]) -> np.ndarray:
    """Kernels index without bounds checks, so every byte is verified first."""
    with path.open("rb") as file:
        checksum = 0
        while block := file.read(_READ_BYTES):
            checksum = zlib.crc32(block, checksum)
        if checksum != expected_checksum or np.dtype(dtype).kind not in "bif":
            raise ValueError(f"{path} is damaged")
        if not shape[0]:
            return np.empty(shape, dtype)
        # Copy-on-write, because read-only arrays would have every kernel compiled a second time.
        maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return np.frombuffer(maps[-1], dtype).reshape(shape)


def load_capture(directory: Path) -> Capture | None:
    """Return the memory-mapped capture, or None if it is missing or damaged."""
    memory_maps: list[mmap.mmap] = []
    try:
        metadata, checksum = json.loads((directory / "capture.json").read_text(encoding="utf-8"))
        if checksum != _compute_checksum(metadata):
            return None
        arrays = {
            name: _map_array(directory / name, dtype, shape, metadata["checksums"][name], memory_maps)
            for name, (dtype, shape) in metadata["arrays"].items()
        }
    except (OSError, ValueError, TypeError):
        return None

    def get_section(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    detections = Detections(compute_offsets(arrays["candidate_counts"]), **get_section("candidates."))
    return Capture(
        Candidates(detections, arrays["image_sizes"], metadata["view_count"], tuple(metadata["nms_free_views"])),
        Detections(compute_offsets(arrays["label_counts"]), **get_section("ground_truth.")),
        ModelSpec(**metadata["model_spec"] | {"names": tuple(metadata["model_spec"]["names"])}),
        tuple(metadata["files"]),
        _PROTOCOL_TYPES[metadata["protocol"]].from_arrays(get_section("protocol.")),
        metadata["ap_integration"],
        label_fingerprint=metadata["label_fingerprint"],
        memory_maps=memory_maps,
    )
