from typing import Any

import numpy as np
from numpy.typing import NDArray

def fill(
    output: NDArray[Any],
    key: int,
    epochs: NDArray[np.int64],
    positions: NDArray[np.int64],
    first: int,
    as_floats: bool,
    /,
) -> None:
    """Write each row's values, from number `first` on, into its row of `output`.

    They are uint64 words, or with `as_floats` float64 in [0, 1). All arrays must be contiguous.
    """

def fit_sizes(
    output: NDArray[np.int64],
    images: NDArray[np.int64],
    shares: NDArray[np.float64],
    aspects: NDArray[np.float64],
    /,
) -> None:
    """Write the result of `Candidates.first_that_fits` into `output`. All must be contiguous."""
