"""Random values that depend only on the seed, epoch, position, field and op."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feedline_protocol.keyed import Ids, Words, key_of, mix, unit_floats
from feedline_protocol.ops.base import BaseOp

try:
    from feedline_loader.planning._draws import fill
except ImportError:
    HAS_EXTENSION = False
else:
    HAS_EXTENSION = True

Floats = NDArray[np.float64]

_key_of = lru_cache(maxsize=1024)(key_of)


class Draws:
    """One stream of random values for each row of a batch. Each call advances all the streams.

    An op must make the same calls for every batch, or a row's values would depend on the other
    rows. Changing the order of the calls would make saved runs resume with different values.
    """

    def __init__(self, seed: int, epochs: Ids, positions: Ids, *scope: int | str) -> None:
        self.rows = len(positions)
        epochs = np.ascontiguousarray(epochs, np.int64)
        self._origin = (seed, epochs, np.ascontiguousarray(positions, np.int64), scope)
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
        return self._draw(count, as_floats=True)

    def seeds(self) -> Words:
        """One 64-bit seed per row, for the generators that a user's code draws from."""
        return self._draw(1, as_floats=False)[:, 0]

    def _draw(self, count: int, *, as_floats: bool) -> NDArray[Any]:
        seed, epochs, positions, scope = self._origin
        key, first = _key_of("draws", seed, *scope), self._drawn
        self._drawn += count
        if HAS_EXTENSION:
            values = np.empty((self.rows, count), np.float64 if as_floats else np.uint64)
            fill(values, key, epochs, positions, first, as_floats)
            return values
        streams = mix(mix(np.array([key], np.uint64), epochs), positions)
        words = mix(streams[:, None], np.arange(first, first + count))
        return unit_floats(words) if as_floats else words

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Floats:
        return low + (high - low) * self.uniforms(1)[:, 0]

    def chance(self, probability: float) -> NDArray[np.bool_]:
        return self.uniforms(1)[:, 0] < probability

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
