"""Random erasing, MixUp and CutMix, and the soft labels that mixed images need."""

from typing import Annotated, Literal

import msgspec

from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import BaseOp, FieldLike, Form, RecipeLike
from feedline_protocol.ops.call import Call
from feedline_protocol.ops.geometry import Fraction
from feedline_protocol.ops.images import Decode, Normalize, RawPixels
from feedline_protocol.ops.values import Cast, Offset, ValueOp
from feedline_protocol.spec import Name, Positive, PositiveFloat, Probability

Alpha = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
_IMAGE_FORMS = (Form.PIXELS, Form.TENSOR, Form.ERASED)


class RandomErasing(BaseOp, frozen=True, tag="random_erasing"):
    """With probability `p`, overwrite a random rectangle with `value`.

    `scale` bounds the rectangle's share of the area, and `ratio` its height divided by width.
    `value` is in the output's units: one number, one per channel, "random" for N(0, 1) noise, or
    "random_colour" for one such value per channel. An erased image gets from 1 to `max_count`
    rectangles, which share the area.
    """

    takes = _IMAGE_FORMS
    gives = Form.ERASED

    p: Probability = 0.5
    scale: tuple[Probability, Fraction] = (0.02, 0.33)
    ratio: tuple[PositiveFloat, PositiveFloat] = (0.3, 3.3)
    value: float | tuple[float, ...] | Literal["random", "random_colour"] = 0.0
    max_count: Annotated[int, msgspec.Meta(ge=1, le=16)] = 1

    def check(self) -> None:
        self.check_range("scale")
        self.check_range("ratio")

    def check_place(self, field: FieldLike, recipe: RecipeLike) -> None:
        if field.has(Call):
            return  # The function decides the channels and the type.
        decode_op = field.ops[0]
        assert isinstance(decode_op, Decode | RawPixels)
        values = self.value if isinstance(self.value, tuple) else (self.value,)
        if len(values) not in (1, decode_op.channels):
            self.refuse("value", f"must have 1 value or {decode_op.channels}, one per channel")
        dtypes = ["uint8", *(op.dtype for op in field.ops if isinstance(op, Cast))]
        is_float = field.has(Normalize) or dtypes[-1] != "uint8"
        if not is_float and not all(value in range(256) for value in values):
            self.refuse("value", "must be a whole number from 0 to 255 for a uint8 image")


class SoftLabels(ValueOp, frozen=True, tag="soft_labels"):
    """Convert a class index to one float32 weight per class, with label `smoothing`.

    `num_classes` defaults to the source's number of classes, but must be given if the field has an
    Offset or reads a column other than `label`. A label that already holds a 0/1 flag for each
    class is not converted, only smoothed. A list of classes becomes such flags.
    """

    gives = Form.FINAL

    num_classes: Positive | None = None
    smoothing: Probability = 0.0

    def bytes_made(self) -> int:
        return 4 * (self.num_classes or 0)

    def check_place(self, field: FieldLike, recipe: RecipeLike) -> None:
        if self.num_classes is None and (field.has(Offset) or field.source_column() != "label"):
            self.refuse("num_classes", "must be given with Offset, or if the column is not 'label'")


class Mixing(BaseOp, frozen=True, kw_only=True):
    """The base of the ops that mix each row with the previous row, by one ratio for the batch."""

    takes = _IMAGE_FORMS
    gives = Form.FINAL

    p: Probability = 1.0
    labels: tuple[Name, ...] = ("label",)

    def check(self) -> None:
        if len(set(self.labels)) < len(self.labels):
            self.refuse("labels", "must not name a field twice")

    def check_place(self, field: FieldLike, recipe: RecipeLike) -> None:
        name = type(self).__name__
        if (recipe.batch_size or 1) < 2:
            recipe.refuse("batch_size", f"must be 2 or more for {name} to pair rows")
        if set(self.labels) - {other.name for other in recipe.fields if other.has(SoftLabels)}:
            self.refuse("labels", "must name fields that end in SoftLabels")
        for other in recipe.fields:
            for op in other.ops:
                if (needed := op.field_needed()) and needed[0] == field.name:
                    raise RecipeError(
                        f"Field {other.name!r}: {type(op).__name__} must stay aligned with the "
                        f"image, but {name} mixes that image with another. Remove one of the two."
                    )
                if other is not field and isinstance(op, Mixing) and {*op.labels} & {*self.labels}:
                    self.refuse("labels", f"must not name a field that {other.name!r} also mixes")


class MixUp(Mixing, frozen=True, tag="mixup"):
    """Blend each image with the one before it in the batch, by a ratio from Beta(alpha, alpha).

    `p` is the probability that a batch is mixed. `labels` names the SoftLabels fields to mix too.
    """

    alpha: Alpha = 1.0


class CutMix(Mixing, frozen=True, tag="cutmix"):
    """Paste into each image a rectangle from the image before it in the batch.

    The rectangle's share of the image's area is drawn from Beta(alpha, alpha).
    `p` is the probability that a batch is mixed. `labels` names the SoftLabels fields to mix too.
    """

    alpha: Alpha = 1.0


class MixUpOrCutMix(Mixing, frozen=True, tag="mixup_or_cutmix"):
    """Apply CutMix to a batch with probability `cutmix_chance`, and MixUp otherwise.

    `mixup` and `cutmix` are the `alpha` of each op. `p` and `labels` are as in MixUp.
    """

    mixup: Alpha = 1.0
    cutmix: Alpha = 1.0
    cutmix_chance: Probability = 0.5
