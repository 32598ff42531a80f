"""Random values that depend only on the seed, epoch, position, field and op."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline_protocol.keyed import Ids, Words, key_of, mix, unit_floats
from feedline_protocol.ops.base import BaseOp

Floats = NDArray[np.float64]


class Draws:
    """One stream of random values for each row of a batch. Each call advances all the streams.

    An op must make the same calls for every batch, or a row's values would depend on the other
    rows. Changing the order of the calls would make saved runs resume with different values.
    """

    def __init__(self, seed: int, epochs: Ids, positions: Ids, *scope: int | str) -> None:
        self.rows = len(positions)
        self._origin = (seed, epochs, positions, scope)
        self._keys: NDArray[np.uint64] | None = None
        self._drawn = 0

    @property
    def was_used(self) -> bool:
        return self._drawn > 0

    def substream(self, *scope: int | str) -> "Draws":
        """New, independent streams that are keyed by `scope`, such as a field and an op."""
        seed, epochs, positions, outer = self._origin
        return Draws(seed, epochs, positions, *outer, *scope)

    def for_row(self, row: int) -> "Draws":
        """The stream of a single row, restarted from its first value."""
        seed, epochs, positions, scope = self._origin
        return Draws(seed, epochs[row : row + 1], positions[row : row + 1], *scope)

    def uniforms(self, count: int) -> Floats:
        """`count` values per row, uniform in [0, 1)."""
        return unit_floats(self._words(count))

    def seeds(self) -> Words:
        """One 64-bit seed per row, for the generators that a user's code draws from."""
        return self._words(1)[:, 0]

    def _words(self, count: int) -> Words:
        if self._keys is None:
            seed, epochs, positions, scope = self._origin
            key = np.array([key_of("draws", seed, *scope)], np.uint64)
            self._keys = mix(mix(key, epochs), positions)[:, None]
        counters = np.arange(self._drawn, self._drawn + count)
        self._drawn += count
        return mix(self._keys, counters)

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Floats:
        return low + (high - low) * self.uniforms(1)[:, 0]

    def chance(self, probability: float) -> NDArray[np.bool_]:
        return self.uniform() < probability

    def integers(self, limits: ArrayLike) -> NDArray[np.int64]:
        """One integer per row, from 0 up to but not including its limit."""
        return np.asarray(self.uniform() * np.asarray(limits), np.int64)

    def normals(self, count: int) -> Floats:
        """`count` standard normal values per row (Box-Muller)."""
        radius = np.sqrt(-2 * np.log1p(-self.uniforms(count)))
        return np.asarray(radius * np.cos(2 * np.pi * self.uniforms(count)))


def with_draw_keys(ops: Iterable[BaseOp]) -> Iterator[tuple[BaseOp, tuple[str, int]]]:
    """Each op with the key of its draws: its name, and the number of earlier ops of that name.

    With these keys, inserting an op of another kind leaves the existing ops' draws unchanged.
    """
    seen: Counter[str] = Counter()
    for op in ops:
        name = str(op.__struct_config__.tag)
        yield op, (name, seen[name])
        seen[name] += 1
