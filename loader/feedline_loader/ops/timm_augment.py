"""timm's RandAugment and AutoAugment, whose operations and magnitudes are not torchvision's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from feedline_loader.ops.adjust import filters, levels
from feedline_loader.ops.adjust.blend_and_hue import BlendMode, blend
from feedline_loader.ops.affine import affine_matrices, warp, warp_like_pillow
from feedline_loader.planning.draws import Draws, Floats
from feedline_loader.planning.field import image_op
from feedline_loader.planning.image_plan import ImagePlan
from feedline_protocol import ops
from feedline_protocol.ops.timm_policies import TOP_MAGNITUDE, Policy, parse_policy

_GEOMETRIC = ("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel")
_BLENDS = {
    "Brightness": BlendMode.BRIGHTNESS,
    "Color": BlendMode.SATURATION,
    "Contrast": BlendMode.CONTRAST,
}
_ENHANCEMENTS = (*_BLENDS, "Sharpness")

_Amount = Callable[[Floats, Floats], Floats]
"""Takes the magnitude as a fraction of TOP_MAGNITUDE, and a uniform random number."""


def _either_sign(limit: float) -> _Amount:
    return lambda level, random: np.where(random < 0.5, -limit, limit) * level


# For each operation: the adjustment that it makes, and by how much.
_OPERATIONS: dict[str, tuple[str, _Amount]] = {
    "AutoContrast": ("AutoContrast", lambda level, _: 0 * level),
    "Equalize": ("Equalize", lambda level, _: 0 * level),
    "Rotate": ("Rotate", _either_sign(30)),
    **{name: (name, _either_sign(0.3)) for name in ("ShearX", "ShearY")},
    **{name: (name, _either_sign(0.45)) for name in ("TranslateXRel", "TranslateYRel")},
    **{name: (name, lambda level, _: 0.1 + 1.8 * level) for name in _ENHANCEMENTS},
    **{
        f"{name}Increasing": (name, lambda *draw: np.maximum(1 + _either_sign(0.9)(*draw), 0.1))
        for name in _ENHANCEMENTS
    },
    "Desaturate": ("Color", lambda level, _: np.maximum(0.5 - 0.5 * level, 0)),
    "Posterize": ("Posterize", lambda level, _: np.floor(4 * level)),
    "PosterizeIncreasing": ("Posterize", lambda level, _: 4 - np.floor(4 * level)),
    "PosterizeOriginal": ("Posterize", lambda level, _: 4 + np.floor(4 * level)),
    "Invert": ("Solarize", lambda level, _: 0 * level),
    "Solarize": ("Solarize", lambda level, _: np.floor(256 * level)),
    "SolarizeIncreasing": ("Solarize", lambda level, _: 256 - np.floor(256 * level)),
    "SolarizeAdd": ("SolarizeAdd", lambda level, _: np.minimum(np.floor(110 * level), 128)),
    "GaussianBlur": ("Blur", lambda level, _: np.minimum(0.1 + 1.9 * level, 2)),
    "GaussianBlurRand": ("Blur", lambda level, random: 0.1 + (2 * level - 0.1) * random),
}


@dataclass(frozen=True)
class Layer:
    """At most one adjustment for each row."""

    rows: dict[str, NDArray[np.bool_]]
    """The rows that get each adjustment. The keys are the same in every batch."""
    amounts: Floats


@image_op(ops.TimmAugment)
def timm_augment(op: ops.TimmAugment, plan: ImagePlan, draws: Draws) -> None:
    for index, layer in enumerate(draw_layers(parse_policy(op.policy), draws)):
        apply_layer(op, plan, layer, draws.substream("filter", index))


def apply_layer(op: ops.TimmAugment, plan: ImagePlan, layer: Layer, draws: Draws) -> None:
    _move_pixels(op, plan, layer, draws)
    _change_colours(plan, layer)


def draw_layers(policy: Policy, draws: Draws) -> Iterator[Layer]:
    count = len(policy.sub_policies)
    if policy.weights is None:
        picked = (draws.uniforms(policy.picks) * count).astype(np.int64)
    else:
        # Sorting by exponential waiting times draws without replacement.
        waits = -np.log1p(-draws.uniforms(count)) / policy.weights
        picked = waits.argsort(axis=1)[:, : policy.picks]
    for indices in picked.T:
        for operations in zip(*policy.sub_policies, strict=True):
            names, probabilities, magnitudes = map(np.array, zip(*operations, strict=True))
            drawn = np.where(draws.uniform() < probabilities[indices], names[indices], "")
            level = _draw_magnitudes(policy, magnitudes[indices], draws) / TOP_MAGNITUDE
            random = draws.uniform()
            layer = Layer({}, np.zeros(draws.rows))
            for name in dict.fromkeys(names.tolist()):
                (adjustment, amount), rows = _OPERATIONS[name], drawn == name
                layer.rows[adjustment] = rows | layer.rows.get(adjustment, False)
                layer.amounts[rows] = amount(level[rows], random[rows])
            yield layer


def _draw_magnitudes(policy: Policy, nominal: Floats, draws: Draws) -> Floats:
    if math.isinf(policy.magnitude_std):
        drawn = nominal * draws.uniform()
    else:
        drawn = nominal + policy.magnitude_std * draws.normals(1)[:, 0]
    return np.clip(drawn, 0, policy.max_magnitude)


def _move_pixels(op: ops.TimmAugment, plan: ImagePlan, layer: Layer, draws: Draws) -> None:
    if not (used := [layer.rows[name] for name in _GEOMETRIC if name in layer.rows]):
        return
    degrees, shear_x, shear_y, left, up = (
        layer.amounts * layer.rows.get(name, False) for name in _GEOMETRIC
    )
    matrices = affine_matrices(
        plan.size,
        angle=-degrees,
        translate=-np.column_stack([up, left]) * plan.size,
        shear_x=np.degrees(np.arctan(shear_x)),
        shear_y=np.degrees(np.arctan(shear_y)),
        # A rotation is about the image's middle, and a shear about its top left corner.
        centre=plan.size / 2 * (degrees != 0)[:, None],
    )
    is_moved = np.logical_or.reduce(used)
    if op.interpolation == "random":
        is_bicubic = draws.chance(0.5)
        with plan.only(is_moved & is_bicubic):
            warp_like_pillow(plan, matrices, "bicubic", op.fill)
        with plan.only(is_moved & ~is_bicubic):
            warp_like_pillow(plan, matrices, "bilinear", op.fill)
        return
    with plan.only(is_moved):
        if op.interpolation == "nearest":
            warp(plan, matrices, "nearest", op.fill)
        else:
            warp_like_pillow(plan, matrices, op.interpolation, op.fill)


def _change_colours(plan: ImagePlan, layer: Layer) -> None:
    amounts = layer.amounts
    if blends := {mode: layer.rows[name] for name, mode in _BLENDS.items() if name in layer.rows}:
        with plan.only(np.logical_or.reduce(list(blends.values()))):
            blend(plan, np.select(list(blends.values()), list(blends)), amounts)
    for name, rows in layer.rows.items():
        if name == "Solarize":
            rows = rows & (amounts < 256)
        with plan.only(rows):
            match name:
                case "AutoContrast":
                    levels.autocontrast(plan)
                case "Equalize":
                    levels.equalize(plan)
                case "Posterize":
                    levels.posterize(plan, np.clip(amounts, 0, 8).astype(np.int64))
                case "Solarize":
                    levels.solarize(plan, np.clip(amounts, 0, 255))
                case "SolarizeAdd":
                    levels.brighten_dark_half(plan, np.clip(amounts, 0, 128))
                case "Sharpness":
                    filters.sharpen(plan, amounts)
                case "Blur":
                    filters.blur_like_pillow(plan, amounts)
