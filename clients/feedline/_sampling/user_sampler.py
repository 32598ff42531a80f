"""Steps from a user's `sampler` or `batch_sampler`. Each rank gets all that its sampler yields."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._checkpoint.cursor import Cursor
from feedline._distributed.ranks import Ranks
from feedline._sampling.order import Order, make_rows
from feedline._sampling.sampler_epoch import (
    find_epoch_sampler,
    set_epoch_unless_script_does,
    whole_numbers_of,
)
from feedline._sampling.schedule import Step
from feedline_protocol.errors import RecipeError
from feedline_protocol.keyed import Ids
from feedline_protocol.recipe import Recipe
from feedline_protocol.sampling import Sampling

# Random augmentations depend on a row's position in the epoch. Each rank gets its own range of
# positions, so that ranks do not get the same random values.
POSITIONS_PER_RANK = 2**40
_END = object()


class UnsizedError(RecipeError, TypeError):
    """Also a TypeError, which is what callers of `len()` expect from an object with no length."""


def _length(sampler: Iterable[Any]) -> int:
    if not isinstance(sampler, Sized):
        raise UnsizedError("The loader has no length, because its sampler has no __len__.")
    return len(sampler)


def is_generator(sampler: Any) -> bool:
    """Whether the sampler can be iterated only once."""
    return isinstance(getattr(sampler, "sampler", sampler), Iterator)


class BatchedSampler:
    """Groups a sampler's ids into batches of the recipe's size."""

    def __init__(self, sampler: Iterable[int], recipe: Recipe) -> None:
        if recipe.last_batch not in ("drop", "partial"):
            raise RecipeError(
                f'With a sampler, last_batch must be "drop" or "partial", but is '
                f"{recipe.last_batch!r}."
            )
        self.sampler = sampler
        self._size = recipe.batch_size or 1
        self._min_size = self._size if recipe.last_batch == "drop" else 1

    def __iter__(self) -> Iterator[list[int]]:
        ids = iter(self.sampler)
        while len(batch := list(itertools.islice(ids, self._size))) >= self._min_size:
            yield batch

    def __len__(self) -> int:
        return (_length(self.sampler) + self._size - self._min_size) // self._size


def as_batch_sampler(
    recipe: Recipe, sampler: Iterable[int] | None, batch_sampler: Iterable[Iterable[int]] | None
) -> Iterable[Iterable[int]] | None:
    if sampler is None and batch_sampler is None:
        return None
    sampling = recipe.sampling or Sampling()
    sets_length = sampling.repeats > 1 or sampling.epoch_size
    if recipe.is_weighted or sets_length or sampling.shuffle_window or not sampling.reshuffle:
        raise RecipeError(
            "A sampler decides the order by itself, so the recipe's weights, repeats, epoch_size, "
            "reshuffle and shuffle_window would be ignored. Remove the sampler or those settings."
        )
    if sampler is None:
        return batch_sampler
    if batch_sampler is not None:
        raise RecipeError("Pass sampler= or batch_sampler=, not both.")
    if recipe.has_bucketed_batches:
        raise RecipeError(
            "A sampler's batches would mix the sizes of AspectBuckets. Remove the sampler: the "
            "loader shuffles and shards by itself."
        )
    return BatchedSampler(sampler, recipe)


@dataclass
class SamplerSchedule:
    sampler: Iterable[Iterable[int]]
    order: Order
    ranks: Ranks
    repeat: int | None
    knows_next_pass = False

    def __post_init__(self) -> None:
        self._epoch_sampler = find_epoch_sampler(self.sampler)
        self._peeked: tuple[Cursor, dict[str, int], Iterator[Step]] | None = None

    def steps_per_epoch(self) -> int:
        return _length(self.sampler)

    def rows_per_epoch(self) -> int:
        # Raises if the sampler has no length: it may be a generator, which counting would exhaust.
        self.steps_per_epoch()
        return sum(len(list(batch)) for batch in self.sampler)

    def remaining_steps(self, cursor: Cursor) -> int | None:
        try:
            steps = self.steps_per_epoch()
        except TypeError:
            return None
        if self.repeat is None:
            return None
        epochs = cursor.stop_epoch(self.repeat) - cursor.epoch
        return epochs * steps - (steps if cursor.ended else cursor.used)

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        peeked, self._peeked = self._peeked, None
        # Reuse the steps that `peek_steps` began, unless the cursor or the sampler's epoch has
        # changed since.
        is_current = peeked and peeked[:2] == (cursor, whole_numbers_of(self._epoch_sampler))
        return peeked[2] if peeked and is_current else self._steps(cursor)

    def peek_steps(self, cursor: Cursor) -> Iterator[Step]:
        ahead, kept = itertools.tee(self.steps(cursor))
        for step in ahead:
            self._peeked = (cursor, whole_numbers_of(self._epoch_sampler), kept)
            yield step

    def cursor_after(self, steps: int) -> Cursor:
        epoch, used = divmod(steps, self.steps_per_epoch())
        return Cursor(epoch, epoch, used)

    def _steps(self, cursor: Cursor) -> Iterator[Step]:
        skip = 0 if cursor.ended else cursor.used
        for epoch in range(cursor.epoch + cursor.ended, cursor.stop_epoch(self.repeat)):
            yield from itertools.islice(self._epoch_steps(cursor.first_epoch, epoch), skip, None)
            skip = 0

    def _epoch_steps(self, first_epoch: int, epoch: int) -> Iterator[Step]:
        if self._epoch_sampler is not None:
            set_epoch_unless_script_does(self._epoch_sampler, epoch)
        batches = iter(self.sampler)
        position = self.ranks.rank * POSITIONS_PER_RANK
        if (next_batch := next(batches, _END)) is _END:
            raise RecipeError(
                f"The sampler gave no batch in epoch {epoch}. A generator runs only once: "
                "pass a list, or an object whose __iter__ starts again."
            )
        for number in itertools.count(1):
            # Copy the ids before advancing the sampler, which may reuse its list.
            ids = self._to_sample_ids(next_batch)
            next_batch = next(batches, _END)
            rows = make_rows(epoch, position + np.arange(len(ids)), ids)
            cursor = Cursor(first_epoch, epoch, number, ended=next_batch is _END)
            yield Step(rows, np.ones(len(ids), bool), cursor)
            if cursor.ended:
                return
            position += len(ids)

    def _to_sample_ids(self, batch: Any) -> Ids:
        count = self.order.selection.count
        with contextlib.suppress(TypeError, ValueError):
            batch = batch.tolist() if hasattr(batch, "tolist") else list(batch)
            indices = np.array(batch)
            is_list = indices.ndim == 1 and indices.size > 0 and indices.dtype.kind in "iu"
            if is_list and indices.min() >= 0 and indices.max() < count:
                return self.order.selection.in_order(indices.astype(np.int64))
        raise RecipeError(
            f"A batch must be a list of one or more ids from 0 to {count - 1}, but the sampler "
            f"gave {batch!r:.200}. batch_sampler= takes lists of ids, and sampler= single ids."
        )
