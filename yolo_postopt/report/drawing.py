"""Drawing a grid of panels, each of which shows the same image with different overlays."""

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
_ROLE_LEGENDS = {"true-positive": "found", "false-positive": "false positive", "false-negative": "missed"}
_ERROR_ROLES = ("false-positive", "false-negative")
_CLASS_COLORS = ((0, 200, 255), (255, 120, 220), (170, 255, 90), (255, 160, 60), (160, 140, 255), (255, 255, 255))
_TITLE_COLOR = (27, 36, 48)
_NOTE_COLOR = (93, 104, 119)
_MIN_PANEL_SIDE, _MAX_PANEL_SIDE = 576, 960
_MAX_COLUMNS = 3
_GAP = 12
_HEADING_HEIGHT = 50
_LEGEND_HEIGHT = 26
_MAX_TAGS = 16  # more would hide the image
_MAX_NAME_LENGTH = 24
_TAG_FONT_SIZE = 11
_TAG_HEIGHT = _TAG_FONT_SIZE + 3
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
    font = _load_font(text, size)
    canvas.text(position, text, fill, font)
    return position[0] + font.getlength(text)


def _get_display_name(names: Sequence[str], class_id: int) -> str:
    name = names[class_id][:_MAX_NAME_LENGTH]
    return name if _find_font(name) else f"class {class_id}"


def _get_color(overlay: Overlay) -> tuple[int, int, int]:
    return _ROLE_COLORS.get(overlay.role) or _CLASS_COLORS[overlay.class_id % len(_CLASS_COLORS)]


def _get_priority(overlay: Overlay) -> tuple[bool, float]:
    """Return the sort key that puts errors above other boxes, then ground truth above detections, then by score."""
    return overlay.role in _ERROR_ROLES, math.inf if overlay.score is None else overlay.score


def _draw_outline(canvas: ImageDraw.ImageDraw, overlay: Overlay, scale: float) -> None:
    """Draw one box. An error is thick, and a neutral box with a low score is thin and translucent."""
    emphasis = overlay.score if overlay.role == "neutral" and overlay.score is not None else 1.0
    if overlay.role in _ERROR_ROLES:
        width = 3
    elif emphasis > 0.25:
        width = 2
    else:
        width = 1
    alpha = round(50 + 205 * math.sqrt(emphasis))
    points = [tuple(point) for point in (overlay.corners * scale).tolist()]
    canvas.line([*points, points[0]], (*_get_color(overlay), alpha), width)


def _draw_tags(canvas: ImageDraw.ImageDraw, overlays: Sequence[Overlay], scale: float, names: Sequence[str]) -> None:
    """Write class and score on the first overlays, leaving out a tag that would cover another."""
    occupied: list[tuple[float, float, float]] = []
    for overlay in overlays:
        x, y = (overlay.corners.min(axis=0) * scale).clip(0).tolist()
        text = _get_display_name(names, overlay.class_id)
        if overlay.score is not None:
            text += f" {overlay.score:.2f}"
        end = x + _load_font(text, _TAG_FONT_SIZE).getlength(text) + 4
        if not any(x < right and left < end and abs(y - top) < _TAG_HEIGHT for left, top, right in occupied):
            canvas.rectangle((x, y, end, y + _TAG_HEIGHT), _get_color(overlay))
            _draw_text(canvas, (x + 2, y), text, _TAG_FONT_SIZE, (0, 0, 0))
            occupied.append((x, y, end))
        if len(occupied) == _MAX_TAGS:
            break


def _draw_overlays(image: Image.Image, overlays: Sequence[Overlay], scale: float, names: Sequence[str]) -> Image.Image:
    """Return a copy of `image` with the overlays, and with tags if there are `names`."""
    image = image.copy()
    canvas = ImageDraw.Draw(image, "RGBA")
    ordered = sorted(overlays, key=_get_priority)
    for overlay in ordered:
        _draw_outline(canvas, overlay, scale)
    if names:
        tagged = [overlay for overlay in reversed(ordered) if overlay.score is None or overlay.score > 0.1]
        _draw_tags(canvas, tagged, scale, names)
    return image


def _draw_legend(canvas: ImageDraw.ImageDraw, top: int) -> None:
    left = float(_GAP)
    for role, color in _ROLE_COLORS.items():
        canvas.rectangle((left, top + 1, left + 16, top + 14), outline=color, width=3)
        left = _draw_text(canvas, (left + 22, top), _ROLE_LEGENDS[role], 13, fill=_NOTE_COLOR) + 18


def draw_panels(bgr: np.ndarray, panels: Sequence[Panel], names: Sequence[str] = ()) -> Image.Image:
    """Return the grid of `panels`. With `names`, the best boxes and the errors are tagged with class and score."""
    longer_side = max(bgr.shape[:2])
    scale = float(np.clip(longer_side, _MIN_PANEL_SIDE, _MAX_PANEL_SIDE)) / longer_side
    height, width = (max(round(side * scale), 1) for side in bgr.shape[:2])
    image = Image.fromarray(np.ascontiguousarray(bgr[..., ::-1])).resize((width, height), Image.Resampling.BICUBIC)

    row_count = math.ceil(len(panels) / _MAX_COLUMNS)
    column_count = math.ceil(len(panels) / row_count)
    column_width = max(width, _MIN_PANEL_SIDE // 2) + _GAP
    row_height = height + _HEADING_HEIGHT
    legend_top = row_count * row_height + _GAP
    has_legend = any(overlay.role in _ROLE_COLORS for panel in panels for overlay in panel.overlays)
    grid_height = legend_top + _LEGEND_HEIGHT if has_legend else legend_top
    grid = Image.new("RGB", (column_count * column_width + _GAP, grid_height), "white")

    canvas = ImageDraw.Draw(grid)
    for index, panel in enumerate(panels):
        row, column = divmod(index, column_count)
        x = _GAP + column * column_width
        y = row * row_height
        _draw_text(canvas, (x, y + 7), panel.title, 18, fill=_TITLE_COLOR)
        _draw_text(canvas, (x, y + 30), panel.note, 13, fill=_NOTE_COLOR)
        grid.paste(_draw_overlays(image, panel.overlays, scale, names), (x, y + _HEADING_HEIGHT))
    if has_legend:
        _draw_legend(canvas, legend_top)
    return grid
