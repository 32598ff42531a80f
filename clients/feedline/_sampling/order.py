"""Which sample is at each position of an epoch."""

import numpy as np
from numpy.typing import NDArray

from feedline._sampling.weighted import WeightedSampler
from feedline._sampling.window import WindowedPermutation
from feedline._warnings import warn
from feedline_protocol.errors import RecipeError
from feedline_protocol.keyed import Ids, key_of, permute
from feedline_protocol.messages import DatasetInfo
from feedline_protocol.recipe import Recipe
from feedline_protocol.sampling import Sampling
from feedline_protocol.selection import select
from feedline_protocol.window import find_window

# Rows are computed and cached in blocks: a block takes barely longer than one batch. For the same
# reason a block spans several epochs if they are short.
BLOCK_SIZE = 8192
_MAX_EPOCHS_PER_BLOCK = 64

Rows = NDArray[np.int64]
"""One entry per sample: its epoch, its position in that epoch, and its id."""


def make_rows(epoch: int | Ids, positions: Ids, ids: Ids) -> Rows:
    rows = np.empty((len(ids), 3), np.int64)
    rows[:, 0], rows[:, 1], rows[:, 2] = epoch, positions, ids
    return rows


class Order:
    """Maps an epoch and a position to a sample id. Any position can be computed directly."""

    def __init__(self, recipe: Recipe, info: DatasetInfo) -> None:
        members, weights = info.per_sample.members, info.per_sample.weights
        self.selection = select(recipe, info.source_count, info.part_counts, members, weights)
        self._sampling = recipe.sampling or Sampling()
        self.count = self._sampling.epoch_size or self.selection.count
        repeats = self._sampling.repeats
        self._draws_per_epoch = -(-self.count // repeats)
        is_reshuffled = recipe.shuffle and self._sampling.reshuffle
        if repeats > 1 and not (is_reshuffled or self._sampling.epoch_size):
            cause = "reshuffle=False" if recipe.shuffle else "no shuffling"
            raise RecipeError(
                f"With repeats={repeats} and {cause}, every epoch would hold only the first "
                f"{self._draws_per_epoch} of the {self.count} samples. To include all, "
                f"give Sampling epoch_size={repeats * self.count}."
            )
        self.varies_by_epoch = self._sampling.reshuffle and (recipe.shuffle or recipe.is_weighted)
        self._recipe = recipe
        self._weighted = None
        if recipe.is_weighted:
            self._weighted = WeightedSampler(recipe, self.selection.all_ids(), info)
        self._window = find_window(recipe, info)
        for runs in info.runs if self._window else ():
            if runs.window_warning:
                warn(runs.window_warning)
        self._is_subset = self.selection.count < info.source_count
        self._cached_cycle: tuple[tuple[int, int], WindowedPermutation] | None = None
        self._cached_block: tuple[int, Rows] = (0, np.empty((0, 3), np.int64))

    def rows(self, epoch: int, positions: range) -> Rows:
        """The read-only rows at `positions`. Positions past the end continue in later epochs."""
        # An index counts positions from the start of epoch 0.
        index = epoch * self.count + positions.start
        first, block = self._cached_block
        if not first <= index <= first + len(block) - len(positions):
            first, block = self._cached_block = self._compute_block(index, len(positions))
        return block[index - first : index - first + len(positions)]

    def ids(self, epoch: int, positions: range) -> Ids:
        """The sample ids at `positions`. Positions past the end wrap around, to pad a batch."""
        if positions.stop <= self.count:
            return self.rows(epoch, positions)[:, 2]
        wrapped = np.arange(positions.start, positions.stop) % self.count
        if self.count <= BLOCK_SIZE:
            return self.ids(epoch, range(self.count)).take(wrapped)
        return self._compute_ids(epoch, np.zeros_like(wrapped), wrapped)

    def all_ids(self, epoch: int) -> Ids:
        """The epoch's sample ids. Computed in blocks, because the temporary arrays are large."""
        ids = np.empty(self.count, np.int64)
        for first in range(0, self.count, BLOCK_SIZE):
            positions = np.arange(first, min(first + BLOCK_SIZE, self.count))
            ids[positions] = self._compute_ids(epoch, np.zeros_like(positions), positions)
        return ids

    def _compute_block(self, index: int, length: int) -> tuple[int, Rows]:
        """A block with at least `length` rows from `index` on, and the index of its first row."""
        epoch, position = divmod(index, self.count)
        # These epochs sort all the samples or runs, so none is computed before it is needed.
        epochs = 1 if self._weighted or self._window else _MAX_EPOCHS_PER_BLOCK
        first = 0 if self.count <= BLOCK_SIZE else position
        stop = max(position + length, min(first + BLOCK_SIZE, epochs * self.count))
        later, positions = np.divmod(np.arange(first, stop), self.count)
        block = make_rows(epoch + later, positions, self._compute_ids(epoch, later, positions))
        block.flags.writeable = False
        return epoch * self.count + first, block

    def _compute_ids(self, first_epoch: int, later: Ids, positions: Ids) -> Ids:
        """The ids at `positions` of the epochs `first_epoch + later`. `later` ascends from 0."""
        epochs = [(first_epoch + each) * self._sampling.reshuffle for each in range(later[-1] + 1)]
        keys = np.array([key_of("order", self._recipe.seed, each) for each in epochs], np.uint64)
        draws = positions // self._sampling.repeats
        if self._window is not None:
            parts = [
                self._ids_in_windows(epoch, draws[later == n]) for n, epoch in enumerate(epochs)
            ]
            return np.concatenate(parts)
        if self._weighted is not None:
            count = self._draws_per_epoch
            points = permute(draws, count, keys[later])
            parts = [
                self._weighted.ids(epoch, points[later == index], count)
                for index, epoch in enumerate(epochs)
            ]
            return np.concatenate(parts)
        # An epoch that is longer than the data cycles through it, in a new order each time.
        cycles, indices = np.divmod(draws, self.selection.count)
        if not self._recipe.shuffle:
            return self.selection.in_order(indices)
        cycle_keys = keys[later] ^ cycles.astype(np.uint64)
        return self.selection.pick(permute(indices, self.selection.count, cycle_keys))

    def _ids_in_windows(self, epoch: int, draws: Ids) -> Ids:
        if self._weighted is None:
            cycles, indices = np.divmod(draws, self.selection.count)
        else:
            # The cycles share the epoch's draws evenly, and the first cycles take the remainder.
            size, longer = divmod(self._draws_per_epoch, self._weighted_cycles)
            cycles = np.maximum(draws // (size + 1), (draws - longer) // size)
            indices = draws - cycles * size - np.minimum(cycles, longer)
        ids = np.empty_like(draws)
        for cycle in np.unique(cycles).tolist():
            chosen = cycles == cycle
            ids[chosen] = self._permutation(epoch, cycle).ids(indices[chosen])
        return ids

    @property
    def _weighted_cycles(self) -> int:
        return -(-self._draws_per_epoch // self.selection.count)

    def _permutation(self, epoch: int, cycle: int) -> WindowedPermutation:
        assert self._window is not None
        cached = self._cached_cycle
        if cached is None or cached[0] != (epoch, cycle):
            if self._weighted is None:
                members = self.selection.all_ids() if self._is_subset else None
            else:
                # The epoch draws the same samples as without a window. Only their order differs.
                points = np.arange(cycle, self._draws_per_epoch, self._weighted_cycles)
                members = np.sort(self._weighted.ids(epoch, points, self._draws_per_epoch))
            key = key_of("window", self._recipe.seed, epoch, cycle)
            cached = (epoch, cycle), WindowedPermutation(self._window, members, key)
            self._cached_cycle = cached
        return cached[1]
