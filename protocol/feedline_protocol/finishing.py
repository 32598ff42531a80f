"""Deferred normalization, or "finishing": converting an image field from uint8 to floats.

This is the field's last step. If the client runs it, the server can send the smaller uint8 images,
which are called "compact".
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline_protocol.columns import Column

Apply = Callable[["Finishing", NDArray[Any], NDArray[Any]], None]

# Few enough to stay in the CPU's cache between NumPy calls, but enough that a batch takes only a
# few calls: after each call, the thread may wait milliseconds for a busy trainer to yield the GIL.
_VALUES_PER_CALL = 2**21


class Formula(NamedTuple):
    """`(pixel - mean) * scale + shift` in float32, per channel. A term that is None is left out."""

    mean: NDArray[np.float32] | None
    scale: NDArray[np.float32]
    shift: NDArray[np.float32] | None

    def apply(self, pixels: NDArray[np.uint8], output: NDArray[np.float32], planar: bool) -> None:
        def spread(values: NDArray[np.float32]) -> NDArray[np.float32]:
            # For HWC, tile across a row: NumPy is slow to broadcast over an axis of size 3.
            return values[:, None, None] if planar else np.tile(values, (pixels.shape[2], 1))

        if self.mean is None:
            np.multiply(pixels, spread(self.scale), out=output)
        else:
            np.subtract(pixels, spread(self.mean), out=output)
            output *= spread(self.scale)
        if self.shift is not None:
            output += spread(self.shift)


class Finishing(msgspec.Struct, frozen=True, dict=True):
    """How to normalize a compact (uint8) image field to floats. `planar` is true for CHW."""

    dtype: Literal["float16", "float32"]
    planar: bool
    scale: tuple[float, ...]
    shift: tuple[float, ...]
    table: bytes
    """Each channel's exact output for pixel values 0 to 255. `scale` and `shift` approximate it."""

    @property
    def levels(self) -> NDArray[Any]:
        """`table` as an array of shape (channels, 256)."""
        return np.frombuffer(self.table, self.dtype).reshape(-1, 256)

    @functools.cached_property
    def formula(self) -> Formula | None:
        """The terms that reproduce `table` bit for bit, or None if it must be looked up.

        The tuned engine scales and then shifts. DALI subtracts a mean and then scales, which rounds
        differently.
        """
        scale, shift = np.array([self.scale, self.shift])
        with np.errstate(all="ignore"):
            mean, std = np.array([-shift / scale, 1 / scale], np.float32)
            tuned = Formula(None, scale.astype(np.float32), shift.astype(np.float32))
            return next(filter(self._is_exact, (tuned, Formula(mean, 1 / std, None))), None)

    @functools.cached_property
    def is_affine(self) -> bool:
        """Whether `pixel * scale + shift` in float32 reproduces `table` bit for bit."""
        return self.formula is not None and self.formula.mean is None

    def _is_exact(self, formula: Formula) -> bool:
        levels = np.empty((len(self.scale), 1, 256), np.float32)
        formula.apply(np.arange(256, dtype=np.uint8), levels, planar=True)
        return levels.astype(self.dtype).tobytes() == self.table

    def column(
        self, pixels: Column, allocate: Callable[..., NDArray[Any]], apply: Apply | None = None
    ) -> Column:
        """Normalize a batch or a list of images into new memory. `apply` replaces `self.apply`."""
        if isinstance(pixels, list):
            return [self.column(image[None], np.empty, apply)[0] for image in pixels]
        output = allocate(pixels.shape, self.dtype)
        (apply or Finishing.apply)(self, pixels, output)
        return output

    def apply(self, pixels: NDArray[np.uint8], output: NDArray[Any]) -> None:
        """Normalize a batch into `output`."""
        rows = math.ceil(_VALUES_PER_CALL / max(1, math.prod(pixels.shape[1:])))
        for start in range(0, len(pixels), rows):
            self._apply_to_chunk(pixels[start : start + rows], output[start : start + rows])

    def _apply_to_chunk(self, pixels: NDArray[np.uint8], output: NDArray[Any]) -> None:
        # NumPy converts to float16 more slowly than it looks values up.
        if self.formula and self.dtype == "float32":
            self.formula.apply(pixels, output, self.planar)
            return
        for channel, levels in enumerate(self.levels):
            index = (slice(None), channel) if self.planar else (..., channel)
            np.take(levels, pixels[index], out=output[index], mode="wrap")
