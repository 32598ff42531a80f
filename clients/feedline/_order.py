"""Which sample stands at each position of an epoch."""

import numpy as np

from feedline_protocol.keyed import Ids, key_of, permute
from feedline_protocol.recipe import Recipe
from feedline_protocol.selection import Selection

# Working out many positions costs hardly more than working out one batch's.
_BLOCK = 8192


class Order:
    def __init__(self, recipe: Recipe, source_count: int) -> None:
        self.selection = Selection(source_count, recipe.source.split)
        self.count = self.selection.count
        self._recipe = recipe
        self._block: tuple[int, int, Ids] = (-1, 0, np.empty(0, np.int64))

    def ids(self, epoch: int, positions: range) -> Ids:
        """Positions past the end start over, which is how a last batch is padded."""
        block_epoch, first, ids = self._block
        if epoch != block_epoch or positions.start < first or positions.stop > first + len(ids):
            first = positions.start
            stop = max(positions.stop, min(first + _BLOCK, self.count))
            ids = self._ids(epoch, np.arange(first, stop) % self.count)
            self._block = (epoch, first, ids)
        return ids[positions.start - first : positions.stop - first]

    def _ids(self, epoch: int, positions: Ids) -> Ids:
        if not self._recipe.shuffle:
            return self.selection.in_order(positions)
        key = key_of("order", self._recipe.seed, epoch)
        return self.selection.pick(permute(positions, self.count, key))
