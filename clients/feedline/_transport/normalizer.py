"""Normalizing compact batches on a thread of their own.

On the socket thread, that work would delay requests and pings. On the trainer's thread, it would
delay training.
"""

import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue

from feedline._transport.unpacking import ReceivedBatch

_Job = tuple[ReceivedBatch, Future[ReceivedBatch], float]


class Normalizer:
    """Its thread starts at the first batch. Only the socket thread may call the methods."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="feedline-normalize", daemon=True)

    def submit(self, batch: ReceivedBatch, future: Future[ReceivedBatch]) -> None:
        """Resolve `future` with the normalized batch."""
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put((batch, future, time.perf_counter()))

    def stop(self) -> None:
        """The thread ends after the batches that were submitted."""
        self._jobs.put(None)

    def _run(self) -> None:
        while job := self._jobs.get():
            _normalize(*job)
            del job  # Otherwise the idle thread keeps the batch's memory in use.


def _normalize(batch: ReceivedBatch, future: Future[ReceivedBatch], submitted_at: float) -> None:
    if future.done():
        return
    # The future may still be cancelled at any moment.
    try:
        batch = batch.finished()
        # Includes the wait for this thread, as the stages that it is compared with include theirs.
        batch.seconds["normalize"] = time.perf_counter() - submitted_at
        future.set_result(batch)
    except Exception as error:
        with suppress(InvalidStateError):
            future.set_exception(error)
