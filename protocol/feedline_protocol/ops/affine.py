"""Ops that rotate, shear and translate an image. Angles are in degrees, as in torchvision."""

from typing import Annotated, Literal

import msgspec

from feedline_protocol.ops.base import BaseOp
from feedline_protocol.ops.geometry import Colour
from feedline_protocol.spec import TWO_ITEMS, Probability

Angles = float | Annotated[tuple[float, ...], TWO_ITEMS]
"""(low, high), or one number d for (-d, d)."""
Scale = Annotated[float, msgspec.Meta(ge=0.001, le=1000)]


def angle_range(angles: Angles) -> tuple[float, float]:
    """An angle parameter as (low, high)."""
    return (angles[0], angles[1]) if isinstance(angles, tuple) else (-angles, angles)


def _check_angles(op: BaseOp, parameter: str) -> None:
    angles = getattr(op, parameter)
    if max(map(abs, angle_range(angles))) > 720:
        op.refuse(parameter, "must be within 720 degrees either way")
    if isinstance(angles, tuple):
        op.check_range(parameter)
    elif angles < 0:
        op.refuse(parameter, "must be 0 or more, or (low, high)")


class RandomRotation(BaseOp, frozen=True, tag="random_rotation"):
    """Rotate anticlockwise about the centre by an angle from `degrees`: (low, high), or d for ±d.

    With `expand`, the image grows to keep its corners. Empty areas get the pixel value `fill`.
    """

    degrees: Angles
    interpolation: Literal["nearest", "bilinear"] = "nearest"
    expand: bool = False
    fill: Colour = 0

    def check(self) -> None:
        _check_angles(self, "degrees")


class RandomAffine(BaseOp, frozen=True, tag="random_affine"):
    """Shear, rotate clockwise and scale about the centre, then translate by whole pixels.

    `degrees`, `shear` and `shear_y` are angles: (low, high), or d for ±d. `translate` is the
    largest shift, as fractions of (width, height). Empty areas get the pixel value `fill`.
    """

    degrees: Angles = 0.0
    translate: tuple[Probability, Probability] = (0.0, 0.0)
    scale: tuple[Scale, Scale] = (1.0, 1.0)
    shear: Angles = 0.0
    shear_y: Angles = 0.0
    interpolation: Literal["nearest", "bilinear"] = "nearest"
    fill: Colour = 0

    def check(self) -> None:
        self.check_range("scale")
        _check_angles(self, "degrees")
        for parameter in ("shear", "shear_y"):
            _check_angles(self, parameter)
            if max(map(abs, angle_range(getattr(self, parameter)))) > 89:
                self.refuse(parameter, "must be within 89 degrees either way")
