"""Which of a source's samples a recipe uses. Clients and servers must agree on it."""

import functools

import numpy as np

from feedline_protocol.errors import RecipeError
from feedline_protocol.keyed import Ids, key_of, permute
from feedline_protocol.sources import Split


class Selection:
    """All of a source's samples, or one side of a split."""

    def __init__(self, source_count: int, split: Split | None) -> None:
        self._source_count = source_count
        self._split = split
        self._first, self.count = 0, source_count
        if split is None:
            return
        held_out = int(split.test_rate * source_count)
        if split.part == "test":
            self.count = held_out
        else:
            self._first, self.count = held_out, source_count - held_out
        if self.count == 0:
            raise RecipeError(
                f"The {split.part} split of {source_count} samples is empty at "
                f"test_rate={split.test_rate}. Change test_rate."
            )

    def pick(self, indices: Ids) -> Ids:
        """The ids of members, numbered in no particular order. Takes no memory."""
        if self._split is None:
            return indices
        return permute(indices + self._first, self._source_count, key_of("split", self._split.seed))

    def in_order(self, indices: Ids) -> Ids:
        """The ids of members, numbered in the source's order."""
        return indices if self._split is None else self._sorted_ids[indices]

    @functools.cached_property
    def _sorted_ids(self) -> Ids:
        return np.sort(self.pick(np.arange(self.count)))
