"""Affine transforms of images. A (2, 3) matrix maps an input point (y, x, 1) to the output.

Points are measured from the image's top left corner, so the first pixel's centre is (0.5, 0.5).
"""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from nvidia.dali import fn, types

from feedline_loader.ops.adjust.conversions import floor_to_uint8, run_kernel
from feedline_loader.ops.geometry import check_fill
from feedline_loader.planning.draws import Draws, Floats
from feedline_loader.planning.field import image_op
from feedline_loader.planning.image_plan import ImagePlan, PointTransform
from feedline_loader.planning.steps import Array, Sizes
from feedline_protocol import ops
from feedline_protocol.ops.affine import angle_range
from feedline_protocol.ops.geometry import Colour

_FILTERS = {"nearest": types.INTERP_NN, "bilinear": types.INTERP_LINEAR}
# Added before rounding down, so that a flat area keeps its level.
_FLOAT_ERROR = 0.001


def warp(
    plan: ImagePlan,
    matrices: Floats,
    interpolation: Literal["nearest", "bilinear"] = "nearest",
    fill: Colour = 0,
    size: Sizes | None = None,
) -> None:
    """Transform each image by its matrix, onto a canvas of `size` (default: the image's size)."""
    inputs = {} if isinstance(fill, int) else {"colour": _colours(plan, fill, np.float32)}

    def build(images: Any, matrix: Any, canvas: Any, colour: Any = None) -> Any:
        geometry = {"matrix": matrix, "size": canvas, "interp_type": _FILTERS[interpolation]}
        if colour is None:
            return fn.warp_affine(images, **geometry, fill_value=fill)
        # DALI fills all channels with one value.
        moved = fn.warp_affine(images - colour, **geometry, fill_value=0)
        return fn.cast(moved + colour, dtype=types.UINT8)

    transform = PointTransform(matrices, plan.size if size is None else size, "warp", interpolation)
    matrix = _output_to_input(transform).astype(np.float32)
    canvas = transform.size.astype(np.float32)
    plan.apply(build, transform, None, matrix=matrix, canvas=canvas, **inputs)


def warp_like_pillow(
    plan: ImagePlan, matrices: Floats, interpolation: Literal["bilinear", "bicubic"], fill: Colour
) -> None:
    """Like `warp`, but the image's edge is not blended into the fill, and levels round down."""
    is_bicubic = interpolation == "bicubic"

    def build(images: Any, matrix: Any, canvas: Any, colour: Any) -> Any:
        geometry = {"size": canvas, "interp_type": types.INTERP_LINEAR, "dtype": types.FLOAT}
        if is_bicubic:
            # DALI has no bicubic warp. A bilinear warp of an enlarged image comes close to one.
            enlarged = fn.resize(images, size=canvas * 2, interp_type=types.INTERP_LANCZOS3)
            moved = fn.warp_affine(enlarged, matrix=matrix * 2, **geometry)
        else:
            moved = fn.warp_affine(images, matrix=matrix, **geometry)
        ones = types.Constant(255).uint8()
        inside = fn.warp_affine(
            images | ones, matrix=matrix, interp_type=types.INTERP_NN, fill_value=0
        )
        return (floor_to_uint8(moved + _FLOAT_ERROR) & inside) | ((inside ^ ones) & colour)

    def host(image: Array, matrix: Array, *_: Array) -> Array:
        return run_kernel("warp", image, matrix.ravel().tolist(), is_bicubic, fill)

    transform = PointTransform(matrices, plan.size, "warp", interpolation)
    matrix = _output_to_input(transform).astype(np.float32)
    canvas, colour = plan.size.astype(np.float32), _colours(plan, fill, np.uint8)
    plan.apply(build, transform, host, matrix=matrix, canvas=canvas, colour=colour)


def _colours(plan: ImagePlan, fill: Colour, dtype: DTypeLike) -> Array:
    """One pixel per row, because DALI cannot use a constant tensor on only a part of a batch."""
    check_fill(plan, fill)
    return np.full((len(plan.size), 1, 1, plan.channels), fill, dtype)


def _output_to_input(transform: PointTransform) -> Floats:
    """The matrices that DALI and the kernel take: from the output to the input, on (x, y)."""
    return transform.inverse_matrix()[:, ::-1][:, :, (1, 0, 2)]


def affine_matrices(
    size: Sizes,
    *,
    angle: ArrayLike = 0.0,
    translate: ArrayLike = 0.0,
    scale: ArrayLike = 1.0,
    shear_x: ArrayLike = 0.0,
    shear_y: ArrayLike = 0.0,
    centre: ArrayLike | None = None,
) -> Floats:
    """As torchvision's `affine`: shear, rotate clockwise and scale about `centre`, then translate.

    Angles are in degrees. `translate` and `centre` are (y, x). `centre` defaults to the middle.
    """
    theta, along_x, along_y = (
        np.broadcast_to(np.radians(value), len(size)) for value in (angle, shear_x, shear_y)
    )
    x_axis = np.stack([np.sin(theta - along_y), np.cos(theta - along_y)], axis=1)
    x_axis /= np.cos(along_y)[:, None]
    y_axis = np.stack([np.cos(theta), -np.sin(theta)], axis=1) - x_axis * np.tan(along_x)[:, None]
    linear = np.stack([y_axis, x_axis], axis=2) * np.reshape(scale, (-1, 1, 1))
    pivot = np.broadcast_to(size / 2 if centre is None else np.asarray(centre), size.shape)
    shift = pivot + np.asarray(translate) - np.einsum("nij,nj->ni", linear, pivot)
    return np.concatenate([linear, shift[:, :, None]], axis=2)


@image_op(ops.RandomRotation)
def random_rotation(op: ops.RandomRotation, plan: ImagePlan, draws: Draws) -> None:
    matrices = affine_matrices(plan.size, angle=-draws.uniform(*angle_range(op.degrees)))
    size = plan.size
    if op.expand:
        # Rounding makes a rotation by 90 degrees exact, so that it only swaps height and width.
        stretch = np.abs(matrices[:, :, :2]).round(12)
        half_extent = np.einsum("nij,nj->ni", stretch, size / 2)
        covering = np.ceil(size / 2 + half_extent) - np.floor(size / 2 - half_extent)
        size = np.where(stretch[:, 0, :1] == 0, size[:, ::-1], covering).astype(np.int64)
        matrices[:, :, 2] += (size - plan.size) / 2
        plan.min_size = (1, 1)
    warp(plan, matrices, op.interpolation, op.fill, size)


@image_op(ops.RandomAffine)
def random_affine(op: ops.RandomAffine, plan: ImagePlan, draws: Draws) -> None:
    matrices = affine_matrices(plan.size, **draw_affine(op, plan.size, draws))
    warp(plan, matrices, op.interpolation, op.fill)


def draw_affine(op: ops.RandomAffine, image: Sizes, draws: Draws) -> dict[str, Floats]:
    return {
        "angle": draws.uniform(*angle_range(op.degrees)),
        "translate": np.rint((2 * draws.uniforms(2) - 1) * op.translate[::-1] * image),
        "scale": draws.uniform(*op.scale),
        "shear_x": draws.uniform(*angle_range(op.shear)),
        "shear_y": draws.uniform(*angle_range(op.shear_y)),
    }
