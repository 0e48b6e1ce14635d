"""Reading the images and video frames of a finite source, one at a time."""

import glob
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
from ultralytics.data.utils import IMG_FORMATS, VID_FORMATS

from yolo_postopt.evaluation.groups import sort_naturally
from yolo_postopt.integrations.ultralytics.data.images import try_read_model_input
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.files import PathLike

_LIVE_SOURCE = re.compile(r"\d+|screen( .*)?|\w\w+://.*|.*\.streams")


class Frame(NamedTuple):
    """An image as predict reads it. `number` counts from 1 in a video, and is None for an image file."""

    file: Path
    number: int | None
    pixels: np.ndarray


@dataclass(kw_only=True)
class FrameSource:
    """A directory, a glob pattern, an image or a video.

    Attributes:
        total_count: The number of images and frames, as the headers of the videos state it.
        stride: Only every `stride`-th of them is read.
        unreadable_files: Those that `generate_frames` has skipped.
    """

    files: list[Path]
    total_count: int
    stride: int
    unreadable_files: list[Path] = field(default_factory=list)

    @classmethod
    def open(cls, source: PathLike, max_count: int) -> Self:
        """List the files of `source`, with a stride that selects at most `max_count` images and frames."""
        files = _list_files(source)
        total_count = sum(_count_frames(file) if _is_video(file) else 1 for file in files)
        return cls(files=files, total_count=total_count, stride=math.ceil(total_count / max_count))

    def generate_frames(self, channel_count: int) -> Iterator[Frame]:
        is_selected = (index % self.stride == 0 for index in count())
        for file in self.files:
            if _is_video(file):
                yield from self._read_video(file, channel_count, is_selected)
            elif next(is_selected):
                yield from self._read_image(file, channel_count)

    def _read_image(self, file: Path, channel_count: int) -> Iterator[Frame]:
        pixels = try_read_model_input(file, channel_count)
        if pixels is None:
            self.unreadable_files.append(file)
        else:
            yield Frame(file, None, pixels)

    def _read_video(self, file: Path, channel_count: int, is_selected: Iterator[bool]) -> Iterator[Frame]:
        if channel_count not in (1, 3):
            raise PostoptError(f"the model takes {channel_count} channels, but the video '{file}' has 3")
        video = cv2.VideoCapture(str(file.absolute()))
        number = 0
        try:
            while video.grab():
                number += 1
                pixels = video.retrieve()[1] if next(is_selected) else None
                if pixels is None:
                    continue
                if channel_count == 1:
                    pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)[..., None]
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
    """Return the images and videos of `source`, in natural order."""
    path = Path(str(source)).expanduser()
    files = [
        file
        for file in _expand_source(str(source), path)
        if (_is_video(file) or file.suffix[1:].lower() in IMG_FORMATS) and file.is_file()
    ]
    if not files:
        hint = f"; for its subdirectories, use the pattern '{path / '**' / '*'}'" if path.is_dir() else ""
        raise PostoptError(f"source '{source}' has no image or video{hint}")
    return [files[index] for index in sort_naturally(list(map(str, files)))]


def _expand_source(source: str, path: Path) -> list[Path]:
    if os.path.exists(path):  # noqa: PTH110, as `Path.exists` raises for a name that is too long
        return list(path.iterdir()) if path.is_dir() else [path]
    if _LIVE_SOURCE.fullmatch(source):
        raise PostoptError(f"source '{source}' is a camera, a stream or a URL; save it to a video or to images first")
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207, as the pattern may be absolute
    if not matches:
        raise PostoptError(f"source '{source}' {'matches no file' if '*' in source else 'does not exist'}")
    return list(map(Path, matches))
