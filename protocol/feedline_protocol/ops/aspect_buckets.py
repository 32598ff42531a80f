"""Aspect-ratio buckets: each image gets one of several sizes, and a batch has only one size."""

from fractions import Fraction
from typing import Annotated, ClassVar

import msgspec

from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import BaseOp, FieldLike, Interpolation, RecipeLike, Side
from feedline_protocol.ops.call import Call
from feedline_protocol.spec import Name

# A sample's bucket is sent as one byte.
_MAX_SIZES = 256


class AspectBuckets(BaseOp, frozen=True, tag="aspect_buckets"):
    """Resize and crop to the (height, width) in `sizes` that is nearest in aspect ratio.

    The loader then makes each batch from images of one size.

    random_crop: Crop at a random position, instead of the centre.
    size_columns: The columns that hold each image's height and width. Without them, the server
    reads every image once in advance.
    """

    _rules: ClassVar = {
        "sizes": f"must be 1 to {_MAX_SIZES} pairs of (height, width), such as "
        "[(512, 512), (448, 576)] or ops.aspect_sizes(512)",
        "size_columns": "must name two columns: (height, width)",
    }

    sizes: Annotated[
        tuple[tuple[Side, Side], ...], msgspec.Meta(min_length=1, max_length=_MAX_SIZES)
    ]
    interpolation: Interpolation = "bilinear"
    random_crop: bool = False
    size_columns: tuple[Name, Name] | None = None

    def check(self) -> None:
        if len({Fraction(*size) for size in self.sizes}) < len(self.sizes):
            self.refuse("sizes", "must all differ in aspect ratio")

    def check_place(self, field: FieldLike, recipe: RecipeLike) -> None:
        if sum(isinstance(op, AspectBuckets) for each in recipe.fields for op in each.ops) > 1:
            raise RecipeError("A recipe can have only one AspectBuckets, which groups its batches.")
        if any(isinstance(op, Call) for op in field.ops[: field.ops.index(self)]):
            raise RecipeError(f"Field {field.name!r}: put AspectBuckets before any Call.")


def aspect_sizes(side: int, step: int = 64, max_ratio: float = 2.0) -> list[tuple[int, int]]:
    """Sizes for `AspectBuckets`, from wide to tall, with at most the area of a square of `side`.

    Heights and widths are multiples of `step`, and neither is over `max_ratio` times the other.
    """
    if not (1 <= step <= side and max_ratio >= 1):
        raise RecipeError(
            "aspect_sizes needs a step from 1 to side, and a max_ratio of 1 or more, but got "
            f"side={side}, step={step} and max_ratio={max_ratio}."
        )
    square = side // step * step
    wide = [(short, side**2 // short // step * step) for short in range(step, square + 1, step)]
    wide = [(short, long) for short, long in wide if short < long <= max_ratio * short]
    return [*wide, (square, square), *((long, short) for short, long in reversed(wide))]
