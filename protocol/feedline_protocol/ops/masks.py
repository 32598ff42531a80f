"""Segmentation masks."""

from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import numpy as np

from feedline_protocol.ops.base import BaseOp, Form
from feedline_protocol.ops.images import Decode, RawPixels
from feedline_protocol.ops.values import Pad, ValueOp
from feedline_protocol.spec import Name

if TYPE_CHECKING:
    from feedline_protocol.recipe import Field, Recipe

StoredLabel = Annotated[int, msgspec.Meta(ge=0, le=65535)]
MaskType = Literal["uint8", "int16", "int32", "int64"]


class Mask(ValueOp, frozen=True, tag="mask"):
    """A class for each pixel, [height, width], which goes wherever the `image` field's pixels go.

    The column holds an image file, a list of integers or, with `raw`, one byte a pixel. Where
    the image is padded the mask is `ignore`. `relabel` holds (stored value, class) pairs.
    """

    takes = (Form.STORED,)

    image: Name = "image"
    ignore: int = 255
    dtype: MaskType = "int64"
    relabel: tuple[tuple[StoredLabel, int], ...] = ()
    raw: bool = False

    def check(self) -> None:
        bounds = np.iinfo(self.dtype)
        if not bounds.min <= self.ignore <= bounds.max:
            self.refuse("ignore", f"must fit in {self.dtype}")
        if not all(bounds.min <= label <= bounds.max for _, label in self.relabel):
            self.refuse("relabel", f"must give classes that fit in {self.dtype}")
        if len(dict(self.relabel)) < len(self.relabel):
            self.refuse("relabel", "must name no stored value twice")

    def field_needed(self) -> tuple[str, tuple[type[BaseOp], ...]]:
        return self.image, (Decode, RawPixels)

    def check_place(self, field: "Field", recipe: "Recipe") -> None:
        if isinstance(pad := field.ops[-1], Pad) and pad.value != self.ignore:
            pad.refuse("value", f"must be the mask's ignore value, {self.ignore}")
