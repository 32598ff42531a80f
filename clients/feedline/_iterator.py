"""Running a pass (one iteration over a loader): prefetching batches and delivering them in order.

A step is one batch. A window is the steps that are requested but not delivered.
"""

import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any

from feedline._batch.collate import SKIPPED, Collator
from feedline._checkpoint.cursor import Cursor
from feedline._checkpoint.passes import PassTracker, lock
from feedline._distributed.consistency import ConsistencyCheck
from feedline._sampling.schedule import Schedule, Step
from feedline._stats import ErrorBudget, Stats
from feedline._transport.grouping import Grouper
from feedline._transport.server_pool import ServerPool
from feedline._transport.unpacking import ReceivedBatch
from feedline._warnings import warn
from feedline_protocol.errors import BatchError, FeedlineError, SampleError, ServerError

POLL_INTERVAL_SECONDS = 0.1
JOIN_TIMEOUT_SECONDS = 10


@dataclass(slots=True)
class _PendingStep:
    step: Step
    reply: Future[ReceivedBatch]
    collated: Future[Any] | None = None
    """Set once the step has been given to the transform thread, if there is one."""


_Window = Generator[_PendingStep, None, None]
_TransformJob = tuple[Step, Future[ReceivedBatch], Collator, Future[Any]]


@dataclass(eq=False)
class Prefetcher:
    """Runs a loader's passes over one connection. Each pass has its own window of pending steps."""

    pool: ServerPool
    schedule: Schedule
    collate: Collator
    tracker: PassTracker
    stats: Stats
    error_budget: ErrorBudget
    depth: int | None
    """The number of steps to request ahead. None uses the number that the servers ask for."""

    def __post_init__(self) -> None:
        # The steps that the last pass prefetched beyond its end, and the cursor they start at.
        self._saved_window: tuple[Cursor, _Window] | None = None
        collate = self.collate
        self.grouper = Grouper(
            self.pool, collate.recipe, collate.specs, unbatched=collate.unbatched
        )
        self._thread = TransformThread() if self.collate.is_slow else None
        if self._thread:
            self._stop_thread = weakref.finalize(self, self._thread.stop)

    def run_pass(
        self, created_at: int, check: ConsistencyCheck | None, deliver: Callable[[Any], Any]
    ) -> Iterator[Any]:
        tracker = self.tracker
        current = tracker.begin(created_at)
        window: _Window | None = None
        is_interrupted = False
        try:
            if self.schedule.remaining_steps(current.start) == 0:
                # With more ranks or larger batches, a resumed epoch may have no step left.
                if not current.start.ended:
                    tracker.advance(current, current.start._replace(ended=True), is_delivered=False)
                return
            window = self._take_saved_window(current.start) or self._window(current.start)
            while True:
                if check:
                    check.poll(current, is_followed=current is tracker.followed)
                if current.is_finished or (pending := next(window, None)) is None:
                    return
                cursor = pending.step.cursor
                # `pending` is deleted and `batch` is popped below, so that this generator holds no
                # reference that would keep the batch's shared-memory slot in use.
                batch = [deliver(self._wait_for_batch(pending))]
                del pending
                tracker.advance(current, cursor, is_delivered=batch[0] is not SKIPPED)
                if check and current.is_finished and current is tracker.followed:
                    check.report_last_step(current)
                # Save the window for the next pass before yielding the last batch, because a
                # trainer that knows the length never calls next() again.
                if current.is_finished and self.schedule.knows_next_pass:
                    self._save_window((Cursor.start_of(cursor.epoch + 1), window))
                if batch[0] is not SKIPPED:
                    delivered_at = time.perf_counter()
                    yield batch.pop()
                    self.stats.seconds["trainer"] += time.perf_counter() - delivered_at
        except (FeedlineError, KeyboardInterrupt) as error:
            current.has_failed = True
            is_interrupted = not isinstance(error, SampleError | BatchError)
            raise
        finally:
            tracker.end(current, is_interrupted)
            if check and not is_interrupted and not sys.is_finalizing():
                check.report_end(current)
            if window and not (current.is_finished and self.schedule.knows_next_pass):
                window.close()

    def peek(self) -> Any:
        """The next pass's first batch. The caller may modify it: the pass fetches it again."""
        start = self.tracker.next_start()
        if self.schedule.remaining_steps(start) == 0:
            start = Cursor.start_of(start.epoch + 1)
        for step in self.schedule.peek_steps(start):
            batch = self.collate(step, self.pool.wait_or_cancel(self.pool.fetch(step.rows)))
            if batch is not SKIPPED:
                return batch
        raise SampleError("There is no batch to look at: every sample of the epoch is bad.")

    def close(self) -> None:
        self._save_window(None)
        if self._thread:
            self._stop_thread()

    def _save_window(self, new: tuple[Cursor, _Window] | None) -> None:
        with lock:
            old, self._saved_window = self._saved_window, new
        if old:
            old[1].close()

    def _take_saved_window(self, start: Cursor) -> _Window | None:
        """The saved window if it begins at `start`. Any other saved window is closed."""
        with lock:
            if (saved := self._saved_window) and saved[0] == start:
                self._saved_window = None
                return saved[1]
        self._save_window(None)
        return None

    def _window(self, start: Cursor) -> _Window:
        """Yields steps in order, requesting ahead. Closing the generator cancels the requests."""
        steps = self._steps_across_passes(start)
        # A request is for one step, or for a group of small steps.
        requests: deque[deque[_PendingStep]] = deque()
        failure: Exception | None = None
        steps_in_epoch = 0
        try:
            while True:
                max_requests, group_size = self._window_shape()
                while failure is None and len(requests) < max_requests:
                    group: list[Step] = []
                    try:
                        for step in steps:
                            group.append(step)
                            steps_in_epoch = 0 if step.cursor.ended else steps_in_epoch + 1
                            if steps_in_epoch % group_size == 0:
                                break
                    except Exception as error:
                        # A sampler's error is raised at its own step, after the batches before it.
                        failure = error
                    if not group:
                        break
                    requests.append(self._request(group))
                if not requests:
                    break
                while len(requests[0]) > 1:
                    self._start_transforms(requests, max_requests)
                    yield requests[0].popleft()
                self._start_transforms(requests, max_requests)
                self.grouper.is_past_first_epoch |= requests[0][0].step.cursor.ended
                yield requests.popleft().pop()
            if failure is not None:
                raise failure
        finally:
            for pending in chain.from_iterable(requests):
                self.pool.cancel(pending.reply)

    def _window_shape(self) -> tuple[int, int]:
        """The number of requests to keep open, and the number of steps in each."""
        group_size, needed = self.grouper.size, self.pool.prefetch_depth()
        if self.depth is None:
            return needed + 1, group_size
        # Groups must not leave too few requests to keep the servers busy.
        group_size = max(1, min(group_size, self.depth // needed))
        return (self.depth + 1) // group_size, group_size

    def _steps_across_passes(self, start: Cursor) -> Iterator[Step]:
        yield from self.schedule.steps(start)
        while self.schedule.knows_next_pass:
            start = Cursor.start_of(start.stop_epoch(self.schedule.repeat))
            yield from self.schedule.steps(start)

    def _request(self, steps: list[Step]) -> deque[_PendingStep]:
        replies = self.grouper.fetch([step.rows for step in steps])
        return deque(map(_PendingStep, steps, replies))

    def _start_transforms(self, requests: deque[deque[_PendingStep]], max_requests: int) -> None:
        """Give the transform thread as many steps as the window would hold without groups.

        A group's size is limited by the data that arrives, but a transform's results can be far
        larger than that, and are wasted if the loop ends early.
        """
        if self._thread:
            count = max_requests if self.depth is None else self.depth + 1
            for each in islice(chain.from_iterable(requests), count):
                if each.collated is None:
                    each.collated = self._thread.submit(each.step, each.reply, self.collate)

    def _wait_for_batch(self, pending: _PendingStep) -> Any:
        step, started_at = pending.step, time.perf_counter()
        # This step has left the window, so closing the window would not cancel it.
        reply = self.pool.wait_or_cancel(pending.reply)
        arrived_at = time.perf_counter()
        for message in reply.warnings:
            warn(message)
        bad_samples = [sample for sample in reply.bad if step.mask[sample.row]]
        self.stats.record(step, reply, len(bad_samples), waited=arrived_at - started_at)
        self.error_budget.charge(step, bad_samples)
        batch = pending.collated.result() if pending.collated else self.collate(step, reply)
        self.stats.seconds["client"] += time.perf_counter() - arrived_at
        return batch


class TransformThread(threading.Thread):
    """Collates, transforms and uploads batches in order, ahead of the trainer.

    This is a daemon thread and not an executor, because Python joins executors at exit, and would
    hang if a reply never arrived.
    """

    def __init__(self) -> None:
        super().__init__(name="feedline-transform", daemon=True)
        self._jobs: SimpleQueue[_TransformJob | None] = SimpleQueue()
        self._stopping = threading.Event()
        self._pid = os.getpid()
        self.start()

    def submit(self, step: Step, reply: Future[ReceivedBatch], collate: Collator) -> Future[Any]:
        collated: Future[Any] = Future()
        self._jobs.put((step, reply, collate, collated))
        if self._stopping.is_set():
            # The thread may have ended. The job's own future is left to it, in case it has not.
            collated = Future()
            collated.set_exception(_closed_error())
        return collated

    def run(self) -> None:
        while job := self._jobs.get():
            self._process(*job)
            del job  # Otherwise the idle thread keeps the batch's shared memory in use.

    def stop(self) -> None:
        if os.getpid() != self._pid:
            return
        self._stopping.set()
        self._jobs.put(None)
        # Wait for the thread: Python aborts if it exits while a thread is in a framework's native
        # code.
        if threading.current_thread() is not self:
            self.join(JOIN_TIMEOUT_SECONDS)

    def _process(
        self, step: Step, reply: Future[ReceivedBatch], collate: Collator, collated: Future[Any]
    ) -> None:
        while not (reply.done() or self._stopping.is_set()):
            with suppress(futures.TimeoutError, futures.CancelledError):
                reply.exception(POLL_INTERVAL_SECONDS)
        try:
            if self._stopping.is_set():
                raise _closed_error()
            collated.set_result(collate(step, reply.result()))
        except BaseException as error:
            collated.set_exception(error)
            del reply, collated  # The error's traceback holds this frame, which would make a cycle.


def _closed_error() -> ServerError:
    return ServerError("The loader was closed before this batch arrived.")
