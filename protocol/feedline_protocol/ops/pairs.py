"""Paired images, such as an input and its target."""

from typing import Annotated

import msgspec

from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import BaseOp, FieldLike, Form, Interpolation, RecipeLike
from feedline_protocol.ops.call import Call
from feedline_protocol.ops.geometry import Fill
from feedline_protocol.ops.images import Decode, RawPixels
from feedline_protocol.spec import Name


class SameGeometry(BaseOp, frozen=True, tag="same_geometry"):
    """Repeat the crops, resizes, flips and warps of the field `image`, but not its colour changes.

    This image is `scale` times as high and as wide as that one, before and after. `interpolation`
    replaces the filter of each resize. `fill` is the value of padding and of empty areas.
    """

    image: Name = "image"
    scale: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    interpolation: Interpolation | None = None
    fill: Fill = 0

    def field_needed(self) -> tuple[str, tuple[type[BaseOp], ...]]:
        return self.image, (Decode, RawPixels)

    def check_place(self, field: FieldLike, recipe: RecipeLike) -> None:
        if [type(op) for op in field.ops[1:]].count(SameGeometry) > 1 or field.ops[1] is not self:
            raise RecipeError(
                f"Field {field.name!r}: SameGeometry must come once, directly after "
                f"{type(field.ops[0]).__name__}. Reorder the ops."
            )
        (other,) = (each for each in recipe.fields if each.name == self.image)
        is_after_call = False
        for op in other.ops:
            may_move = op.annotations if isinstance(op, Call) else op.gives is Form.PIXELS
            is_after_call |= isinstance(op, Call)
            if is_after_call and may_move:
                raise RecipeError(
                    f"Field {field.name!r}: SameGeometry cannot repeat what happens to "
                    f"{self.image!r} in or after a Call. If the function moves no pixels, set "
                    "Call(annotations=False), and put it after that field's geometry and colour."
                )
