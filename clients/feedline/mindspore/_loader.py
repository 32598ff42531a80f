"""The loader that a data set shares with its `repeat()` copies and MindSpore's pipelines."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from mindspore import communication

import feedline
from feedline._checkpoint.cursor import Cursor
from feedline._checkpoint.passes import PassTracker
from feedline._distributed.ranks import Ranks
from feedline._stats import ErrorBudget, Stats
from feedline_protocol.errors import StateError


class SharedLoader(feedline.Loader):
    """A loader whose position only some of its readers may move.

    A MindSpore pipeline begins passes (iterations over the loader) on its own thread, even if their
    batches will never be used. `Reader` decides whether each pass is a `tracked_pass`, which moves
    the position, or a `detached_pass`, which does not.
    """

    generation = 0
    """Incremented when the position is set. Pipelines started earlier then get detached passes."""
    is_reserved = False
    """Whether a `LoaderState` is active, so that only `trainer` may move the position."""
    trainer: object = None
    """The `Reader` that `Model.train` reads from, or None until that reader is made."""

    def __iter__(self) -> Iterator[Any]:
        return self.detached_pass(self.repeat) if self.is_reserved else super().__iter__()

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        with self._lock():
            super().load_state_dict(state, strict=strict)
            self.generation += 1

    def move_to_step(self, step: int, repeat: int | None) -> None:
        """Make the next pass start after `step` batches, counted from the start of epoch 0."""
        if self.recipe.last_batch == "wrap" and repeat not in (1, None):
            raise StateError(
                'set_init_step() does not support last_batch="wrap" with a repeat count. '
                "Resume with load_state_dict()."
            )
        with self._lock():
            self.set_repeat(repeat)
            cursor = self._start().schedule.cursor_after(step)
            first_epoch = cursor.epoch - cursor.epoch % (repeat or 1)
            self._tracker.restore(cursor._replace(first_epoch=first_epoch))
            self.generation += 1

    def steps_in(self, epochs: int) -> int:
        if self._batch_sampler is not None:
            return epochs * len(self)
        return self._recipe_schedule(epochs).remaining_steps(Cursor.start_of(0)) or 0

    def tracked_pass(self, repeat: int | None) -> Iterator[Any]:
        self.set_repeat(repeat)
        return super().__iter__()

    def detached_pass(
        self, repeat: int | None, epoch: int | None = None, **changes: Any
    ) -> Iterator[Any]:
        """A pass that changes neither the position nor the statistics. It shares the connection."""
        shared = self._start()
        schedule = copy.copy(shared.schedule)
        schedule.repeat = repeat
        tracker = PassTracker(self.epoch if epoch is None else epoch, repeat)
        stats, budget = Stats(self.recipe), ErrorBudget(self.recipe)
        budget.rank_samples = self._error_budget.rank_samples
        own = dataclasses.replace(
            shared, schedule=schedule, tracker=tracker, stats=stats, error_budget=budget, **changes
        )
        with closing(own):
            yield from own.run_pass(tracker.clock, None, self._deliver)

    def probe(self) -> Iterator[Any]:
        """Batches for inferring shapes and types. A user's sampler is peeked, not consumed."""
        if self._batch_sampler is None:
            yield from self.detached_pass(1, depth=0)
        else:
            yield self.peek()

    def set_repeat(self, repeat: int | None) -> None:
        """Set the number of epochs in the passes that begin from now on."""
        with self._lock():
            if repeat == self.repeat:
                return
            self.repeat = self._tracker.repeat = repeat
            old, self._prefetcher = self._prefetcher, None
            if old is not None and not self._tracker.followed.is_open:
                old.close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"is_reserved": False, "trainer": None}

    def _framework_ranks(self) -> Ranks | None:
        if communication.GlobalComm.INITED:
            return Ranks(communication.get_rank(), communication.get_group_size())
        return None
