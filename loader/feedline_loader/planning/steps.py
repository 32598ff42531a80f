"""The input of an engine: a batch of images, and the steps that make each output from them.

A step holds its parameters as arrays with one row per image. Every batch of a recipe has the same
steps, and only their parameters differ. The types that every batch creates are structs, which are
many times faster to create and to copy than frozen dataclasses.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import DTypeLike, NDArray

from feedline_protocol.ops import Decode
from feedline_protocol.ops.base import Interpolation
from feedline_protocol.ops.geometry import Colour, PaddingMode

Array = NDArray[Any]
Sizes = NDArray[np.int64]
"""One (height, width) per image."""
Rects = NDArray[np.int64]
"""One (top, left, bottom, right) per image. The bottom and right edges are exclusive."""
Points = NDArray[np.int64]
"""One (y, x) per image."""
Allocate = Callable[[Sequence[int], DTypeLike], Array]
RowSelection = slice | list[int]
Output = Array | list[Array]
"""A stacked array if all images have the same size, and otherwise one array per image."""


def rects(start: Array, stop: Array) -> Array:
    """Join top left and bottom right corners into rectangles."""
    return np.concatenate((start, stop), axis=1)


def areas(size: Sizes) -> NDArray[np.int64]:
    # NumPy's reductions, such as prod(axis=1), are many times slower along so short an axis.
    return size[:, 0] * size[:, 1]


class Resample(msgspec.Struct, frozen=True):
    """At most one resize and any crops and flips before or after it, fused into one operation."""

    window: Rects
    """The part of the input image that this step, including its resize filter, may read."""
    box: NDArray[np.float64]
    """The part of the image that becomes the output. Fractional once a crop follows a resize."""
    size: Sizes
    filter: Interpolation | None = None
    flips: NDArray[np.bool_] | None = None
    """Whether to mirror along (height, width), after cropping and resizing."""
    is_random: bool = False
    """Whether the box or the size is random, and so differs from epoch to epoch."""

    @classmethod
    def whole(cls, size: Sizes) -> "Resample":
        window = np.zeros((len(size), 4), np.int64)
        window[:, 2:] = size
        return cls(window, window.astype(np.float64), size)

    @property
    def gives_floats(self) -> bool:
        """True for TensorFlow 1's resize, which does not round to uint8 and runs only in DALI."""
        return self.filter == "bilinear_tf1"

    def scale(self) -> NDArray[np.float64]:
        return (self.box[:, 2:] - self.box[:, :2]) / self.size

    def with_minimal_window(self) -> "Resample":
        """The same step with its window shrunk to what the filter reads, so less is decoded."""
        if self.filter is None or (self.box == self.window).all():
            return self
        reach = (2 if self.filter == "bicubic" else 1) * np.maximum(self.scale(), 1) + 1
        start = np.maximum(np.floor(self.box[:, :2] - reach), self.window[:, :2])
        stop = np.minimum(np.ceil(self.box[:, 2:] + reach), self.window[:, 2:])
        return msgspec.structs.replace(self, window=rects(start, stop).astype(np.int64))

    def relative_to(self, origin: Points) -> "Resample":
        """The same step on an image that has been cropped to start at `origin`."""
        shift = rects(origin, origin)
        window, box = self.window - shift, self.box - shift
        return Resample(window, box, self.size, self.filter, self.flips, self.is_random)

    def crop_to_window(self, images: Sequence[Array]) -> list[Array]:
        return [
            image[top:bottom, left:right]
            for image, (top, left, bottom, right) in zip(images, self.window.tolist(), strict=True)
        ]

    def select(self, rows: RowSelection) -> "Resample":
        flips = None if self.flips is None else self.flips[rows]
        window, box, size = self.window[rows], self.box[rows], self.size[rows]
        return Resample(window, box, size, self.filter, flips, self.is_random)


@dataclass(frozen=True)
class GraphStep:
    """DALI operators on uint8 HWC images. `build(images, **inputs)` gets graph nodes."""

    build: Callable[..., Any]
    inputs: dict[str, Array]
    host: Callable[..., Array] | None = None
    """A faster equivalent for one image, for the tuned CPU engine. Must not modify its input."""

    def select(self, rows: RowSelection) -> "GraphStep":
        return replace(self, inputs={name: value[rows] for name, value in self.inputs.items()})


@dataclass(frozen=True)
class Padding(GraphStep):
    """A crop that may extend past the image. Its inputs are its `start` and its `shape`."""

    mode: PaddingMode = "constant"
    fill: Colour = 0


@dataclass(frozen=True)
class Branch:
    """Steps that run only on the chosen images, although they hold parameters for all images."""

    chosen: NDArray[np.bool_]
    steps: tuple["Step", ...]

    def select(self, rows: RowSelection) -> "Branch":
        return Branch(self.chosen[rows], tuple(step.select(rows) for step in self.steps))


Step = Resample | GraphStep | Branch


def _all_resamples(steps: Sequence[Step]) -> Iterator[Resample]:
    for step in steps:
        if isinstance(step, Branch):
            yield from _all_resamples(step.steps)
        elif isinstance(step, Resample):
            yield step


class OutputFormat(msgspec.Struct, frozen=True):
    """An engine's last step: `pixel * scale + shift` per channel, then the dtype and the layout."""

    scale: tuple[float, ...]
    shift: tuple[float, ...]
    dtype: str = "uint8"
    planar: bool = False
    """True for CHW, false for HWC."""

    @classmethod
    def uint8(cls, channels: int, planar: bool = False) -> "OutputFormat":
        return cls((1.0,) * channels, (0.0,) * channels, planar=planar)


class View(msgspec.Struct, frozen=True):
    """One field's output from a job's images: its steps, its format and its final sizes."""

    steps: tuple[Step, ...]
    output_format: OutputFormat
    size: Sizes

    @property
    def first_resample(self) -> Resample:
        assert isinstance(self.steps[0], Resample)
        return self.steps[0]

    def select(self, rows: RowSelection) -> "View":
        steps = tuple(step.select(rows) for step in self.steps)
        return View(steps, self.output_format, self.size[rows])

    def nbytes(self) -> int:
        pixel_bytes = len(self.output_format.scale) * np.dtype(self.output_format.dtype).itemsize
        return int(areas(self.size).sum()) * pixel_bytes

    def max_pixels(self) -> int:
        """The area of the largest image in the output or after any Resample."""
        sizes = [self.size, *(step.size for step in _all_resamples(self.steps))]
        return int(areas(np.concatenate(sizes)).max())

    def allocate(self, allocate: Allocate) -> Output:
        channels, dtype = len(self.output_format.scale), self.output_format.dtype

        def shape(size: list[int]) -> list[int]:
            return [channels, *size] if self.output_format.planar else [*size, channels]

        if (self.size == self.size[0]).all():
            return allocate([len(self.size), *shape(self.size[0].tolist())], dtype)
        return [np.empty(shape(size), dtype) for size in self.size.tolist()]


class ImageJob(msgspec.Struct, frozen=True):
    """One run of an engine. Each image is decoded once, and every view is made from it."""

    images: Sequence[Any]
    """Encoded files, or uint8 HWC arrays when `decode` is None."""
    decode: Decode | None
    views: dict[str, View]
    """By field name. If `decode` is set, each view starts with a Resample."""
    sizes: Sizes
    """The sizes of the whole images, before any step."""

    def __len__(self) -> int:
        return len(self.images)

    def select(self, rows: RowSelection) -> "ImageJob":
        views = {name: view.select(rows) for name, view in self.views.items()}
        images = self.images[rows] if isinstance(rows, slice) else [self.images[r] for r in rows]
        return ImageJob(images, self.decode, views, self.sizes[rows])

    def window(self) -> Rects:
        """The part of each image that any view reads."""
        first, *others = (view.first_resample.window for view in self.views.values())
        window = first.copy()
        for other in others:
            window[:, :2] = np.minimum(window[:, :2], other[:, :2])
            window[:, 2:] = np.maximum(window[:, 2:], other[:, 2:])
        return window

    def window_to_decode(self) -> Rects:
        """`window()`, widened to at least 2 columns.

        If libjpeg decodes only the first or last column of a 4:2:0 JPEG, the colours differ from
        those of a full decode.
        """
        window = self.window()
        left, right = window[:, 1], window[:, 3]
        if (right - left).min() < 2:
            right[:] = np.minimum(np.maximum(right, left + 2), self.sizes[:, 1])
            left[:] = np.maximum(np.minimum(left, right - 2), 0)
        return window
