import numpy as np
from numpy.typing import NDArray

def measure_ordinary(
    blobs: tuple[bytes | memoryview, ...],
    sizes: NDArray[np.int64],
    grey: bool,
    exif: bool,
    max_pixels: int,
    /,
) -> list[int]:
    """Write the sizes of ordinary JPEGs and PNGs, and return the numbers of the other rows."""
