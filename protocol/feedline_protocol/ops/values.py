"""Ops on labels, embeddings, tokens, text and boxes."""

import math
from typing import Annotated, ClassVar, Literal

import msgspec

from feedline_protocol.ops.base import BaseOp, Form, Size
from feedline_protocol.ops.images import Decode, RawPixels
from feedline_protocol.spec import Name, Positive, PositiveFloat

DType = Literal["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
_NUMBER_FORMS = (Form.STORED, Form.VALUES)
_ARRAY_FORMS = (*_NUMBER_FORMS, Form.PIXELS, Form.TENSOR)


class ValueOp(BaseOp, frozen=True):
    """The base of the ops that work on numbers and text rather than on pixels."""

    takes: ClassVar[tuple[Form, ...]] = _NUMBER_FORMS
    gives = Form.VALUES


class Cast(ValueOp, frozen=True, tag="cast"):
    """Convert to `dtype`. A value that an integer dtype cannot hold makes the sample bad."""

    takes = _ARRAY_FORMS

    dtype: DType

    def form_after(self, form: Form) -> Form:
        if form in _NUMBER_FORMS or self.dtype not in ("uint8", "float16", "float32"):
            return Form.VALUES
        return Form.TENSOR


class Offset(ValueOp, frozen=True, tag="offset"):
    """Add `by` to every value, such as -1 for labels that start at 1."""

    by: int | float


class Reshape(ValueOp, frozen=True, tag="reshape"):
    """Reshape each sample to `shape`, which may have one -1, or to the shape in `shape_column`."""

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
    """Pick a random entry along each sample's first axis. Each epoch makes a new choice."""


class Noise(ValueOp, frozen=True, tag="noise"):
    """Normally distributed float32 noise of `shape` for each sample. It reads no column."""

    takes = (Form.STORED,)
    reads_field_column = False

    shape: Positive | tuple[Positive, ...]
    mean: float = 0.0
    std: PositiveFloat = 1.0

    def bytes_made(self) -> int:
        return 4 * (self.shape if isinstance(self.shape, int) else math.prod(self.shape))


class Text(ValueOp, frozen=True, tag="text"):
    """Decode bytes to strings with `encoding`."""

    encoding: Name = "utf-8"


class Pad(ValueOp, frozen=True, tag="pad"):
    """Pad the end of each sample with `value`, to `length` or to the longest in the batch.

    For a field called NAME, the unpadded lengths are added as the field `NAME_length`. Images are
    padded at the bottom and right, `length` may be (height, width), and the unpadded sizes are
    added as `NAME_size`.
    """

    takes = (*_ARRAY_FORMS, Form.ERASED)
    gives = Form.FINAL

    value: int | float = 0
    length: Size | None = None


class Ragged(ValueOp, frozen=True, tag="ragged"):
    """Deliver a list with one array per sample, so that the samples' shapes may differ."""

    takes = (*_ARRAY_FORMS, Form.ERASED)
    gives = Form.FINAL


class Boxes(ValueOp, frozen=True, tag="boxes"):
    """Bounding boxes as float32 (left, top, right, bottom) in the output pixels of field `image`.

    `columns` names the four coordinates in that order, or one column with four numbers per box.
    `stored_as` says whether the columns hold pixels or fractions of the image's width and height.
    `size_column` holds the (height, width) that each sample's boxes were drawn on. An image of
    another size is a bad sample. (1, 1) stands for fractions, and (0, 0) for an unknown size.
    Boxes are clipped to the image, and dropped if no area is left.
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
    size_column: Name | None = None

    def check(self) -> None:
        if len(self.columns) not in (1, 4):
            self.refuse("columns", "must name one column or four")

    def extra_columns(self) -> tuple[str, ...]:
        return (*self.columns, self.size_column) if self.size_column else self.columns

    def field_needed(self) -> tuple[str, tuple[type[BaseOp], ...]]:
        return self.image, (Decode, RawPixels)


class OriginalSize(ValueOp, frozen=True, tag="original_size"):
    """The int64 (height, width) of the field `image` as decoded, before any crop or resize."""

    takes = (Form.STORED,)
    reads_field_column = False

    image: Name = "image"

    def field_needed(self) -> tuple[str, tuple[type[BaseOp], ...]]:
        return self.image, (Decode, RawPixels)


class PerBox(ValueOp, frozen=True, tag="per_box"):
    """One value, such as a class, per box of the field `boxes`. A dropped box loses its value."""

    boxes: Name = "boxes"

    def field_needed(self) -> tuple[str, tuple[type[BaseOp], ...]]:
        return self.boxes, (Boxes,)
