"""Drawing one image several times, with different overlays, as one picture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from yolo_postopt.report.overlays import Overlay

_ROLE_COLORS = {"true-positive": (31, 207, 107), "false-positive": (255, 59, 78), "false-negative": (255, 196, 0)}
_CLASS_COLORS = ((0, 200, 255), (255, 120, 220), (170, 255, 90), (255, 160, 60), (160, 140, 255), (255, 255, 255))
_TITLE_COLOR, _NOTE_COLOR = (27, 36, 48), (93, 104, 119)
_PANEL_SIDES, _MAX_COLUMNS = (576, 960), 3
_GAP, _HEADING_HEIGHT, _LEGEND_HEIGHT = 12, 50, 26
_MAX_TAGS = 16  # more would hide the image
_MAX_NAME_LENGTH, _TAG_SIZE = 24, 11
_BUNDLED_FONT = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


@dataclass(frozen=True)
class Panel:
    title: str
    note: str
    overlays: Sequence[Overlay]


@lru_cache(maxsize=1_024)
def _find_font(text: str) -> str | None:
    """Return a font file that has every character of the text, if one is installed."""

    def has_all_glyphs(file: str) -> bool:
        try:
            font = FT2Font(file)
        except (OSError, RuntimeError):
            return False
        return all(font.get_char_index(ord(character)) for character in text)

    if has_all_glyphs(_BUNDLED_FONT):
        return _BUNDLED_FONT
    from matplotlib.font_manager import findSystemFonts

    return next(filter(has_all_glyphs, sorted(findSystemFonts())), None)


@lru_cache(maxsize=1_024)
def _load_font(text: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_find_font(text.strip("0123456789. ")) or _BUNDLED_FONT, size)


def _draw_text(
    canvas: ImageDraw.ImageDraw, position: tuple[float, float], text: str, size: int, fill: tuple[int, ...]
) -> float:
    """Return the x at which the text ends."""
    canvas.text(position, text, fill, _load_font(text, size))
    return position[0] + _load_font(text, size).getlength(text)


def _get_display_name(names: Sequence[str], class_id: int) -> str:
    name = names[class_id][:_MAX_NAME_LENGTH]
    return name if _find_font(name) else f"class {class_id}"


def _get_color(overlay: Overlay) -> tuple[int, int, int]:
    return _ROLE_COLORS.get(overlay.role) or _CLASS_COLORS[overlay.class_id % len(_CLASS_COLORS)]


def _draw_overlays(image: Image.Image, overlays: Sequence[Overlay], scale: float, names: Sequence[str]) -> Image.Image:
    """Low-confidence boxes are drawn first, thin and translucent."""
    image = image.copy()
    canvas = ImageDraw.Draw(image, "RGBA")
    ordered = sorted(
        overlays,
        key=lambda overlay: (
            overlay.role in ("false-positive", "false-negative"),
            2 if overlay.score is None else overlay.score,
        ),
    )
    for overlay in ordered:
        emphasis = overlay.score if overlay.role == "neutral" and overlay.score is not None else 1.0
        points = [tuple(point) for point in (overlay.corners * scale).tolist()]
        width = 3 if overlay.role in ("false-positive", "false-negative") else 2 if emphasis > 0.25 else 1
        canvas.line([*points, points[0]], (*_get_color(overlay), round(50 + 205 * math.sqrt(emphasis))), width)
    if names:
        _draw_tags(
            canvas,
            [overlay for overlay in reversed(ordered) if overlay.score is None or overlay.score > 0.1],
            scale,
            names,
        )
    return image


def _draw_tags(canvas: ImageDraw.ImageDraw, overlays: Sequence[Overlay], scale: float, names: Sequence[str]) -> None:
    """Write class and score on the first overlays, leaving out a tag that would cover another."""
    occupied: list[tuple[float, float, float]] = []
    for overlay in overlays:
        x, y = (overlay.corners.min(axis=0) * scale).clip(0).tolist()
        text = _get_display_name(names, overlay.class_id) + ("" if overlay.score is None else f" {overlay.score:.2f}")
        end = x + _load_font(text, _TAG_SIZE).getlength(text) + 4
        if not any(x < right and left < end and abs(y - top) < _TAG_SIZE + 3 for left, top, right in occupied):
            canvas.rectangle((x, y, end, y + _TAG_SIZE + 3), _get_color(overlay))
            _draw_text(canvas, (x + 2, y), text, _TAG_SIZE, (0, 0, 0))
            occupied.append((x, y, end))
        if len(occupied) == _MAX_TAGS:
            break


def draw_panels(bgr: np.ndarray, panels: Sequence[Panel], names: Sequence[str] = ()) -> Image.Image:
    """With `names`, the best boxes and the errors are tagged with their class and score."""
    scale = float(np.clip(max(bgr.shape[:2]), *_PANEL_SIDES)) / max(bgr.shape[:2])
    height, width = (max(round(side * scale), 1) for side in bgr.shape[:2])
    image = Image.fromarray(np.ascontiguousarray(bgr[..., ::-1])).resize((width, height), Image.Resampling.BICUBIC)
    row_count = math.ceil(len(panels) / _MAX_COLUMNS)
    column_count, column_width, row_height = (
        math.ceil(len(panels) / row_count),
        max(width, _PANEL_SIDES[0] // 2) + _GAP,
        height + _HEADING_HEIGHT,
    )
    has_legend = any(overlay.role in _ROLE_COLORS for panel in panels for overlay in panel.overlays)
    sheet = Image.new(
        "RGB",
        (column_count * column_width + _GAP, row_count * row_height + _GAP + _LEGEND_HEIGHT * has_legend),
        "white",
    )
    canvas = ImageDraw.Draw(sheet)
    for index, panel in enumerate(panels):
        x, y = _GAP + index % column_count * column_width, index // column_count * row_height
        _draw_text(canvas, (x, y + 7), panel.title, 18, fill=_TITLE_COLOR)
        _draw_text(canvas, (x, y + 30), panel.note, 13, fill=_NOTE_COLOR)
        sheet.paste(_draw_overlays(image, panel.overlays, scale, names), (x, y + _HEADING_HEIGHT))
    left, top = float(_GAP), row_count * row_height + _GAP
    for color, meaning in (
        zip(_ROLE_COLORS.values(), ("found", "false positive", "missed"), strict=True) if has_legend else ()
    ):
        canvas.rectangle((left, top + 1, left + 16, top + 14), outline=color, width=3)
        left = _draw_text(canvas, (left + 22, top), meaning, 13, fill=_NOTE_COLOR) + 18
    return sheet
