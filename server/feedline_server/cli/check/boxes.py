"""Finding the boxes that are empty or outside their image."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline_loader.images.boxes import boxes_in_pixels
from feedline_loader.sources.base import Source
from feedline_protocol.errors import SampleError
from feedline_protocol.ops import Boxes
from feedline_protocol.recipe import Recipe

_USUAL_OPS = (Boxes(("boxes",), "pixels", size_column="annotated_size"), Boxes())
_ROUNDING_PIXELS = 0.5


def find_box_ops(source: Source, recipe: Recipe | None) -> list[Boxes]:
    """The recipe's Boxes ops or, without a recipe, the one for the columns that the source has."""
    if recipe:
        return [op for field in recipe.fields for op in field.ops if isinstance(op, Boxes)]
    return [op for op in _USUAL_OPS if set(op.extra_columns()) <= set(source.columns())]


def find_bad_boxes(op: Boxes, values: dict[str, Any], size: tuple[int, int]) -> Iterator[str]:
    columns = [np.asarray(() if values[name] is None else values[name]) for name in op.columns]
    if any(column.dtype.kind not in "iuf" for column in columns):
        raise SampleError(f"its columns {op.columns} do not hold numbers")
    height, width = size
    for box in boxes_in_pixels(op, columns, size, values.get(op.size_column or "")):
        left, top, right, bottom = box
        if left == right or top == bottom:
            yield f"the box {box.round(1).tolist()} is empty"
        elif max(-left, -top, right - width, bottom - height) > _ROUNDING_PIXELS:
            yield f"the box {box.round(1).tolist()} reaches outside the {width}x{height} image"
