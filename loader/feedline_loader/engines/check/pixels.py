"""How far a GPU's pixels may be from the CPU's."""

from dataclasses import dataclass

import numpy as np

from feedline_loader.planning.steps import Array

# Correct decoders round differently, by about one level of 255. A block is as large as a JPEG's,
# so a single wrong block fails even when the image's mean is small.
_MAX_MEAN, _MAX_BLOCK_MEAN = 2.0, 8.0
_BLOCK = 8


@dataclass(frozen=True)
class Difference:
    """The mean absolute difference, in levels of 255, in the worst image and the worst block."""

    image: float = 0.0
    block: float = 0.0

    @classmethod
    def between(cls, actual: Array, expected: Array) -> "Difference":
        """Compare two NHWC batches whose images are at least 8 pixels a side."""
        errors = np.abs(actual.astype(np.float32) - expected)
        errors = np.nan_to_num(errors, nan=255, posinf=255).clip(max=255).mean(axis=3)
        count, rows, columns = len(errors), errors.shape[1] // _BLOCK, errors.shape[2] // _BLOCK
        blocks = errors[:, : rows * _BLOCK, : columns * _BLOCK]
        blocks = blocks.reshape(count, rows, _BLOCK, columns, _BLOCK).mean(axis=(2, 4))
        return cls(float(errors.mean(axis=(1, 2)).max()), float(blocks.max()))

    def worst(self, other: "Difference") -> "Difference":
        return Difference(max(self.image, other.image), max(self.block, other.block))

    @property
    def is_small(self) -> bool:
        return self.image <= _MAX_MEAN and self.block <= _MAX_BLOCK_MEAN

    def __str__(self) -> str:
        return f"pixels differ from the CPU's by {self.image:.2f} ({self.block:.2f} in one block)"
