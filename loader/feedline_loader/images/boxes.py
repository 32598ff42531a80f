"""Reading one image's boxes from its columns. `ops.Boxes` and `feedline check` both do it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.errors import SampleError
from feedline_protocol.ops import Boxes

# Coordinates stored as fractions of the image often exceed 1 a little. A value above this limit is
# almost certainly in pixels, and is reported as an error.
_MAX_FRACTION = 2


def boxes_in_pixels(
    op: Boxes, columns: Sequence[NDArray[Any]], size: Sequence[int], annotated_size: Any = None
) -> NDArray[np.float64]:
    """(left, top, right, bottom) for each box of an image whose (height, width) is `size`."""
    counts = [values.size for values in columns]
    if len(set(counts)) > 1 or sum(counts) % 4:
        raise SampleError(f"its box columns hold {counts} values, not four for each box")
    xyxy = np.stack([values.ravel() for values in columns], axis=1).reshape(-1, 4).astype(float)
    if not (is_box := (xyxy[:, :2] <= xyxy[:, 2:]).all(axis=1)).all():
        raise SampleError(
            f"its box {xyxy[~is_box][0].round(4).tolist()} is not (left, top, right, bottom); "
            "check the order of the box columns"
        )
    height, width = size
    stated = [0, 0] if annotated_size is None else np.ravel(annotated_size).tolist()
    if op.stored_as == "fractions" or stated == [1, 1]:
        if (xyxy > _MAX_FRACTION).any():
            raise SampleError(
                f"a box reaches {xyxy.max():g}, which is not a fraction of the image; "
                'set stored_as="pixels"'
            )
        return np.asarray(xyxy * (width, height, width, height))
    if all(stated) and stated != [height, width]:
        is_turned = stated == [width, height]
        raise SampleError(
            f"it is {height} x {width}, but its boxes are for {' x '.join(map(str, stated))}; "
            + ("if EXIF rotates it, change exif=" if is_turned else "correct the annotations")
        )
    return xyxy
