"""The optional parts of a recipe for training a classifier."""

from collections.abc import Sequence
from typing import Literal

from feedline.presets._parts import label_field
from feedline_protocol import ops
from feedline_protocol.errors import RecipeError
from feedline_protocol.ops.base import Interpolation
from feedline_protocol.ops.values import DType
from feedline_protocol.recipe import Field

Augment = Literal["randaugment", "trivialaugment"] | ops.RandAugment | ops.TrivialAugmentWide


def augmenting(augment: Augment | None, interpolation: Interpolation) -> tuple[ops.Op, ...]:
    if augment is None:
        return ()
    if isinstance(augment, ops.RandAugment | ops.TrivialAugmentWide):
        return (augment,)
    if augment not in ("randaugment", "trivialaugment"):
        raise RecipeError(
            "augment must be 'randaugment', 'trivialaugment', one of those two ops or None, but "
            f"is {augment!r}"
        )
    policy = ops.RandAugment if augment == "randaugment" else ops.TrivialAugmentWide
    return (policy(interpolation="nearest" if interpolation == "nearest" else "bilinear"),)


def classified(
    image: Sequence[ops.Op],
    *,
    erase: float,
    mixup: float,
    cutmix: float,
    label_smoothing: float,
    num_classes: int | None,
    label_dtype: DType | None,
    label_offset: int = 0,
) -> list[Field]:
    """The fields `image` and `label`. Mixing or smoothing makes the labels soft."""
    steps = [*image, ops.RandomErasing(erase)] if erase else [*image]
    if mixup and cutmix:
        steps.append(ops.MixUpOrCutMix(mixup, cutmix))
    elif mixup or cutmix:
        steps.append(ops.MixUp(mixup) if mixup else ops.CutMix(cutmix))
    if not (mixup or cutmix or label_smoothing):
        return [Field("image", tuple(steps)), label_field(label_offset, label_dtype)]
    if label_dtype is not None and ops.Cast(label_dtype).dtype != "float32":
        raise RecipeError(
            "label_dtype must be 'float32' or None with mixup, cutmix or label_smoothing, which "
            f"make soft labels, but is {label_dtype!r}"
        )
    label = (*label_field(label_offset).ops, ops.SoftLabels(num_classes, label_smoothing))
    return [Field("image", tuple(steps)), Field("label", label)]
