"""Comparing the sizes of paired images. `ops.SameGeometry` and `feedline check` both do it."""

import numpy as np
from numpy.typing import NDArray

from feedline_loader.row_errors import reject_rows
from feedline_protocol import ops


def check_sizes(op: ops.SameGeometry, size: NDArray[np.int64], other: NDArray[np.int64]) -> None:
    def explain(row: int) -> str:
        (height, width), (other_height, other_width) = size[row], other[row]
        problem = (
            f"the image paired with {op.image!r} is {height} x {width}, which is not {op.scale} "
            f"times {other_height} x {other_width}"
        )
        if (factor := height // other_height) and (size[row] // factor == other[row]).all():
            return f"{problem}; set scale={factor}"
        if height < other_height and width < other_width:
            return f"{problem}; give the geometry to the smaller image, and let the larger follow"
        return problem

    reject_rows((size // op.scale != other).any(axis=1), explain)
