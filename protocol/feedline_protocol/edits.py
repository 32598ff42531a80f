"""Edits: what erasing, MixUp and CutMix do to normalized images, as a few numbers each.

The server draws the numbers. Either side may then apply the edits, with the same result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline_protocol.columns import Column
from feedline_protocol.finishing import Apply, Finishing

Box = tuple[int, int, int, int]
"""Top, left, bottom, right. The bottom and right edges are exclusive."""

_Shape = tuple[int, int, int]
"""An image's channels, height and width."""


class Erase(msgspec.Struct, frozen=True, omit_defaults=True, tag="erase"):
    """Overwrite a box of one row's image, with `value` or with noise."""

    row: int
    box: Box
    value: tuple[float, ...] = ()
    """One number, or one per channel."""
    noise: int | None = None
    """An index into the field's noise arrays, each of shape (channels, height, width)."""


class Blend(msgspec.Struct, frozen=True, tag="blend"):
    """Replace each image by `weight` times itself plus `1 - weight` times the previous image."""

    weight: float


class Paste(msgspec.Struct, frozen=True, tag="paste"):
    """Copy a box into each image from the previous image."""

    box: Box


Edit = Erase | Blend | Paste


@dataclass(frozen=True)
class Finisher:
    """All that is left to do to one image field of one batch: normalizing, and then the edits."""

    finishing: Finishing | None
    """None if the images already have their final type."""
    planar: bool
    edits: tuple[Edit, ...] = ()
    noise: Sequence[Any] = ()

    def check(self, pixels: Column) -> None:
        """Raise ValueError unless this fits `pixels`.

        NumPy and PyTorch would silently clip a box, wrap an index or broadcast an array.
        """
        is_stacked = isinstance(pixels, np.ndarray)
        batches = [np.asarray(pixels)] if is_stacked else [np.asarray(row)[None] for row in pixels]
        shapes = [shape for batch in batches for shape in [self._image_shape(batch)] * len(batch)]
        is_uint8 = self.finishing is None and batches[0].dtype == np.uint8
        for edit in self.edits:
            if isinstance(edit, Erase):
                fits = 0 <= edit.row < len(shapes)
                fits = fits and self._can_erase(edit, shapes[edit.row], is_uint8)
            elif isinstance(edit, Paste):
                fits = is_stacked and _is_inside(edit.box, shapes[0])
            else:
                fits = is_stacked and 0 <= edit.weight <= 1
            if not fits:
                raise ValueError(f"{edit!r:.200} does not fit the images")

    def finish(
        self, pixels: Column, allocate: Callable[..., NDArray[Any]], apply: Apply | None = None
    ) -> Column:
        """The final images, in new memory. `apply` replaces `Finishing.apply`."""
        if self.finishing:
            images = self.finishing.column(pixels, allocate, apply)
        elif isinstance(pixels, list):
            images = [image.copy() for image in pixels]
        else:
            images = allocate(pixels.shape, pixels.dtype)
            images[...] = pixels
        for edit in self.edits:
            apply_edit(edit, images, self.planar, self.noise)
        return images

    def for_rows(self, rows: range) -> "Finisher":
        """For some rows as a batch of their own. Rows that are mixed cannot be taken apart."""
        edits: list[Edit] = []
        noise: list[Any] = []
        for edit in self.edits:
            if not isinstance(edit, Erase):
                edits.append(edit)
            elif edit.row in rows:
                index = None
                if edit.noise is not None:
                    index = len(noise)
                    noise.append(self.noise[edit.noise])
                edits.append(Erase(edit.row - rows.start, edit.box, edit.value, index))
        return replace(self, edits=tuple(edits), noise=noise)

    def _image_shape(self, batch: NDArray[Any]) -> _Shape:
        """Raises ValueError unless the batch holds images that `finishing` is meant for."""
        types = (np.uint8,) if self.finishing else (np.uint8, np.float16, np.float32)
        if batch.ndim != 4 or batch.dtype not in types:
            raise ValueError(f"an array of {batch.dtype} {batch.shape} is not a batch of pixels")
        _, channels, height, width = (batch if self.planar else batch.transpose(0, 3, 1, 2)).shape
        if finishing := self.finishing:
            tables = len(finishing.table) / (256 * np.dtype(finishing.dtype).itemsize)
            counts = {len(finishing.scale), len(finishing.shift), tables}
            if counts != {channels} or finishing.planar != self.planar:
                raise ValueError(f"the normalization is not for images of shape {batch.shape[1:]}")
        return channels, height, width

    def _can_erase(self, edit: Erase, shape: _Shape, is_uint8: bool) -> bool:
        if not _is_inside(edit.box, shape):
            return False
        if edit.noise is None:
            is_in_range = not is_uint8 or all(0 <= value <= 255 for value in edit.value)
            return is_in_range and len(edit.value) in (1, shape[0])
        if is_uint8 or not 0 <= edit.noise < len(self.noise):
            return False
        (top, left, bottom, right), noise = edit.box, np.asarray(self.noise[edit.noise])
        return noise.dtype == np.float32 and noise.shape == (shape[0], bottom - top, right - left)


def _is_inside(box: Box, shape: _Shape) -> bool:
    (top, left, bottom, right), (_, height, width) = box, shape
    return 0 <= top <= bottom <= height and 0 <= left <= right <= width


def apply_edit(edit: Edit, images: Any, planar: bool, noise: Sequence[NDArray[Any]]) -> None:
    """Change `images` in place. Only `Erase` takes a list of images as well as an array."""
    match edit:
        case Erase(row, (top, left, bottom, right), value, index):
            image = images[row] if planar else images[row].transpose(2, 0, 1)
            fill = np.reshape(value, (-1, 1, 1)) if index is None else noise[index]
            image[:, top:bottom, left:right] = fill
        case Paste((top, left, bottom, right)):
            planes = images if planar else images.transpose(0, 3, 1, 2)
            _roll_in_place(planes[:, :, top:bottom, left:right])
        case Blend(weight):
            _blend(images, weight)


def _roll_in_place(rows: NDArray[Any]) -> None:
    """Like `np.roll(rows, 1, axis=0)`, without copying the whole batch."""
    last = rows[-1].copy(order="K")
    for row in range(len(rows) - 1, 0, -1):
        rows[row] = rows[row - 1]
    rows[0] = last


def _blend(images: NDArray[Any], own_weight: float) -> None:
    """Blend each image with the previous image, one at a time so the buffers stay in CPU cache."""
    previous = np.multiply(images[-1], 1 - own_weight, dtype=np.float32)
    current = np.empty_like(previous)
    for image in images:
        values = image.astype(np.float32, copy=False)
        np.multiply(values, 1 - own_weight, out=current)
        values *= own_weight
        values += previous
        if values is not image:
            image[...] = np.rint(values, out=values) if image.dtype == np.uint8 else values
        previous, current = current, previous
