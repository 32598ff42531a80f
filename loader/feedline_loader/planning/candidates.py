"""Random rectangles for a crop or an erasure, of which each image takes the first that fits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline_loader.planning.draws import Draws, Floats
from feedline_loader.planning.steps import Sizes, areas

try:
    from feedline_loader.planning._draws import fit_sizes
except ImportError:
    HAS_EXTENSION = False
else:
    HAS_EXTENSION = True

_COUNT = 10


class Candidates(NamedTuple):
    """Each array has a row for each image, and a column for each candidate."""

    shares: Floats
    """The area, as a fraction of the image's area."""
    aspects: Floats
    """Width / height."""

    def sizes(self, image: Sizes) -> tuple[Floats, Floats]:
        """The heights and the widths."""
        area = areas(image)[:, None] * self.shares
        return np.rint(np.sqrt(area / self.aspects)), np.rint(np.sqrt(area * self.aspects))

    def first_that_fits(self, image: Sizes) -> Sizes:
        """The size of the first candidate that is not empty and fits in the image, or zeros."""
        size = np.empty(image.shape, np.int64)
        if HAS_EXTENSION:
            fit_sizes(size, np.ascontiguousarray(image, np.int64), self.shares, self.aspects)
            return size
        sizes = np.stack(self.sizes(image), axis=-1)
        fits = np.all((sizes > 0) & (sizes <= image[:, None]), axis=-1)
        sizes[~fits] = 0
        size[:] = sizes[np.arange(len(image)), fits.argmax(axis=1)]
        return size


def draw_candidates(
    scale: Sequence[float] | Floats, ratio: Sequence[float], draws: Draws
) -> Candidates:
    """`scale` is the range of the shares, and `ratio` that of the aspects."""
    shares = scale[0] + (scale[1] - scale[0]) * draws.uniforms(_COUNT)
    low, high = np.log(ratio).tolist()
    return Candidates(shares, np.exp(low + (high - low) * draws.uniforms(_COUNT)))
