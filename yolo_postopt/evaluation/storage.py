"""A capture on disk: one raw file per array, and `capture.json` with their shapes and checksums."""

import json
import mmap
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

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


def get_cache_root() -> Path:
    """Return the directory of all that this package caches."""
    return Path(os.environ.get("YOLO_POSTOPT_CACHE") or platformdirs.user_cache_dir("yolo-postopt"))


def _list_arrays(capture: Capture, first_row: int) -> dict[str, np.ndarray]:
    """Return the arrays of `capture` by file name, with its candidates numbered from `first_row`."""
    candidates = capture.candidates.detections
    arrays = {
        "image_sizes": capture.candidates.image_sizes,
        "candidate_counts": np.diff(candidates.offsets),
        "label_counts": np.diff(capture.ground_truth.offsets),
    }
    sections = {
        "candidates": renumber_rows(candidates, first_row).fields,
        "ground_truth": capture.ground_truth.fields,
        "protocol": capture.protocol.to_arrays(candidates),
    }
    for section, section_arrays in sections.items():
        arrays |= {f"{section}.{name}": array for name, array in section_arrays.items()}
    return arrays


def save_capture(batches: Iterable[Capture], directory: Path) -> None:
    """Write `batches` as one capture, with one in memory at a time. The directory appears atomically."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory.parent, prefix=TEMPORARY_PREFIX) as temporary_root:
        staging_directory = Path(temporary_root, "capture")
        staging_directory.mkdir()
        metadata = _write_arrays(batches, staging_directory, directory)
        text = json.dumps([metadata, _compute_checksum(metadata)])
        with name_path_in_errors(directory):
            (staging_directory / "capture.json").write_text(text, encoding="utf-8")
        _publish_capture(staging_directory, directory)


def _write_arrays(batches: Iterable[Capture], staging_directory: Path, directory: Path) -> dict[str, Any]:
    """Write the arrays of `batches` to `staging_directory`, and return the metadata. An error names `directory`."""
    files: list[str] = []
    layouts: dict[str, tuple[str, list[int]]] = {}
    checksums: dict[str, int] = {}
    first_row = 0
    for batch in batches:
        for name, array in _list_arrays(batch, first_row).items():
            content = array.tobytes()
            with name_path_in_errors(directory), (staging_directory / name).open("ab") as file:
                file.write(content)
            _, shape = layouts.setdefault(name, (array.dtype.name, [0, *array.shape[1:]]))
            shape[0] += len(array)
            checksums[name] = zlib.crc32(content, checksums.get(name, 0))
        files += batch.files
        first_row += len(batch.candidates.detections)
    return {
        "files": files,
        "arrays": layouts,
        "checksums": checksums,
        # These are the same for every batch.
        "model_spec": asdict(batch.model_spec),
        "protocol": type(batch.protocol).__name__,
        "ap_integration": batch.ap_integration,
        "label_fingerprint": batch.label_fingerprint,
        "view_count": batch.candidates.view_count,
        "nms_free_views": batch.candidates.nms_free_views,
    }


def _publish_capture(staging_directory: Path, directory: Path) -> None:
    """Rename `staging_directory` to `directory`. A damaged capture there is replaced, and a valid one is kept."""
    if load_capture(directory) is None:
        shutil.rmtree(directory, ignore_errors=True)
    try:
        staging_directory.rename(directory)
    except OSError:
        if load_capture(directory) is None:  # else another process has just written the same capture
            raise


def _compute_checksum(metadata: Any) -> int:
    return zlib.crc32(json.dumps([FORMAT_VERSION, metadata]).encode())


def _map_array(
    path: Path, *, dtype: str, shape: list[int], expected_checksum: int, memory_maps: list[mmap.mmap]
) -> np.ndarray:
    """Return the array in `path`, and append its memory map to `memory_maps`.

    Kernels index without bounds checks, so every byte is verified first.
    """
    with path.open("rb") as file:
        checksum = 0
        while block := file.read(_READ_BYTES):
            checksum = zlib.crc32(block, checksum)
        if checksum != expected_checksum or np.dtype(dtype).kind not in "bif":
            raise ValueError(f"{path} is damaged")
        if not shape[0]:
            return np.empty(shape, dtype)
        # Copy-on-write, because read-only arrays would have every kernel compiled a second time.
        memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    memory_maps.append(memory_map)
    return np.frombuffer(memory_map, dtype).reshape(shape)


def load_capture(directory: Path) -> Capture | None:
    """Return the memory-mapped capture, or None if it is missing or damaged."""
    memory_maps: list[mmap.mmap] = []
    try:
        metadata, checksum = json.loads((directory / "capture.json").read_text(encoding="utf-8"))
        if checksum != _compute_checksum(metadata):
            return None
        arrays = {
            name: _map_array(
                directory / name,
                dtype=dtype,
                shape=shape,
                expected_checksum=metadata["checksums"][name],
                memory_maps=memory_maps,
            )
            for name, (dtype, shape) in metadata["arrays"].items()
        }
    except (OSError, ValueError, TypeError):
        return None
    return _create_capture(metadata, arrays, memory_maps)


def _create_capture(metadata: dict[str, Any], arrays: dict[str, np.ndarray], memory_maps: list[mmap.mmap]) -> Capture:
    def get_section(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    detections = Detections(compute_offsets(arrays["candidate_counts"]), **get_section("candidates."))
    candidates = Candidates(
        detections,
        arrays["image_sizes"],
        view_count=metadata["view_count"],
        nms_free_views=tuple(metadata["nms_free_views"]),
    )
    spec_fields = metadata["model_spec"] | {"names": tuple(metadata["model_spec"]["names"])}
    return Capture(
        candidates=candidates,
        ground_truth=Detections(compute_offsets(arrays["label_counts"]), **get_section("ground_truth.")),
        model_spec=ModelSpec(**spec_fields),
        files=tuple(metadata["files"]),
        protocol=_PROTOCOL_TYPES[metadata["protocol"]].from_arrays(get_section("protocol.")),
        ap_integration=metadata["ap_integration"],
        label_fingerprint=metadata["label_fingerprint"],
        memory_maps=memory_maps,
    )
