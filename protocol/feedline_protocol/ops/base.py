"""What all ops share: the forms that a field's value goes through, and which ops take which."""

import enum
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import msgspec

from feedline_protocol.spec import Spec

if TYPE_CHECKING:
    from feedline_protocol.recipe import Field, Recipe

Side = Annotated[int, msgspec.Meta(ge=1, le=65535)]
# Not tuple[Side, Side]: msgspec 0.23 crashes on a fixed tuple in a union with a bounded number.
Size = Side | Annotated[tuple[Side, ...], msgspec.Meta(min_length=2, max_length=2)]
"""One number, or (height, width)."""
Interpolation = Literal["bilinear", "bicubic", "nearest", "bilinear_opencv", "bilinear_tf1"]


class Form(enum.Enum):
    STORED = "a column as it is stored"
    PIXELS = "an image, after Decode or RawPixels and before Normalize, Layout or Cast"
    TENSOR = "an image after Normalize, Layout or Cast"
    ERASED = "an image after RandomErasing"
    VALUES = "numbers"
    FINAL = "a finished value"


class BaseOp(Spec, frozen=True, tag_field="op"):
    takes: ClassVar[tuple[Form, ...]] = (Form.PIXELS,)
    gives: ClassVar[Form] = Form.PIXELS
    reads_field_column: ClassVar[bool] = True
    """False for an op that makes a field's first value by itself."""

    def form_after(self, form: Form) -> Form:
        return self.gives

    def extra_columns(self) -> tuple[str, ...]:
        """The source columns that the op reads, besides its field's own."""
        return ()

    def bytes_made(self) -> int:
        """About how many bytes a sample the op's parameters alone call for."""
        return 0

    def field_needed(self) -> tuple[str, tuple[type["BaseOp"], ...]] | None:
        """An earlier field that the op depends on, and the ops of which it must have one."""
        return None

    def check_place(self, field: "Field", recipe: "Recipe") -> None:
        """Refuse what the op cannot do in this field of this recipe."""


def height_width(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
