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


def read_predictions(path: Path) -> tuple[bytes, list[Result]]:
    """Return the file of `predictions=` as strict JSON, and its results."""
    return _read_json(path, "predictions", list[Result])


def read_labels(path: Path) -> Dataset:
    """Return the content of the file of `labels=`."""
    return _read_json(path, "labels", Dataset)[1]


def _read_json(path: Path, argument: str, schema: Any) -> tuple[bytes, Any]:
    """Return the file that the option `argument` names as strict JSON, and decoded as `schema`."""
    if not path.is_file():
        raise PostoptError(f"'{path}' does not exist")
    content = path.read_bytes()
    decoder = msgspec.json.Decoder(schema, strict=False)
    try:
        try:
            return content, decoder.decode(content)
        except msgspec.ValidationError:
            raise
        except ValueError:
            content = _convert_to_strict_json(content)
            return content, decoder.decode(content)
    except msgspec.ValidationError as error:
        is_list = content.lstrip().startswith(b"[")
        expects_list = schema is not Dataset
        if is_list == expects_list:
            raise PostoptError(f"{path}: {error}".replace("got `null`", "got null or NaN")) from None
        expected = "a list of results" if expects_list else "an object with images and categories"
        raise PostoptError(f"{argument}={path} is not {expected}. Are predictions= and labels= swapped?") from None
    except (ValueError, RecursionError) as error:
        raise PostoptError(f"{path}: not JSON: {error}") from None


def _convert_to_strict_json(content: bytes) -> bytes:
    """Re-encode `content` with Python's parser, which is slower, but reads NaN, a byte order mark and UTF-16."""
    values = json.loads(content, parse_constant=lambda _: None)
    return json.dumps(values, ensure_ascii=False).encode(errors="replace")
