"""Ops that paint over finished images, and the soft labels that go with mixed ones."""

from typing import TYPE_CHECKING, Annotated, Literal

import msgspec

from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import BaseOp, Form
from feedline_protocol.ops.geometry import Fraction
from feedline_protocol.ops.images import Decode, Normalize, RawPixels
from feedline_protocol.ops.values import Cast, Offset, ValueOp
from feedline_protocol.spec import Name, Positive, PositiveFloat, Probability

if TYPE_CHECKING:
    from feedline_protocol.recipe import Field, Recipe

Alpha = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
_IMAGES = (Form.PIXELS, Form.TENSOR, Form.ERASED)


class RandomErasing(BaseOp, frozen=True, tag="random_erasing"):
    """With probability `p`, overwrite a rectangle of a random area and height-to-width ratio.

    `value` is in the finished image's units: one number, one a channel, or "random" for standard
    normal noise.
    """

    takes = _IMAGES
    gives = Form.ERASED

    p: Probability = 0.5
    scale: tuple[Probability, Fraction] = (0.02, 0.33)
    ratio: tuple[PositiveFloat, PositiveFloat] = (0.3, 3.3)
    value: float | tuple[float, ...] | Literal["random"] = 0.0

    def check(self) -> None:
        self.check_range("scale")
        self.check_range("ratio")

    def check_place(self, field: "Field", recipe: "Recipe") -> None:
        loader = field.ops[0]
        assert isinstance(loader, Decode | RawPixels)
        values = self.value if isinstance(self.value, tuple) else (self.value,)
        if len(values) not in (1, loader.channels):
            self.refuse("value", f"must have 1 value or {loader.channels}, one a channel")
        types = ["uint8", *(op.dtype for op in field.ops if isinstance(op, Cast))]
        is_float = field.has(Normalize) or types[-1] != "uint8"
        if not is_float and not all(value in range(256) for value in values):
            self.refuse("value", "must be a whole number from 0 to 255 for a uint8 image")


class SoftLabels(ValueOp, frozen=True, tag="soft_labels"):
    """A class as one float32 weight for each class, with `smoothing` of it spread over them all.

    `num_classes` is the source's, unless given. Labels that are one flag a class are kept so.
    """

    gives = Form.FINAL

    num_classes: Positive | None = None
    smoothing: Probability = 0.0

    def bytes_made(self) -> int:
        return 4 * (self.num_classes or 0)

    def check_place(self, field: "Field", recipe: "Recipe") -> None:
        if self.num_classes is None and (field.has(Offset) or field.source_column() != "label"):
            self.refuse("num_classes", "must be given for any but the source's labels as they are")


class Mixing(BaseOp, frozen=True, kw_only=True):
    """With probability `p` a batch is mixed: each row with the one before it, all by one share.

    The fields named in `labels` end in SoftLabels, and are mixed by the same share.
    """

    takes = _IMAGES
    gives = Form.FINAL

    p: Probability = 1.0
    labels: tuple[Name, ...] = ("label",)

    def check(self) -> None:
        if len(set(self.labels)) < len(self.labels):
            self.refuse("labels", "must name no field twice")

    def check_place(self, field: "Field", recipe: "Recipe") -> None:
        name = type(self).__name__
        if (recipe.batch_size or 1) < 2:
            recipe.refuse("batch_size", f"must be 2 or more for {name} to pair rows")
        if not {each.name for each in recipe.fields if each.has(SoftLabels)} >= set(self.labels):
            self.refuse("labels", "must name fields that end in SoftLabels")
        for other in recipe.fields:
            for op in other.ops:
                if (needed := op.field_needed()) and needed[0] == field.name:
                    raise RecipeError(
                        f"Field {other.name!r}: {type(op).__name__} cannot follow an image "
                        f"through {name}. Remove one of the two."
                    )
                if other is not field and isinstance(op, Mixing) and {*op.labels} & {*self.labels}:
                    self.refuse("labels", f"must name no field that {other.name!r} mixes too")


class MixUp(Mixing, frozen=True, tag="mixup"):
    """Blend images, by a share drawn from Beta(alpha, alpha)."""

    alpha: Alpha = 1.0


class CutMix(Mixing, frozen=True, tag="cutmix"):
    """Paste in a rectangle of another image, its share of the area from Beta(alpha, alpha)."""

    alpha: Alpha = 1.0


class MixUpOrCutMix(Mixing, frozen=True, tag="mixup_or_cutmix"):
    """One or the other for each batch, with these alphas."""

    mixup: Alpha = 1.0
    cutmix: Alpha = 1.0
    cutmix_chance: Probability = 0.5
