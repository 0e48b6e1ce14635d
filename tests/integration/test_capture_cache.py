"""The capture cache in a study: eviction, and a directory that is not writable."""

import os
from pathlib import Path

from helpers.scenes import create_noisy_capture

import yolo_postopt
from yolo_postopt.evaluation.storage import save_capture
from yolo_postopt.sources import cache

FAST_OPTIONS = {"split": "test", "trials": 2, "plots": False, "pad": 0}


def test_eviction_deletes_only_cache_entries(weights, data, monkeypatch):
    monkeypatch.setenv("YOLO_POSTOPT_CACHE", "mydata")
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 0)
    root = Path("mydata/captures")
    user_files = [
        root / name for name in ("x/photo.jpg", "notes.txt", ".git/HEAD", ".partial-x/a", f"{'a' * 32}/photo.jpg")
    ]
    for path in (*user_files, root / f".shards-{'c' * 32}/0"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("content")
        os.utime(path.parent, (0, 0))
    (root / "dangling").symlink_to("gone")
    save_capture([create_noisy_capture(0, 5)], root / ("b" * 32))
    yolo_postopt.tune(weights, data, **FAST_OPTIONS)
    assert all(path.is_file() for path in user_files)
    assert not (root / ("b" * 32)).exists()
    assert not list(root.glob(".shards-*"))


def test_tune_runs_if_disk_becomes_full(weights, data, monkeypatch):
    expected, open_file = yolo_postopt.tune(weights, data, **FAST_OPTIONS).recipe, Path.open
    monkeypatch.setenv("YOLO_POSTOPT_CACHE", "cache")
    full_device = Path("/dev/full")
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, *args, **kwargs: open_file(full_device if path.name == "label_counts" else path, *args, **kwargs),
    )
    assert yolo_postopt.tune(weights, data, **FAST_OPTIONS).recipe == expected
    assert not list(Path("cache/captures").iterdir())


def test_tune_runs_without_writable_cache(weights, data, monkeypatch):
    expected = yolo_postopt.tune(weights, data, **FAST_OPTIONS).recipe
    Path("file").touch()
    monkeypatch.setenv("YOLO_POSTOPT_CACHE", "file")
    assert yolo_postopt.tune(weights, data, **FAST_OPTIONS).recipe == expected
