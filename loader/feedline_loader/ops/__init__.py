"""What each op does. Importing a module here registers its ops."""

from feedline_loader.ops import (
    affine,
    boxes,
    colour,
    erasing,
    geometry,
    masks,
    mixing,
    padding,
    policies,
    tensor,
    values,
)

__all__ = [
    "affine",
    "boxes",
    "colour",
    "erasing",
    "geometry",
    "masks",
    "mixing",
    "padding",
    "policies",
    "tensor",
    "values",
]
