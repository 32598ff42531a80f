"""Dividing the positions in an epoch's order among the ranks. All ranks compute the same plan."""

from collections.abc import Iterator
from dataclasses import dataclass

from feedline_protocol.recipe import LastBatch


@dataclass(frozen=True)
class ShardPlan:
    """Which of `count` positions each rank gets at each step."""

    count: int
    batch_size: int
    world_size: int
    last_batch: LastBatch
    pads_idle_ranks: bool = False
    """Whether a rank with no position left at the last step gets a row of padding."""

    def num_steps(self, rank: int = 0) -> int:
        full, rest = divmod(self.count, self.batch_size * self.world_size)
        if self.last_batch == "drop" or rest == 0:
            return full
        is_padded = self.last_batch == "pad" or self.pads_idle_ranks
        return full + (is_padded or rank < rest or self._rebalances_last_steps())

    def has_idle_ranks(self) -> bool:
        """Whether the last step has no sample for some ranks."""
        rest = self.count % (self.batch_size * self.world_size)
        is_short = self.last_batch in ("partial", "wrap") and 0 < rest < self.world_size
        return is_short and not self._rebalances_last_steps()

    def used_after(self, steps: int) -> int:
        """The number of positions that all ranks together have consumed after `steps` steps."""
        per_step = self.batch_size * self.world_size
        if self._rebalances_last_steps() and steps == self.num_steps() - 1:
            before = (steps - 1) * per_step
            return before + _part_start(self.count - before, 2 * self.world_size, self.world_size)
        return min(steps * per_step, self.count)

    def positions(self, step: int, rank: int) -> range:
        """A rank's positions at a step. Positions of `count` or more are padding."""
        first = self.used_after(step)
        if self.last_batch == "pad":
            return range(first + rank * self.batch_size, first + (rank + 1) * self.batch_size)
        total = max(self.used_after(step + 1) - first, self.world_size * self.pads_idle_ranks)
        start, stop = (_part_start(total, self.world_size, part) for part in (rank, rank + 1))
        return range(first + start, first + stop)

    def steps(self, rank: int) -> Iterator[tuple[range, int]]:
        """For each step in turn: the rank's `positions`, and `used_after` that step."""
        size, per_step = self.batch_size, self.batch_size * self.world_size
        # Only the last full step and the remainder can be uneven.
        even = max(0, self.count // per_step - self._rebalances_last_steps())
        for first in range(0, even * per_step, per_step):
            yield range(first + rank * size, first + (rank + 1) * size), first + per_step
        for step in range(even, self.num_steps(rank)):
            yield self.positions(step, rank), self.used_after(step + 1)

    def _rebalances_last_steps(self) -> bool:
        """Whether the last step has fewer samples than ranks, and borrows from the step before."""
        full, rest = divmod(self.count, self.batch_size * self.world_size)
        can_borrow = full > 0 and self.batch_size > 1
        return self.last_batch in ("partial", "wrap") and 0 < rest < self.world_size and can_borrow


def _part_start(total: int, parts: int, index: int) -> int:
    """Where part `index` starts when `total` is split evenly. Earlier parts take the remainder."""
    size, remainder = divmod(total, parts)
    return index * size + min(index, remainder)
