from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

simd: str
"""The implementation selected for this processor: "avx2" or "portable"."""

def resample(
    sources: Sequence[Any] | NDArray[np.uint8],
    windows: NDArray[np.int64],
    boxes: NDArray[np.float64],
    flips: NDArray[np.bool_] | None,
    outputs: Sequence[NDArray[Any]] | NDArray[Any],
    filter: str,
    scale: Sequence[float] | NDArray[np.floating[Any]],
    shift: Sequence[float] | NDArray[np.floating[Any]],
    planar: bool,
    padding: str | None = None,
    fill: int | tuple[int, ...] = 0,
    entry_points: Sequence[bytes | memoryview | None] | None = None,
    exif: bool = False,
    threads: tuple[object, int] | None = None,
    store: tuple[int, int, int, int, int] | None = None,
    portable: bool = False,
) -> tuple[list[int], tuple[float, float]]:
    """Resize or pad, flip, normalize and transpose each source's box into its output.

    The GIL is released once, for all the images.

    sources: n arrays [h, w, c], where c is 1 or 3. Rows may have any stride. Like `outputs`, they
        may be stacked in one array.
    windows: [n, 4], each the (top, left, bottom, right) of the part of a source that may be read.
        The part of a window beyond the source's bottom or right edge is ignored.
    boxes: [n, 4], each (top, left, bottom, right) in fractional pixels of the source. The filter
        reads outside the box but not outside the window. A box may exceed its window by up to half
        a pixel, and is then clipped.
    flips: [n, 2], whether to flip vertically and horizontally.
    outputs: n C-contiguous arrays of uint8, float16 or float32, each [c, H, W] if `planar` and
        [H, W, c] if not.
    filter: "nearest", "bilinear" or "bicubic", which are Pillow's, or "bilinear_opencv", which
        has two taps and no antialiasing. The horizontal pass always comes first. Pillow 13 starts
        with the vertical pass when the height shrinks much more than the width; bilinear then
        differs by at most 1 of 255, and bicubic by more where it clips.
    scale, shift: c numbers each. A float output is `float32(pixel) * scale + shift`, rounded to
        float32 after each operation. A uint8 output ignores them.
    padding: "constant", "edge", "reflect" or "symmetric", which are `numpy.pad`'s modes, says what
        lies outside the windows. A box may then lie anywhere, but must be whole pixels and have
        its output's size.
    fill: the level of constant padding, or one level for each of three channels.
    entry_points: from `splicing.scan`. With them, the sources are files. The part of each window
        that the filter reads is spliced and decoded just before it is resampled. A file is skipped,
        and its output is not written, unless it is an intact baseline JPEG that holds its window.
    exif: whether a file's EXIF orientation counts.
    threads: a queue from `new_queue`, and how many of its threads share the images. The caller,
        which must not be one of them, only waits, and must hold nothing that their tasks wait for.
        By default it does the work itself.
    store: a `StoreHandle` to load the entry points from, unless they are given. If any file is
        damaged, or must be scanned for its entry points, then every file is skipped.
    portable: use the plain C code, which gives the same bytes.

    Returns the skipped rows, and the threads' seconds spent decoding and transforming. A bad
    argument raises ValueError or TypeError before anything is written.
    """

def new_queue() -> object:
    """A first-in, first-out queue of work. Its threads are those that call `work_until_task`."""

def announce_task(queue: object, /) -> None:
    """Make one call of `work_until_task` return, once all earlier work has been started."""

def work_until_task(queue: object, /) -> None:
    """Without the GIL, work on calls of `resample` until this thread takes an announced task."""

def load_libjpeg(dependent: bytes, /) -> bool:
    """Find libjpeg among the dependencies of the loaded shared library at this path.

    Until that has succeeded, `resample` skips every file.
    """

# Below, `source` and `output` are C-contiguous uint8 images of the same shape, [h, w, 1 or 3].

def blend(source: NDArray[np.uint8], output: NDArray[np.uint8], base: int, factor: float) -> None:
    """`base + factor * (pixel - base)`, byte for byte like Pillow's ImageEnhance.

    The argument `base` selects the formula's base: 0 for black, 1 for the pixel converted to
    greyscale, and 2 for the mean of the greyscale image. `factor` is from 0 to 255.
    """

def spread_levels(source: NDArray[np.uint8], output: NDArray[np.uint8], equalize: bool) -> None:
    """Pillow's `ImageOps.equalize`, or else its `ImageOps.autocontrast`, byte for byte."""

def sharpen(source: NDArray[np.uint8], output: NDArray[np.uint8], factor: float) -> None:
    """Pillow's `ImageEnhance.Sharpness`, byte for byte. `factor` is from 0 to 255."""

def turn_hue(source: NDArray[np.uint8], output: NDArray[np.uint8], turn: float) -> None:
    """Add `turn`, from -0.5 to 0.5, to the hue in HSV. The image must have three channels."""

def blur(
    source: NDArray[np.uint8], output: NDArray[np.uint8], weights: NDArray[np.float32]
) -> None:
    """Filter both axes. `weights` run from the centre outwards; edges are mirrored."""

def warp(
    source: NDArray[np.uint8],
    output: NDArray[np.uint8],
    matrix: Sequence[float],
    bicubic: bool,
    fill: int | tuple[int, ...],
) -> None:
    """Pillow's affine `transform` with the bilinear or bicubic filter, to within one level.

    `matrix` is (a, b, c, d, e, f). The output's point (x, y) shows the source's point
    (a x + b y + c, d x + e y + f), or `fill` if that point is outside the source.
    """
