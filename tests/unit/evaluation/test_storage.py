"""A capture on disk: round trips, damaged files and a full disk."""

from pathlib import Path

import numpy as np
import pytest
from helpers.scenes import create_noisy_capture

from yolo_postopt.evaluation.storage import load_capture, save_capture


def test_load_capture_round_trips_and_rejects_truncated_file(tmp_path):
    capture = create_noisy_capture(5)
    directory = tmp_path / "capture"
    save_capture([capture.select_images(np.arange(15)), capture.select_images(np.arange(15, 40))], directory)
    loaded = load_capture(directory)
    np.testing.assert_array_equal(loaded.candidates.detections.boxes, capture.candidates.detections.boxes)
    np.testing.assert_array_equal(loaded.ground_truth.offsets, capture.ground_truth.offsets)
    (directory / "candidates.scores").write_bytes(b"1234")
    assert load_capture(directory) is None
    save_capture([capture], directory)
    assert len(load_capture(directory)) == 40


@pytest.mark.parametrize("create_bytes", [bytes, np.random.default_rng(0).bytes], ids=["zeroed", "random"])
def test_load_capture_detects_damage_to_any_file_and_save_repairs_it(create_bytes):
    directory = Path("capture")
    save_capture([create_noisy_capture(0, 5)], directory)
    for path in list(directory.iterdir()):
        damaged = create_bytes(path.stat().st_size)
        if path.read_bytes() != damaged:
            path.write_bytes(damaged)
            assert load_capture(directory) is None, path
            save_capture([create_noisy_capture(0, 5)], directory)
    assert len(load_capture(directory)) == 5


def test_save_capture_error_names_directory_on_full_disk(monkeypatch):
    open_path = Path.open
    monkeypatch.setattr(Path, "open", lambda path, *arguments, **_: open_path(Path("/dev/full"), *arguments))
    with pytest.raises(OSError, match="No space left on device: 'cache/key'"):
        save_capture([create_noisy_capture(0, 5)], Path("cache/key"))
