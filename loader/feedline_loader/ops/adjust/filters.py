"""Blurring and sharpening."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from nvidia.dali import fn, types

from feedline_loader.ops.adjust.conversions import floor_to_uint8, per_row, run_kernel
from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import Array

# Sigma is clipped to this range, because values far outside it fail in float32. Clipping changes no
# result: the blur already does nothing at the minimum, and is a box filter at the maximum.
_MIN_SIGMA, _MAX_SIGMA = 0.01, 1e6
# Taps with a smaller weight are dropped. Together they change a pixel by far less than one level.
_MIN_TAP_WEIGHT = 1e-5


def blur(plan: ImagePlan, kernel_size: int, sigma: ArrayLike) -> None:
    def build(images: Any, sigma: Any) -> Any:
        return fn.gaussian_blur(images, sigma=sigma, window_size=kernel_size)

    def host(image: Array, sigma: float) -> Array:
        weights = np.exp(-0.5 * (np.arange(kernel_size // 2 + 1) / sigma) ** 2)
        weights = (weights / (2 * weights.sum() - 1)).astype(np.float32)
        return run_kernel("blur", image, weights[weights > _MIN_TAP_WEIGHT])

    plan.apply(build, host=host, sigma=per_row(plan, np.clip(sigma, _MIN_SIGMA, _MAX_SIGMA)))


def blur_like_pillow(plan: ImagePlan, radius: Array) -> None:
    """Pillow's GaussianBlur, for a `radius` of up to 2.

    Pillow's kernel has a variance of `radius ** 2`. A sampled Gaussian has less when it is narrow,
    so this finds the sigma that gives the same variance.
    """
    sigmas, distances = np.linspace(0.15, 2.1, 100), np.arange(-6, 7)
    weights = np.exp(-0.5 * (distances / sigmas[:, None]) ** 2)
    variances = weights @ distances**2 / weights.sum(axis=1)
    blur(plan, len(distances), np.interp(radius**2, variances, sigmas))


def sharpen(plan: ImagePlan, factor: ArrayLike) -> None:
    """`smoothed + factor * (image - smoothed)`, leaving the outermost pixels as they are."""

    def build(images: Any, factor: Any, edge_corners: Any, edge_shapes: Any) -> Any:
        # Pillow smooths over 3 by 3 pixels, and gives the centre pixel a weight of five.
        box = fn.gaussian_blur(images, sigma=_MAX_SIGMA, window_size=3, dtype=types.FLOAT)
        smooth = fn.cast((box * 9.0 + images * 4.0) / 13.0, dtype=types.UINT8)
        detail = fn.erase(
            images * 1.0 - smooth, anchor=edge_corners, shape=edge_shapes, axes=[0, 1]
        )
        return floor_to_uint8(images - detail + factor * detail)

    def host(image: Array, factor: float, *_: Array) -> Array:
        return run_kernel("sharpen", image, factor)

    height, width = plan.size.T
    zero, one = np.zeros_like(height), np.ones_like(height)
    corners = [zero, zero, zero, zero, height - 1, zero, zero, width - 1]
    shapes = [one, width, height, one] * 2
    plan.apply(
        build,
        host=host,
        factor=per_row(plan, factor),
        edge_corners=np.stack(corners, axis=1).astype(np.float32),
        edge_shapes=np.stack(shapes, axis=1).astype(np.float32),
    )
