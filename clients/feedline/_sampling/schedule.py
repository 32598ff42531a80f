"""The steps of a pass (one iteration over a loader): each step's rows, and the cursor after it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from feedline._checkpoint.cursor import ENDLESS_EPOCHS, Cursor
from feedline._distributed.ranks import Ranks
from feedline._sampling.order import Order, Rows, make_rows
from feedline._sampling.sharding import ShardPlan
from feedline._warnings import warn
from feedline_protocol.errors import RecipeError
from feedline_protocol.recipe import Recipe


class Step(NamedTuple):
    """One batch of one rank."""

    rows: Rows
    mask: NDArray[np.bool_]
    """False for padding."""
    cursor: Cursor
    """The cursor after this step."""


class Schedule(Protocol):
    """The source of one rank's steps."""

    repeat: int | None
    knows_next_pass: bool
    """Whether the next pass's steps are known, and can be prefetched, before that pass begins."""

    def steps_per_epoch(self) -> int: ...

    def rows_per_epoch(self) -> int: ...

    def remaining_steps(self, cursor: Cursor) -> int | None:
        """The number of steps from `cursor` to the end of its pass; None if endless or unknown."""

    def steps(self, cursor: Cursor) -> Iterator[Step]: ...

    def peek_steps(self, cursor: Cursor) -> Iterator[Step]:
        """Like `steps`, but does not consume a sampler: `steps` still yields these steps later."""

    def cursor_after(self, steps: int) -> Cursor:
        """The cursor after `steps` steps from the start of epoch 0, in a pass with no end."""


@dataclass
class RecipeSchedule:
    """Steps in the recipe's order, sharded over the ranks."""

    recipe: Recipe
    order: Order
    ranks: Ranks
    repeat: int | None
    knows_next_pass = True

    def __post_init__(self) -> None:
        count, world_size = self.order.count, self.ranks.world_size
        epochs = (self.repeat or ENDLESS_EPOCHS) if self.recipe.last_batch == "wrap" else 1
        plan = self._plan(count * epochs)
        if plan.num_steps(rank=world_size - 1):
            return
        if self.recipe.last_batch == "drop":
            raise RecipeError(
                f'The data has {count} samples, so last_batch="drop" would drop them all: a step '
                f"takes {plan.batch_size} on each of {world_size} rank(s). Lower batch_size, or "
                'set last_batch="partial" or "pad".'
            )
        raise RecipeError(
            f"The data has {count} samples for {world_size} ranks, so some ranks would get none. "
            'Use fewer ranks, or set last_batch="pad" and use batch.mask.'
        )

    def steps_per_epoch(self) -> int:
        return self._steps_for(self.order.count)

    def rows_per_epoch(self) -> int:
        plan, steps = self._plan(self.order.count), self.steps_per_epoch()
        # Only the last two steps can be short.
        full = max(0, steps - 2)
        tail = sum(len(plan.positions(step, self.ranks.rank)) for step in range(full, steps))
        return full * plan.batch_size + tail

    def remaining_steps(self, cursor: Cursor) -> int | None:
        if self.repeat is None:
            return None
        left = 0 if cursor.ended else self.order.count - cursor.used
        later_epochs = cursor.stop_epoch(self.repeat) - cursor.epoch - 1
        if self.recipe.last_batch == "wrap":
            return self._steps_for(left + later_epochs * self.order.count)
        return self._steps_for(left) + later_epochs * self.steps_per_epoch()

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        used = self.order.count if cursor.ended else cursor.used
        stop = cursor.stop_epoch(self.repeat)
        joined = stop - cursor.epoch if self.recipe.last_batch == "wrap" else 1
        for epoch in range(cursor.epoch, stop, joined):
            yield from self._joined_steps(cursor.first_epoch, epoch, used, joined)
            used = 0

    peek_steps = steps

    def cursor_after(self, steps: int) -> Cursor:
        count = self.order.count
        if self.recipe.last_batch == "wrap" and self.repeat is None:
            epoch, used = divmod(self._plan(count * ENDLESS_EPOCHS).used_after(steps), count)
        else:
            epoch, step = divmod(steps, self.steps_per_epoch())
            used = self._plan(count).used_after(step)
        return Cursor(epoch, epoch, used)

    def _joined_steps(self, first_epoch: int, epoch: int, used: int, epochs: int) -> Iterator[Step]:
        """Steps over `epochs` concatenated epochs. Positions count from the start of `epoch`."""
        count = self.order.count
        plan = self._plan(epochs * count - used)
        steps = plan.num_steps(self.ranks.rank)
        for step, (span, used_after) in enumerate(plan.steps(self.ranks.rank), 1):
            if step == steps and plan.pads_idle_ranks and plan.has_idle_ranks():
                warn(
                    "The resumed epoch ends with fewer samples than there are ranks. To keep the "
                    "steps equal, ranks left without a sample repeat one, with batch.mask false."
                )
            epochs_passed, last_position = divmod(used + used_after - 1, count)
            ended = step == steps or last_position + 1 == count
            cursor = Cursor(first_epoch, epoch + epochs_passed, last_position + 1, ended)
            span = range(used + span.start, used + span.stop)
            if span.stop <= epochs * count:
                yield Step(self.order.rows(epoch, span), np.ones(len(span), bool), cursor)
                continue
            positions = np.arange(span.start, span.stop)
            if epochs > 1:
                rows = self.order.rows(epoch, span)
            else:
                rows = make_rows(epoch, positions, self.order.ids(epoch, span))
            yield Step(rows, positions < epochs * count, cursor)

    def _plan(self, count: int) -> ShardPlan:
        batch_size, world_size = self.recipe.batch_size or 1, self.ranks.world_size
        # A resumed epoch may end with fewer samples than ranks. Give the idle ranks a padding row,
        # but only if an uninterrupted epoch would give all ranks the same number of steps.
        is_uneven = batch_size == 1 and self.order.count % world_size
        pads = bool(count % self.order.count and self.recipe.batch_size and not is_uneven)
        return ShardPlan(count, batch_size, world_size, self.recipe.last_batch, pads)

    def _steps_for(self, count: int) -> int:
        return self._plan(count).num_steps(self.ranks.rank)
