"""Ops that load a column as an image, and that convert an image to a model's input tensor."""

from typing import Any, ClassVar, Literal

import numpy as np

from feedline_protocol.ops.base import BaseOp, Form, Side
from feedline_protocol.ops.geometry import Colour
from feedline_protocol.spec import Name, NonNegative, PositiveFloat

PerChannel = float | tuple[float, ...]
ImageLayout = Literal["CHW", "HWC"]


class Decode(BaseOp, frozen=True, tag="decode"):
    """Decode an image file to uint8 HWC pixels, with 3 `channels` for RGB or 1 for greyscale.

    `exif` applies the EXIF orientation. With `reduced`, the tuned CPU engine decodes large JPEGs at
    a fraction of their size, which changes the pixels slightly.

    value_range: The stored values that become 0 and 255, for images of more than 8 bits.
    background: The grey level or (red, green, blue) to draw transparent images on. By default
    transparency is dropped.
    bands: The band to read as grey, or the three to read as red, green and blue, counted from 0.
    """

    takes = (Form.STORED,)

    channels: Literal[1, 3] = 3
    exif: bool = True
    reduced: bool = False
    value_range: tuple[float, float] | None = None
    background: Colour | None = None
    bands: tuple[NonNegative, ...] | None = None

    def check(self) -> None:
        if self.value_range is not None and self.value_range[0] >= self.value_range[1]:
            self.refuse("value_range", "must be (low, high) with low < high")
        if self.bands is not None and len(self.bands) not in (1, 3):
            self.refuse("bands", "must name 1 band or 3")


class RawPixels(BaseOp, frozen=True, tag="raw_pixels"):
    """Read bytes, or `base64` text, as uncompressed uint8 pixels in row-major order.

    Give either `shape` or `shape_column`: a column that holds the whole shape, or one column per
    dimension. `order` says whether the shape starts with the height or the width.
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
            self.refuse("shape", f"must be (side, side) or (side, side, {self.channels})")

    def extra_columns(self) -> tuple[str, ...]:
        names = self.shape_column or ()
        return (names,) if isinstance(names, str) else names


def _flatten_channels(value: Any) -> Any:
    """Accept values that are shaped for broadcasting, such as [3, 1, 1]."""
    if not isinstance(value, list):
        return value
    squeezed = np.array(value, object).squeeze()
    return squeezed.ravel().tolist() if squeezed.ndim <= 1 else value


class Normalize(BaseOp, frozen=True, tag="normalize"):
    """`(pixel / max_value - mean) / std` in float32. `mean` and `std` may be per channel."""

    takes = (Form.PIXELS, Form.TENSOR)
    gives = Form.TENSOR
    _converters: ClassVar = {"mean": _flatten_channels, "std": _flatten_channels}

    mean: PerChannel = 0.0
    std: PositiveFloat | tuple[PositiveFloat, ...] = 1.0
    max_value: PositiveFloat = 255.0


class Layout(BaseOp, frozen=True, tag="layout"):
    """Put the channels first ("CHW") or last ("HWC"). Images start as HWC."""

    takes = (Form.PIXELS, Form.TENSOR)
    gives = Form.TENSOR

    layout: ImageLayout
