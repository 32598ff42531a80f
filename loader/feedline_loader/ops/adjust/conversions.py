"""Passing values and images to and from DALI and the C kernel."""

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from nvidia.dali import fn, math, types

from feedline_loader.planning.image_plan import ImagePlan
from feedline_loader.planning.steps import Array


def per_row(plan: ImagePlan, values: ArrayLike, dtype: DTypeLike = np.float32) -> Array:
    return np.full(len(plan.size), values, dtype)


def floor_to_uint8(levels: Any) -> Any:
    """Pillow rounds down, whereas DALI's cast rounds to the nearest level."""
    return fn.cast(math.floor(levels), dtype=types.UINT8)


def run_kernel(function_name: str, image: Array, *arguments: Any) -> Array:
    output = np.empty(image.shape, np.uint8)
    getattr(_import_kernel(), function_name)(np.ascontiguousarray(image), output, *arguments)
    return output


@cache
def _import_kernel() -> ModuleType:
    """Imported late, because the kernel may not be built and only the tuned CPU engine needs it."""
    from feedline_loader.engines.cpu import _kernel

    return _kernel
