"""Capturing a split in shards on a Ray cluster. Workers read the images at the same paths as the driver."""

import copy
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from ultralytics.engine.model import Model

from yolo_postopt.evaluation.capture import Capture
from yolo_postopt.evaluation.storage import load_capture, save_capture
from yolo_postopt.integrations.ray import RayCluster
from yolo_postopt.integrations.ultralytics.data.capturing import capture_split
from yolo_postopt.integrations.ultralytics.data.split import Split
from yolo_postopt.integrations.ultralytics.model.loading import load_adapter
from yolo_postopt.recipe.views import View
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.logging import create_progress_bar

_MIN_SHARD_SIZE = 16
_MAX_SHARD_COUNT = 400
_worker_splits: dict[str, Split] = {}  # by job key; only the last one is kept


class _Job(NamedTuple):
    """What a worker needs to load the split. Jobs with the same `key` have the same split."""

    key: str
    model: Model
    data: dict[str, Any]
    split_name: str
    arguments: Mapping[str, Any]
    views: Sequence[View]
    max_det: int | None


def _capture_shard(job: _Job, images: range) -> Capture:
    if job.key not in _worker_splits:
        _worker_splits.clear()
        adapter = load_adapter(job.model, job.arguments, job.data.get("flip_idx"))
        adapter.reserve_detections(job.max_det)
        _worker_splits[job.key] = Split.load(
            model=job.model, adapter=adapter, data=job.data, name=job.split_name, arguments=job.arguments
        )
    return Capture.concatenate(list(capture_split(_worker_splits[job.key], job.views, images)))


def select_worker_device(driver_device: torch.device, *, is_half: bool, has_gpu: bool) -> torch.device:
    """Return a GPU if the driver uses one and the cluster has any. Ray gives each worker its own as number 0."""
    if driver_device.type == "cuda" and has_gpu:
        return torch.device("cuda:0")
    if is_half and driver_device.type != "cpu":
        raise PostoptError("quantize=16 needs a GPU, but the Ray cluster has none")
    return torch.device("cpu")


def _copy_for_workers(model: Model) -> Model:
    """Return `model` without the attributes that are large or cannot be pickled."""
    model = copy.copy(model)
    model.callbacks = {}
    for name in ("ckpt", "predictor", "trainer", "metrics"):
        setattr(model, name, None)
    return model


def capture_on_cluster(address: str, split: Split, views: Sequence[View], shard_directory: Path) -> Iterator[Capture]:
    """Yield the capture in shards. Each is saved to `shard_directory` on arrival, so that a new driver resumes."""
    cluster = RayCluster.connect(address)
    images = range(len(split.files))
    shard_size = max(_MIN_SHARD_SIZE, len(images) // _MAX_SHARD_COUNT)
    shards = {shard_directory / str(start): images[start : start + shard_size] for start in images[::shard_size]}
    pending = {path: indices for path, indices in shards.items() if load_capture(path) is None}

    device = select_worker_device(split.adapter.device, is_half=split.adapter.is_half, has_gpu=cluster.has_gpu)
    job = _Job(
        key=shard_directory.name,
        model=_copy_for_workers(split.model),
        data=split.data,
        split_name=split.name,
        arguments={**split.arguments, "device": device},
        views=views,
        max_det=split.adapter.max_det,
    )
    results = cluster.map_unordered(_capture_shard, job, pending, uses_gpu=device.type == "cuda")
    unsaved_shards = {}
    for path, capture in create_progress_bar(f"Capturing {split.name} on Ray", results, len(pending)):
        try:
            save_capture([capture], path)
        except OSError:
            unsaved_shards[path] = capture
    for path in shards:
        shard = unsaved_shards.get(path) or load_capture(path)
        assert shard is not None
        yield shard
    shutil.rmtree(shard_directory, ignore_errors=True)
