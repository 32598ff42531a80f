"""The two ways to the loader: from the trainer's thread, and from a pipeline's."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.mindspore._columns import dense, row_of
from feedline.mindspore._loader import SharedLoader
from feedline_protocol.errors import StateError

_END = object()


class EpochIterator:
    """Like MindSpore's iterators, it stops at an epoch's end and then goes on with the next.

    It has no queue: the loader prefetches already, and another would only hold shared memory,
    run past the steps trained and turn every error into a RuntimeError.
    """

    def __init__(
        self,
        loader: SharedLoader,
        repeat: int | None,
        num_epochs: int | None,
        columns: Sequence[str],
        present: Callable[[Any], Any],
    ) -> None:
        self._loader = loader
        self._repeat = repeat
        self._epochs_left = -1 if num_epochs is None else num_epochs
        self._columns = list(columns)
        self._present = present
        self._batches: Iterator[Any] | None = None

    def __iter__(self) -> "EpochIterator":
        return self

    def __next__(self) -> Any:
        with self._loader.lock():
            if self._batches is None:
                if self._epochs_left == 0:
                    raise StateError(
                        "This iterator was stopped or has given its num_epochs. Create another."
                    )
                self._epochs_left -= 1
                self._batches = self._loader.one_pass(self._repeat)
            try:
                batch = next(self._batches)
            except BaseException:
                self._batches = None
                raise
        return self._present(batch)

    def get_col_names(self) -> list[str]:
        return self._columns

    def stop(self) -> None:
        self._batches, self._epochs_left = None, 0

    release = stop


class PipelineSource:
    """What one pipeline calls for each epoch, from a thread that reads ahead of the trainer."""

    def __init__(
        self, loader: SharedLoader, repeat: int | None, columns: Sequence[str], probing: bool
    ) -> None:
        self._loader = loader
        self._repeat = repeat
        self._columns = columns
        self._probing = probing
        self._generation = loader.generation

    def __call__(self) -> Iterator[tuple[Any, ...]]:
        batches = None
        while True:
            with self._loader.lock():
                batches = batches or self._begin()
                batch = next(batches, _END)
            if batch is _END:
                return
            yield dense(row_of(batch, self._columns), self._columns)

    def _begin(self) -> Iterator[Any]:
        if self._probing:
            return self._loader.probe()
        if self._generation != self._loader.generation:
            self._loader, self._generation = self._loader.twin(), self._loader.generation
        return self._loader.one_pass(self._repeat)
