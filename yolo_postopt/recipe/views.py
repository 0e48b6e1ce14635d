"""The parts of a recipe that describe the network's input."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from yolo_postopt.structures.model_spec import IMAGE_FRAME, SizeFrame
from yolo_postopt.utils.errors import PostoptError
from yolo_postopt.utils.validation import CaseInsensitive, Fraction, StrictModel

MAX_INPUT_SIDE = 8_192


def _expand_size(size: Any) -> Any:
    if isinstance(size, list | tuple):
        return tuple(size) * 2 if len(size) == 1 else size
    return size, size


def _expand_tile(tile: Any) -> Any:
    return {"size": tile} if isinstance(tile, int | str) else tile


def _describe_output_type(is_nms_free: bool) -> str:
    return "NMS-free output" if is_nms_free else "raw output that needs NMS"


Side = Annotated[int, Field(ge=32, le=MAX_INPUT_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_expand_size)]  # height and width; one number is a square
Padding = Annotated[int, Field(ge=0, le=1_024)]


class InputConfig(StrictModel):
    """The recipe's key `input`: what it fixes about the network's input and output."""

    imgsz: Size | None = None
    pad: Padding = 0
    channels: Annotated[int, Field(ge=1, le=1_024)] | None = None
    stride: Annotated[int, Field(ge=1, le=1_024)] = 32
    quantize: Annotated[Literal[16], BeforeValidator(int)] | None = None
    multi_label: bool | None = None
    floor: Fraction | None = None
    nms_free: bool | None = None
    single_cls: bool = False
    flip_idx: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=1_000)] | None = None
    predict_iou: Fraction | None = None
    rect: bool = True
    export_imgsz: Size | None = None
    size_reference: Side | None = None
    max_candidates: Annotated[int, Field(ge=1)] | None = None

    def get_size_frame(self) -> SizeFrame:
        """Return the frame in which box sizes are measured: the input with a `size_reference`, else the image."""
        if self.size_reference is None:
            return IMAGE_FRAME
        if self.imgsz is None:
            raise PostoptError("input.size_reference is in pixels of the input, so it needs input.imgsz")
        return SizeFrame(*self.imgsz, self.size_reference)

    def validate_fixed_size(self, fixed_size: tuple[int, int]) -> None:
        """Raise `PostoptError` if `imgsz` differs from the size of a fixed-shape export."""
        if self.imgsz not in (None, fixed_size):
            raise PostoptError(f"the recipe requires imgsz={self.imgsz}, but this export is fixed at {fixed_size}")

    def validate_output_type(self, is_nms_free: bool) -> None:
        """Raise `PostoptError` if `nms_free` differs from the model's output."""
        if self.nms_free not in (None, is_nms_free):
            expected = _describe_output_type(not is_nms_free)
            actual = _describe_output_type(is_nms_free)
            raise PostoptError(f"the recipe was tuned on {expected}, but this model gives {actual}")


class Tile(StrictModel):
    """Square tiles of `size` pixels, of which neighbors share the fraction `overlap`."""

    size: Side
    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.2


class View(StrictModel):
    """One way to run the network on an image: one forward pass and, with `tile`, a further pass per tile."""

    scale: Annotated[float, Field(ge=0.05, le=8)] = 1.0
    flip: Annotated[Literal["lr", "ud"], CaseInsensitive] | None = None
    rotate: Annotated[int, Field(ge=-270, le=270, multiple_of=90)] = 0
    pad: Padding | None = None
    tile: Annotated[Tile, BeforeValidator(_expand_tile)] | None = None
    model: str | None = None
    imgsz: Size | None = None
    weight: Annotated[float, Field(ge=0, le=1_000)] = 1.0  # 0 excludes the view's boxes

    @property
    def quarter_turns(self) -> int:
        """`rotate` as 0 to 3 counterclockwise quarter turns."""
        return self.rotate // 90 % 4


class CanvasView(View):
    """A view that is computed from the canvas, the image padded to `imgsz`, which is all that an export receives."""

    rect: Literal[False] = False

    @classmethod
    def from_view(cls, view: View) -> "CanvasView":
        return cls(**vars(view))
