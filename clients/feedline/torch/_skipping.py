"""What `accelerate.skip_first_batches` needs in order to resume a loader.

That function makes a torch DataLoader from the loader's `dataset` and `batch_sampler`, and drops
the sampler's first lists. So each list also says where its batch starts. Given such a list,
`dataset` moves the loader there and returns the loader's own batch. No skipped batch is read.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data._utils.collate import default_collate_fn_map

import feedline
from feedline._checkpoint.cursor import Cursor
from feedline_protocol.errors import RecipeError, StateError


@dataclass(frozen=True)
class BatchSamplerView:
    """The batches of the loader's next epoch, as lists of indices into `loader.dataset`."""

    _loader: feedline.Loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        loader, reader = self._loader, _BatchReader(self._loader)
        ids = loader._order().selection.all_ids()
        cursor = loader._tracker.next_start()
        cursor = cursor if cursor.ended else cursor._replace(used=0)
        for step in loader._start().schedule.steps(cursor):
            yield BatchIndices(np.searchsorted(ids, step.rows[:, 2]).tolist(), reader, cursor)
            cursor = step.cursor

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


class BatchIndices(list[int]):
    def __init__(self, indices: list[int], reader: "_BatchReader", start: Cursor) -> None:
        super().__init__(indices)
        self._reader, self._start = reader, start

    def __reduce__(self) -> Any:
        """A DataLoader's worker gets a plain list, and reads its samples one by one."""
        return list, (list(self),)

    def read(self) -> list[Any]:
        """What the DataLoader's `collate_fn` turns into the batch."""
        return self._reader.read(self._start)


@dataclass(frozen=True)
class _Collated:
    batch: Any


default_collate_fn_map[_Collated] = lambda items, **_: items[0].batch


class _BatchReader:
    def __init__(self, loader: feedline.Loader) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None

    def read(self, start: Cursor) -> list[Any]:
        if self._batches is None:
            self._batches = self._iterate_from(start)
        batch = next(self._batches)
        return batch if self._loader.collate_fn else [_Collated(batch)]

    def _iterate_from(self, start: Cursor) -> Iterator[Any]:
        loader, tracker = self._loader, self._loader._tracker
        skip_to(loader, start)
        if not loader.collate_fn:
            return iter(loader)
        if loader.transform or getattr(loader, "device", None):
            raise RecipeError(
                "skip_first_batches() runs collate_fn itself, and would leave out this loader's "
                "transform= and device=. Resume with state_dict() and load_state_dict() instead."
            )
        # The DataLoader calls `collate_fn`, so this copy only lists each batch's samples.
        samples = copy.copy(loader)
        samples.collate_fn, samples._tracker = list, tracker
        return iter(samples)


def skip_to(loader: feedline.Loader, start: Cursor) -> None:
    """Make the next loop begin at `start`. A loaded state must agree with that."""
    tracker = loader._tracker
    if not (loaded := tracker.next_start()).used:
        tracker.move_to(tracker.followed.position_at(start))
    elif loaded != start:
        raise StateError(
            f"The loader's state resumes after {loaded.used} samples of epoch {loaded.epoch}, "
            f"but the skipped batches hold {start.used}. Iterate over the loader itself: with "
            "a loaded state, it needs no skip_first_batches()."
        )
