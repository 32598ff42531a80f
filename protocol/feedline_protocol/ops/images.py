"""Ops that turn a column into an image, and an image into the tensor that a model takes."""

from typing import Literal

from feedline_protocol.ops.base import BaseOp, Form, Side
from feedline_protocol.spec import Name, PositiveFloat


class Decode(BaseOp, frozen=True, tag="decode"):
    """Decode an image file to RGB or grey; with `exif`, turn it upright first.

    With `reduced`, the tuned path decodes large JPEGs at a fraction of their size.
    """

    takes = (Form.STORED,)

    channels: Literal[1, 3] = 3
    exif: bool = True
    reduced: bool = False


class RawPixels(BaseOp, frozen=True, tag="raw_pixels"):
    """Read bytes as uint8 pixels, row after row.

    The shape is stated, or is in one column or one column a number; `order` says how to read it.
    """

    takes = (Form.STORED,)

    shape: tuple[Side, ...] | None = None
    shape_column: Name | tuple[Name, ...] | None = None
    order: Literal["HWC", "WHC"] = "HWC"
    channels: Literal[1, 3] = 3
    base64: bool = False

    def check(self) -> None:
        if (self.shape is None) == (self.shape_column is None):
            self.refuse("shape", "or shape_column must be given, and not both")
        if self.shape is not None and (
            len(self.shape) < 2 or self.shape[2:] not in ((), (self.channels,))
        ):
            self.refuse("shape", f"must be two sides, then channels ({self.channels}) or nothing")

    def extra_columns(self) -> tuple[str, ...]:
        names = self.shape_column or ()
        return (names,) if isinstance(names, str) else names


class Normalize(BaseOp, frozen=True, tag="normalize"):
    """`(pixel / max_value - mean) / std` in float32, with one number or one a channel."""

    takes = (Form.PIXELS, Form.TENSOR)
    gives = Form.TENSOR

    mean: float | tuple[float, ...] = 0.0
    std: PositiveFloat | tuple[PositiveFloat, ...] = 1.0
    max_value: PositiveFloat = 255.0


class Layout(BaseOp, frozen=True, tag="layout"):
    """Put the channels first or last. Images start as HWC."""

    takes = (Form.PIXELS, Form.TENSOR)
    gives = Form.TENSOR

    layout: Literal["CHW", "HWC"]
