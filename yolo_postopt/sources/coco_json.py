"""The schemas of COCO files, and their decoding."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec

from yolo_postopt.utils.errors import PostoptError

Id = int | str
_Coordinate = Annotated[float, msgspec.Meta(gt=-1e9, lt=1e9)]
_Side = Annotated[float, msgspec.Meta(ge=0, lt=1e9)]


class Box(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]


class Result(Box, gc=False):
    score: float
    file_name: str | None = None


class Annotation(Box, gc=False):
    iscrowd: bool | float | None = None


class Image(msgspec.Struct):
    id: Id
    width: _Side | None
    height: _Side | None
    file_name: str | None = None


class Category(msgspec.Struct):
    id: Id
    name: str | int | float | None = None
    supercategory: str | int | float | None = None


class Dataset(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] = []


def read_json(path: Path, argument: str) -> tuple[bytes, Any]:
    """Return the file as strict JSON, and its `list[Result]` if `argument` is `predictions`, else its `Dataset`."""
    if not path.is_file():
        raise PostoptError(f"'{path}' does not exist")
    content, is_list = path.read_bytes(), argument == "predictions"
    decoder = msgspec.json.Decoder(list[Result] if is_list else Dataset, strict=False)
    try:
        try:
            return content, decoder.decode(content)
        except msgspec.ValidationError:
            raise
        except ValueError:  # Python's parser is slower, but reads NaN, a byte order mark and UTF-16
            values = json.loads(content, parse_constant=lambda _: None)
            content = json.dumps(values, ensure_ascii=False).encode(errors="replace")
            return content, decoder.decode(content)
    except msgspec.ValidationError as error:
        if content.lstrip().startswith(b"[") == is_list:
            raise PostoptError(f"{path}: {error}".replace("got `null`", "got null or NaN")) from None
        expected = "a list of results" if is_list else "an object with images and categories"
        raise PostoptError(f"{argument}={path} is not {expected}. Are predictions= and labels= swapped?") from None
    except (ValueError, RecursionError) as error:
        raise PostoptError(f"{path}: not JSON: {error}") from None
