"""Normalizing, erasing and mixing on a device, to the values that the server would have sent.

Each multiplication and addition is a call of its own. A fused call would round once instead of
twice, and so give other values.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline._batch.collate import CompactImages
from feedline_protocol.edits import Blend, Erase, Paste
from feedline_protocol.finishing import Finishing

Move = Callable[[torch.Tensor], torch.Tensor]
"""Copies a tensor from the host to the device."""

_NUMPY_TYPES = {torch.uint8: np.uint8, torch.float16: np.float16, torch.float32: np.float32}


def finish(compact: CompactImages, move: Move) -> torch.Tensor:
    """The final images, in new memory. The tensors of `compact` must be on the device already."""
    finisher, pixels = compact.finisher, compact.pixels
    images = _normalize(pixels, finisher.finishing, move) if finisher.finishing else pixels.clone()
    planes = images if finisher.planar else images.permute(0, 3, 1, 2)

    @functools.cache
    def colour(value: tuple[float, ...]) -> torch.Tensor:
        # NumPy converts the value, because PyTorch would round twice on the way to float16.
        return move(torch.from_numpy(np.array(value, _NUMPY_TYPES[images.dtype]))).view(-1, 1, 1)

    for edit in finisher.edits:
        match edit:
            case Erase(row, (top, left, bottom, right), value, index):
                fill = colour(value) if index is None else finisher.noise[index]
                planes[row, :, top:bottom, left:right] = fill
            case Paste((top, left, bottom, right)):
                boxes = planes[:, :, top:bottom, left:right]
                boxes.copy_(boxes.roll(1, 0))
            case Blend(weight):
                _blend(images, weight)
    return images if compact.kept_rows is None else images.index_select(0, compact.kept_rows)


def _normalize(pixels: torch.Tensor, finishing: Finishing, move: Move) -> torch.Tensor:
    def per_channel(values: NDArray[Any]) -> torch.Tensor:
        return move(torch.from_numpy(values)).view((-1, 1, 1) if finishing.planar else (-1,))

    if finishing.formula is None:
        levels = move(torch.from_numpy(finishing.levels.flatten()))
        return levels[pixels + per_channel(np.arange(0, len(levels), 256, dtype=np.int32))]
    mean, scale, shift = finishing.formula
    if mean is None:
        values = pixels * per_channel(scale)
    else:
        values = (pixels - per_channel(mean)).mul_(per_channel(scale))
    if shift is not None:
        values += per_channel(shift)
    dtype: torch.dtype = getattr(torch, finishing.dtype)
    return values.to(dtype)


def _blend(images: torch.Tensor, weight: float) -> None:
    values = images.float()
    previous = values.roll(1, 0).mul_(1 - weight)
    values.mul_(weight).add_(previous)
    if values is not images:
        images.copy_(values.round_() if images.dtype == torch.uint8 else values)
