"""Keeping Feedline in the loaders that Accelerate's `prepare` and `skip_first_batches` return.

Both functions take a loader apart, wrap its batch sampler, and construct PyTorch's DataLoader from
the parts. Accelerate has no hook for that, so this module replaces the name `DataLoader` in
`accelerate.data_loader` with a function. Loaders that are not Feedline's are built as before.
"""

import sys
import weakref
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils import data

import feedline
from feedline._checkpoint.cursor import ENDLESS_EPOCHS, Cursor
from feedline_protocol.errors import StateError

_loaders = weakref.WeakValueDictionary[int, Any]()
"""The loader that was taken apart last comes last. It may share its parts with earlier ones."""


def watch(loader: Any) -> None:
    """Make sure that Feedline serves any loader that Accelerate builds from this loader's parts."""
    if module := sys.modules.get("accelerate.data_loader"):
        _loaders.pop(id(loader), None)
        _loaders[id(loader)] = loader
        vars(module)["DataLoader"] = _build


def skip_batches(loader: feedline.Loader, steps: int) -> None:
    """Make the next loop leave out its first `steps` batches. A loaded state must agree."""
    tracker, start = loader._tracker, _cursor_after(loader, steps)
    if not (loaded := tracker.next_start()).used:
        tracker.move_to(tracker.followed.position_at(start))
    elif loaded != start:
        raise StateError(
            f"The loader's state resumes after {loaded.used} samples of epoch {loaded.epoch}, "
            f"but the skipped batches hold {start.used}. Iterate over the loader itself: with "
            "a loaded state, it needs no skip_first_batches()."
        )
    # Without this call, a loop from the end of an epoch would run the next epoch.
    tracker.set_epoch(start.epoch)


def _cursor_after(loader: feedline.Loader, steps: int) -> Cursor:
    cursor = Cursor.start_of(loader.epoch)
    if loader._batch_sampler is None:
        for step in islice(loader._start().schedule.steps(cursor), steps):
            cursor = step.cursor
        return cursor
    # A user's sampler is not run here, because that may advance its random state.
    count = len(loader)
    epochs, last = divmod(min(steps, count * (loader.repeat or ENDLESS_EPOCHS)) - 1, count)
    return Cursor(cursor.epoch, cursor.epoch + epochs, last + 1, ended=last + 1 == count)


def _build(dataset: Any, **options: Any) -> data.DataLoader[Any]:
    sampler: Any = options.get("batch_sampler")
    skips: list[int | None] = []
    while True:
        for origin in reversed(list(_loaders.values())):
            if origin._has_parts(dataset, sampler):
                if skips and None not in skips:
                    return _Skipping(origin, sum(filter(None, skips)), options)
                if isinstance(origin, data.DataLoader):
                    return origin._rebuild(options)  # type: ignore[attr-defined,no-any-return]
        if not hasattr(sampler, "batch_sampler"):
            return data.DataLoader(dataset, **options)
        skips.append(getattr(sampler, "skip_batches", None))
        sampler = sampler.batch_sampler


class _Skipping(data.DataLoader[Any]):
    """The origin's next epoch without its first batches, which are not read."""

    def __init__(self, origin: Any, skipped: int, options: dict[str, Any]) -> None:
        # Accelerate's default prefetch_factor is not allowed without workers.
        options["prefetch_factor"] = None
        super().__init__(origin.dataset, **options)
        self._origin, self._skipped = origin, skipped
        self.state_dict, self.load_state_dict = origin.state_dict, origin.load_state_dict
        self.set_epoch = origin.set_epoch

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches: Iterator[Any] = self._origin._iterate(self._skipped)
        return batches

    def __len__(self) -> int:
        return max(0, len(self._origin) - self._skipped)

    def check_worker_number_rationality(self) -> None:
        """The server decides the number of workers, so PyTorch's warning does not apply."""
