"""The steps of a recipe with `AspectBuckets`, whose batches each hold samples of one bucket.

An epoch is a sequence of batches that does not depend on the world size, and the ranks take the
batches in turn. Positions count the samples of that sequence. So a cursor is still one number, and
any number of ranks can continue from it.

Saved states depend on this order, so it must not change.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from feedline._checkpoint.cursor import Cursor
from feedline._distributed.ranks import Ranks
from feedline._sampling.order import Order, make_rows
from feedline._sampling.schedule import Step
from feedline._warnings import warn
from feedline_protocol.errors import RecipeError
from feedline_protocol.keyed import Ids
from feedline_protocol.recipe import Recipe


@dataclass
class BucketSchedule:
    recipe: Recipe
    order: Order
    buckets: NDArray[np.uint8]
    """The bucket of each sample id."""
    ranks: Ranks
    repeat: int | None
    knows_next_pass = True

    def __post_init__(self) -> None:
        self._batch_size = size = self.recipe.batch_size or 1
        self._cached_epoch: tuple[int, Ids, Ids] | None = None
        counts = np.bincount(self.buckets[self.order.selection.all_ids()])
        world_size = self.ranks.world_size
        if self.recipe.last_batch != "drop":
            batches = int((-(-counts // size)).sum())
            self._steps_per_epoch = -(-batches // world_size)
            return
        batches = int((counts // size).sum())
        self._steps_per_epoch = batches // world_size
        advice = 'Use fewer sizes, a lower batch_size, or last_batch="partial".'
        if not self._steps_per_epoch:
            raise RecipeError(
                f"The aspect-ratio buckets fill {batches} batch(es) for {world_size} rank(s), so "
                f'last_batch="drop" would drop all {self.order.count} samples. {advice}'
            )
        if unused := counts[counts < size].sum():
            warn(
                f"{unused} sample(s) are in aspect-ratio buckets that cannot fill a batch, so "
                f'last_batch="drop" leaves them out of every epoch. {advice}'
            )

    def steps_per_epoch(self) -> int:
        return self._steps_per_epoch

    def rows_per_epoch(self) -> int:
        """The number in epoch 0. Other ranks may get the short batches in other epochs."""
        if self.recipe.last_batch != "partial":
            return self._steps_per_epoch * self._batch_size
        return int(np.diff(self._spans(0, 0)[:, self.ranks.rank]).clip(1).sum())

    def remaining_steps(self, cursor: Cursor) -> int | None:
        if self.repeat is None:
            return None
        later_epochs = cursor.stop_epoch(self.repeat) - cursor.epoch - 1
        left = 0 if cursor.ended else len(self._spans(cursor.epoch, cursor.used))
        return left + later_epochs * self._steps_per_epoch

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        used = 0 if cursor.ended else cursor.used
        for epoch in range(cursor.epoch + cursor.ended, cursor.stop_epoch(self.repeat)):
            yield from self._epoch_steps(cursor.first_epoch, epoch, used)
            used = 0

    peek_steps = steps

    def cursor_after(self, steps: int) -> Cursor:
        epoch, step = divmod(steps, self._steps_per_epoch)
        return Cursor(epoch, epoch, int(self._spans(epoch, 0)[:step].max(initial=0)))

    def _epoch_steps(self, first_epoch: int, epoch: int, used: int) -> Iterator[Step]:
        ids, spans = self._batches(epoch)[0], self._spans(epoch, used)
        is_padded = self.recipe.last_batch == "pad"
        for number, step in enumerate(spans, 1):
            if not is_padded and step[-1, 0] == step[-1, 1]:
                warn(
                    "The epoch ends with fewer samples than there are ranks. To keep the steps "
                    "equal, ranks left without a sample repeat one, with batch.mask false."
                )
            start, stop = step[self.ranks.rank].tolist()
            offsets = np.arange(self._batch_size if is_padded else max(1, stop - start))
            mask = start + offsets < stop
            # Padding repeats the batch's own samples, so that it has their size.
            batch = np.resize(ids[start:stop] if mask[0] else ids[-1:], len(offsets))
            rows = make_rows(epoch, np.where(mask, start, len(ids)) + offsets, batch)
            cursor = Cursor(first_epoch, epoch, int(step[-1, 1]), ended=number == len(spans))
            yield Step(rows, mask, cursor)

    def _spans(self, epoch: int, used: int) -> Ids:
        """For each step after `used` positions, and each rank: where its batch starts and stops."""
        bounds, world_size = self._batches(epoch)[1], self.ranks.world_size
        bounds = np.append(used, bounds[bounds > used])
        if self.recipe.last_batch != "drop":
            count = len(bounds) - 1 + -(len(bounds) - 1) % world_size
            if self.recipe.last_batch == "partial":
                bounds = _halve_last_batches(bounds, count)
            bounds = np.pad(bounds, (0, count + 1 - len(bounds)), "edge")
        spans = np.stack([bounds[:-1], bounds[1:]], axis=1)
        if self.recipe.last_batch == "drop":
            spans = spans[np.diff(bounds) == self._batch_size]
        return spans[: len(spans) // world_size * world_size].reshape(-1, world_size, 2)

    def _batches(self, epoch: int) -> tuple[Ids, Ids]:
        cached = self._cached_epoch
        if cached is None or cached[0] != epoch:
            ids = self.order.all_ids(epoch)
            grouped = _group(ids, self.buckets[ids], self._batch_size, self.recipe.shuffle)
            cached = self._cached_epoch = (epoch, *grouped)
        return cached[1:]


def _group(ids: Ids, buckets: NDArray[np.uint8], size: int, shuffle: bool) -> tuple[Ids, Ids]:
    """The ids rearranged into batches of one bucket, and the bounds between those batches."""
    places = np.argsort(buckets, kind="stable")
    extents = pairwise([0, *np.bincount(buckets).cumsum()])
    starts = np.concatenate([np.arange(first, stop, size) for first, stop in extents])
    lengths = np.diff(starts, append=len(ids))
    # A batch takes the place of one of its samples, which keeps a shuffle window's order. With
    # the first sample, rare buckets would always come early. A shuffled id picks one at random.
    offsets = ids[places[starts]] % lengths if shuffle else 0
    order = np.argsort(places[starts + offsets])
    bounds = np.append(0, lengths[order].cumsum())
    indices = np.arange(len(ids)) + np.repeat(starts[order] - bounds[:-1], lengths[order])
    return ids[places[indices]], bounds


def _halve_last_batches(bounds: Ids, count: int) -> Ids:
    """The bounds of `count` batches, or of fewer if there are too few samples."""
    while (missing := count + 1 - len(bounds)) and (np.diff(bounds) > 1).any():
        chosen = np.flatnonzero(np.diff(bounds) > 1)[-missing:]
        bounds = np.insert(bounds, chosen + 1, (bounds[chosen] + bounds[chosen + 1]) // 2)
    return bounds
