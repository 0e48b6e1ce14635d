"""Splitting an image into tiles."""

from yolo_postopt.recipe.views import Tile
from yolo_postopt.utils.errors import PostoptError

MAX_TILE_COUNT = 4_096
# Boxes that a tile boundary truncates are merged. The many boxes up to this score take no part in that.
MIN_MERGED_SCORE = 0.01


def compute_tile_crops(tile: Tile, width: int, height: int) -> list[tuple[int, int, int, int]]:
    """Return the `xyxy` region of each tile; none if the image fits in one."""
    size = tile.size
    if max(width, height) <= size:
        return []
    xs = _list_tile_starts(tile, width)
    ys = _list_tile_starts(tile, height)
    if len(xs) * len(ys) > MAX_TILE_COUNT:
        raise PostoptError(f"tile size {size} splits a {width}x{height} image into more than {MAX_TILE_COUNT} tiles")
    return [(x, y, min(x + size, width), min(y + size, height)) for y in ys for x in xs]


def _list_tile_starts(tile: Tile, length: int) -> list[int]:
    """Return the first coordinate of each tile along an axis of `length` pixels. The last tile ends with the axis."""
    stride = tile.size - int(tile.size * tile.overlap)
    last_start = max(length - tile.size, 0)
    return [*range(0, last_start, stride), last_start]
