"""Ops that pick at random which augmentations each image gets, and run only those on it."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from feedline_loader.ops.adjust import filters, levels
from feedline_loader.ops.adjust.blend_and_hue import BlendMode, blend
from feedline_loader.ops.affine import affine_matrices, warp
from feedline_loader.planning.draws import Draws, Floats, with_draw_keys
from feedline_loader.planning.field import IMAGE_OPS, image_op
from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import Sizes
from feedline_protocol import ops
from feedline_protocol.ops.geometry import Colour

# A random index selects from this array, so reordering it would change the results for a given
# seed. The operations from ShearX to Sharpness get a magnitude with a random sign.
OPERATIONS = np.array([
    "Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color",
    "Contrast", "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize",
])  # fmt: skip
_GEOMETRIC = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDS = {
    "Brightness": BlendMode.BRIGHTNESS,
    "Color": BlendMode.SATURATION,
    "Contrast": BlendMode.CONTRAST,
}

Names = NDArray[np.str_]


@image_op(ops.RandomApply)
def random_apply(op: ops.RandomApply, plan: ImagePlan, draws: Draws) -> None:
    with plan.only(draws.chance(op.p)):
        for inner, key in with_draw_keys(op.ops):
            IMAGE_OPS[type(inner)](inner, plan, draws.substream(*key))


@image_op(ops.RandAugment)
def rand_augment(op: ops.RandAugment, plan: ImagePlan, draws: Draws) -> None:
    for _ in range(op.num_ops):
        apply_operations(plan, *draw_operation(op, plan.size, draws), op.interpolation, op.fill)


@image_op(ops.TrivialAugmentWide)
def trivial_augment_wide(op: ops.TrivialAugmentWide, plan: ImagePlan, draws: Draws) -> None:
    apply_operations(plan, *draw_operation(op, plan.size, draws), op.interpolation, op.fill)


def draw_operation(
    op: ops.RandAugment | ops.TrivialAugmentWide, size: Sizes, draws: Draws
) -> tuple[Names, Floats]:
    """One operation per row, and its magnitude in torchvision's units."""
    names = OPERATIONS[draws.integers(len(OPERATIONS))]
    # The effect of each operation at the highest magnitude. Translation is in pixels, as (y, x).
    if isinstance(op, ops.RandAugment):
        shear, degrees, factor, bits_lost = 0.3, 30, 0.9, 4
        translation = 150 / 331 * size.astype(np.float64)
        bins = np.full(draws.rows, op.magnitude)
    else:
        shear, degrees, factor, bits_lost = 0.99, 135, 0.99, 6
        translation = np.full(size.shape, 32.0)
        bins = draws.integers(op.num_magnitude_bins)
    strength = bins / (op.num_magnitude_bins - 1)
    signed = np.where(draws.chance(0.5), -strength, strength)
    magnitudes = {
        **dict.fromkeys(("ShearX", "ShearY"), signed * shear),
        "TranslateX": signed * translation[:, 1],
        "TranslateY": signed * translation[:, 0],
        "Rotate": signed * degrees,
        **dict.fromkeys((*_BLENDS, "Sharpness"), signed * factor),
        "Posterize": np.rint(8 - strength * bits_lost),
        "Solarize": 1 - strength,
    }
    return names, np.select([names == name for name in magnitudes], list(magnitudes.values()))


def apply_operations(
    plan: ImagePlan,
    names: Names,
    magnitudes: Floats,
    interpolation: Literal["nearest", "bilinear"],
    fill: Colour,
) -> None:
    def magnitude(*wanted: str) -> Floats:
        return np.where(np.isin(names, wanted), magnitudes, 0.0)

    with plan.only(np.isin(names, _GEOMETRIC)):
        matrices = affine_matrices(
            plan.size,
            angle=-magnitude("Rotate"),
            translate=np.trunc(np.column_stack([magnitude("TranslateY"), magnitude("TranslateX")])),
            shear_x=np.degrees(np.arctan(magnitude("ShearX"))),
            shear_y=np.degrees(np.arctan(magnitude("ShearY"))),
            # A rotation is about the image's middle, and a shear about its top left corner.
            centre=plan.size / 2 * (names == "Rotate")[:, None],
        )
        warp(plan, matrices, interpolation, fill)
    with plan.only(np.isin(names, list(_BLENDS))):
        modes = np.select([names == name for name in _BLENDS], list(_BLENDS.values()))
        blend(plan, modes, 1 + magnitude(*_BLENDS))
    with plan.only(names == "Sharpness"):
        filters.sharpen(plan, 1 + magnitude("Sharpness"))
    with plan.only(names == "Posterize"):
        levels.posterize(plan, magnitude("Posterize").astype(np.int64))
    with plan.only(names == "Solarize"):
        levels.solarize(plan, 255 * magnitude("Solarize"))
    with plan.only(names == "AutoContrast"):
        levels.autocontrast(plan)
    with plan.only(names == "Equalize"):
        levels.equalize(plan)
