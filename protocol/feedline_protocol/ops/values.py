"""Ops on labels, embeddings, tokens, text and boxes."""

import math
from typing import Annotated, ClassVar, Literal

import msgspec

from feedline_protocol.ops.base import BaseOp, Form, Size
from feedline_protocol.ops.images import Decode, RawPixels
from feedline_protocol.spec import Name, Positive, PositiveFloat

DType = Literal["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
_NUMBERS = (Form.STORED, Form.VALUES)
_ARRAYS = (*_NUMBERS, Form.PIXELS, Form.TENSOR)


class ValueOp(BaseOp, frozen=True):
    takes: ClassVar[tuple[Form, ...]] = _NUMBERS
    gives = Form.VALUES


class Cast(ValueOp, frozen=True, tag="cast"):
    """Change the type. A value that an integer type cannot hold is an error."""

    takes = _ARRAYS

    dtype: DType

    def form_after(self, form: Form) -> Form:
        if form in _NUMBERS or self.dtype not in ("uint8", "float16", "float32"):
            return Form.VALUES
        return Form.TENSOR


class Offset(ValueOp, frozen=True, tag="offset"):
    """Add a number: -1 for labels that start at 1."""

    by: int | float


class Reshape(ValueOp, frozen=True, tag="reshape"):
    """Give each sample a stated shape, in which one side may be -1, or the shape in a column."""

    shape: tuple[Annotated[int, msgspec.Meta(ge=-1)], ...] | None = None
    shape_column: Name | None = None

    def check(self) -> None:
        if (self.shape is None) == (self.shape_column is None):
            self.refuse("shape", "or shape_column must be given, and not both")
        if self.shape is not None and self.shape.count(-1) > 1:
            self.refuse("shape", "may have one -1 at most")

    def extra_columns(self) -> tuple[str, ...]:
        return () if self.shape_column is None else (self.shape_column,)


class RandomRow(ValueOp, frozen=True, tag="random_row"):
    """Pick one of a sample's rows, anew each epoch."""


class Noise(ValueOp, frozen=True, tag="noise"):
    """Normal float32 noise. It reads no column."""

    takes = (Form.STORED,)
    reads_field_column = False

    shape: Positive | tuple[Positive, ...]
    mean: float = 0.0
    std: PositiveFloat = 1.0

    def bytes_made(self) -> int:
        return 4 * (self.shape if isinstance(self.shape, int) else math.prod(self.shape))


class Text(ValueOp, frozen=True, tag="text"):
    """Turn bytes into strings."""

    encoding: Name = "utf-8"


class Pad(ValueOp, frozen=True, tag="pad"):
    """Pad at the end, to the batch's longest or to `length`.

    The true lengths come as the field `NAME_length`. Images are padded below and to the right,
    `length` may be (height, width), and their true sizes come as `NAME_size`.
    """

    takes = (*_ARRAYS, Form.ERASED)
    gives = Form.FINAL

    value: int | float = 0
    length: Size | None = None


class Ragged(ValueOp, frozen=True, tag="ragged"):
    """Deliver a list with one array a sample, whatever their shapes."""

    takes = (*_ARRAYS, Form.ERASED)
    gives = Form.FINAL


class Boxes(ValueOp, frozen=True, tag="boxes"):
    """Boxes as float32 (left, top, right, bottom) in the pixels of the finished `image` field.

    `columns` are the four coordinates in that order, or one column with four numbers a box.
    Boxes are cut to the image, and those left with no area are dropped.
    """

    takes = (Form.STORED,)
    reads_field_column = False

    columns: tuple[Name, ...] = (
        "image/object/bbox/xmin",
        "image/object/bbox/ymin",
        "image/object/bbox/xmax",
        "image/object/bbox/ymax",
    )
    stored_as: Literal["fractions", "pixels"] = "fractions"
    image: Name = "image"

    def check(self) -> None:
        if len(self.columns) not in (1, 4):
            self.refuse("columns", "must name one column or four")

    def extra_columns(self) -> tuple[str, ...]:
        return self.columns

    def field_needed(self) -> tuple[str, tuple[type[BaseOp], ...]]:
        return self.image, (Decode, RawPixels)


class PerBox(ValueOp, frozen=True, tag="per_box"):
    """One value a box, such as its class. Those of dropped boxes are dropped too."""

    boxes: Name = "boxes"

    def field_needed(self) -> tuple[str, tuple[type[BaseOp], ...]]:
        return self.boxes, (Boxes,)
