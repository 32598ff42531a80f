"""Ops that choose at random which transformations each image gets."""

from typing import Annotated, Literal

import msgspec

import feedline_protocol.ops
from feedline_protocol.ops.aspect_buckets import AspectBuckets
from feedline_protocol.ops.base import BaseOp, Form
from feedline_protocol.ops.call import Call
from feedline_protocol.ops.geometry import Colour, Fill
from feedline_protocol.ops.timm_policies import parse_policy
from feedline_protocol.spec import NonNegative, Probability

Bins = Annotated[int, msgspec.Meta(ge=2, le=1000)]
Level = Fill


class RandomApply(BaseOp, frozen=True, tag="random_apply"):
    """With probability `p`, apply all of `ops` to an image. Otherwise apply none of them."""

    # Op includes RandomApply itself, so msgspec must resolve this annotation later.
    ops: "tuple[feedline_protocol.ops.Op, ...]"
    p: Probability = 0.5

    def check(self) -> None:
        if not self.ops:
            self.refuse("ops", "must hold at least one op")
        for op in self.ops:
            if op.field_needed():
                self.refuse(
                    "ops", f"must not hold {type(op).__name__}, which follows another field"
                )
            if isinstance(op, Call):
                self.refuse("ops", "must not hold a Call; let its function draw the chance")
            if isinstance(op, AspectBuckets):
                self.refuse("ops", "must not hold AspectBuckets, which every image needs")
            if Form.PIXELS not in op.takes or op.form_after(Form.PIXELS) is not Form.PIXELS:
                name = type(op).__name__
                self.refuse("ops", f"must each turn pixels into pixels, which {name} does not")


class RandAugment(BaseOp, frozen=True, tag="rand_augment"):
    """Apply `num_ops` operations, drawn at random from the 14 of torchvision's RandAugment.

    `magnitude` sets their strength, from 0 (weakest) to `num_magnitude_bins - 1` (strongest).
    Areas that a rotation, shear or translation leaves empty get the pixel value `fill`.
    """

    num_ops: Annotated[int, msgspec.Meta(ge=0, le=16)] = 2
    magnitude: NonNegative = 9
    num_magnitude_bins: Bins = 31
    interpolation: Literal["nearest", "bilinear"] = "nearest"
    fill: Colour = 0

    def check(self) -> None:
        bins = self.num_magnitude_bins
        if self.magnitude >= bins:
            self.refuse("magnitude", f"must be below num_magnitude_bins ({bins})")


class TrivialAugmentWide(BaseOp, frozen=True, tag="trivial_augment_wide"):
    """Apply one random RandAugment operation, at a random magnitude below `num_magnitude_bins`."""

    num_magnitude_bins: Bins = 31
    interpolation: Literal["nearest", "bilinear"] = "nearest"
    fill: Colour = 0


class TimmAugment(BaseOp, frozen=True, tag="timm_augment"):
    """Apply timm's RandAugment or AutoAugment, given as a string such as "rand-m9-mstd0.5-inc1".

    A "random" `interpolation` is bilinear or bicubic, chosen for each operation. Areas that a
    rotation, shear or translation leaves empty get the pixel value `fill`.
    """

    policy: str
    interpolation: Literal["nearest", "bilinear", "bicubic", "random"] = "random"
    fill: Colour = 128

    def check(self) -> None:
        try:
            parse_policy(self.policy)
        except ValueError as rule:
            self.refuse("policy", str(rule))
