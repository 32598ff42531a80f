"""Steps chosen by a user's batch sampler, which is taken as this rank's own."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np

from feedline._order import Order
from feedline._ranks import Ranks
from feedline._schedule import Place, Step, rows_of
from feedline_protocol.errors import RecipeError
from feedline_protocol.keyed import Ids

# Each rank draws its random values from positions of its own.
_POSITIONS_A_RANK = 2**40


class UnsizedError(RecipeError, TypeError):
    """A TypeError too, which is how Python asks whether something has a length."""


class SamplerSchedule:
    looks_ahead = False

    def __init__(
        self, sampler: Iterable[Iterable[int]], order: Order, ranks: Ranks, repeat: int | None
    ) -> None:
        self._sampler = sampler
        self._order = order
        self._ranks = ranks
        self._repeat = repeat
        # PyTorch's BatchSampler keeps the shuffling sampler inside it.
        candidates = (sampler, getattr(sampler, "sampler", None))
        self._shuffler: Any = next((c for c in candidates if hasattr(c, "set_epoch")), None)
        self._epoch_last_set = 0

    def steps_per_epoch(self) -> int:
        if not isinstance(self._sampler, Sized):
            raise UnsizedError(
                "The loader has no length, because its batch_sampler has no __len__."
            )
        return len(self._sampler)

    def rows_per_epoch(self) -> int:
        # Only a sampler with a length is known to start again after being counted.
        self.steps_per_epoch()
        return sum(len(list(batch)) for batch in self._sampler)

    def steps_from(self, place: Place) -> int | None:
        if self._repeat is None or not isinstance(self._sampler, Sized):
            return None
        epochs = place.stop_epoch(self._repeat) - place.epoch
        return epochs * len(self._sampler) - (len(self._sampler) if place.ended else place.used)

    def steps(self, place: Place) -> Iterator[Step]:
        given = 0 if place.ended else place.used
        for epoch in range(place.epoch + place.ended, place.stop_epoch(self._repeat)):
            yield from itertools.islice(self._epoch_steps(place.first_epoch, epoch), given, None)
            given = 0

    def _epoch_steps(self, first_epoch: int, epoch: int) -> Iterator[Step]:
        self._tell_epoch(epoch)
        batches = map(self._checked, self._sampler)
        position = self._ranks.rank * _POSITIONS_A_RANK
        ids = next(batches, None)
        if ids is None:
            raise RecipeError(
                f"batch_sampler gave no batch in epoch {epoch}. A generator runs only once: "
                "pass a list, or an object whose __iter__ starts again."
            )
        for number in itertools.count(1):
            following = next(batches, None)
            rows = rows_of(epoch, position + np.arange(len(ids)), ids)
            after = Place(first_epoch, epoch, number, ended=following is None)
            yield Step(rows, np.ones(len(ids), bool), after)
            if following is None:
                return
            position, ids = position + len(ids), following

    def _tell_epoch(self, epoch: int) -> None:
        """Unless the script sets the sampler's epoch itself."""
        if self._shuffler is None:
            return
        if getattr(self._shuffler, "epoch", self._epoch_last_set) == self._epoch_last_set:
            self._shuffler.set_epoch(epoch)
            self._epoch_last_set = getattr(self._shuffler, "epoch", epoch)

    def _checked(self, batch: Any) -> Ids:
        indices = np.array(list(batch) if isinstance(batch, Iterable) else batch)
        count = self._order.count
        is_list = indices.ndim == 1 and indices.size > 0 and indices.dtype.kind in "iu"
        if not is_list or indices.min() < 0 or indices.max() >= count:
            raise RecipeError(
                f"batch_sampler must give lists of one or more ids from 0 to {count - 1}, "
                f"but gave {indices.tolist()!r:.200}."
            )
        return self._order.selection.in_order(indices.astype(np.int64))
