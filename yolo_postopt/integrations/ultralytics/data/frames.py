"""Reading the images and video frames of a finite source, one at a time."""

import glob
import math
import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from ultralytics.data.utils import IMG_FORMATS, VID_FORMATS

from yolo_postopt.evaluation.groups import sort_naturally
from yolo_postopt.integrations.ultralytics.data.images import try_read_model_input
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike

_LIVE_SOURCE = re.compile(r"\d+|screen( .*)?|\w\w+://.*|.*\.streams")


class Frame(NamedTuple):
    """`number` counts from 1 in a video, and is None for an image file. `pixels` are as predict reads them."""

    file: Path
    number: int | None
    pixels: np.ndarray


class FrameSource:
    """A directory, a glob pattern, an image or a video.

    Attributes:
        total_count: The number of images and frames, as the headers of the videos state it.
        stride: Only every `stride`-th of them is read, so that they are `max_count` at most.
        unreadable_files: Those that `generate_frames` has skipped.
    """

    def __init__(self, source: PathLike, max_count: int) -> None:
        self._files = _list_files(source)
        self.total_count = sum(_count_frames(file) if _is_video(file) else 1 for file in self._files)
        self.stride = math.ceil(self.total_count / max_count)
        self.unreadable_files: list[Path] = []

    def generate_frames(self, channel_count: int) -> Iterator[Frame]:
        is_selected = (index % self.stride == 0 for index in count())
        for file in self._files:
            if _is_video(file):
                yield from self._read_video(file, channel_count, is_selected)
            elif next(is_selected):
                yield from self._read_image(file, channel_count)

    def _read_image(self, file: Path, channel_count: int) -> Iterator[Frame]:
        if (pixels := try_read_model_input(file, channel_count)) is None:
            self.unreadable_files.append(file)
        else:
            yield Frame(file, None, pixels)

    def _read_video(self, file: Path, channel_count: int, is_selected: Iterator[bool]) -> Iterator[Frame]:
        if channel_count not in (1, 3):
            raise PostoptError(f"the model takes {channel_count} channels, but the video '{file}' has 3")
        video, number = cv2.VideoCapture(str(file.absolute())), 0
        try:
            while video.grab():
                number += 1
                if next(is_selected) and (pixels := video.retrieve()[1]) is not None:
                    pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)[..., None] if channel_count == 1 else pixels
                    yield Frame(file, number, pixels)
        finally:
            video.release()
        if not number:
            self.unreadable_files.append(file)


def _is_video(file: Path) -> bool:
    return file.suffix[1:].lower() in VID_FORMATS


def _count_frames(file: Path) -> int:
    video = cv2.VideoCapture(str(file.absolute()))
    frame_count = int(video.get(cv2.CAP_PROP_FRAME_COUNT))
    video.release()
    return max(frame_count, 1)


def _list_files(source: PathLike) -> list[Path]:
    path = Path(text := str(source)).expanduser()
    if os.path.exists(path):  # noqa: PTH110, as `Path.exists` raises for a name that is too long
        paths = list(path.iterdir()) if path.is_dir() else [path]
    elif _LIVE_SOURCE.fullmatch(text):
        raise PostoptError(f"source '{text}' is a camera, a stream or a URL; save it to a video or to images first")
    elif not (paths := list(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207, as it may be absolute
        raise PostoptError(f"source '{source}' {'matches no file' if '*' in text else 'does not exist'}")
    if files := [
        file for file in paths if (_is_video(file) or file.suffix[1:].lower() in IMG_FORMATS) and file.is_file()
    ]:
        return [files[index] for index in sort_naturally(list(map(str, files)))]
    hint = f"; for its subdirectories, use the pattern '{path / '**' / '*'}'" if path.is_dir() else ""
    raise PostoptError(f"source '{source}' has no image or video{hint}")
