"""Answering a `Fetch`: a reader thread reads, a worker thread computes, the event loop sends."""

import itertools
import logging
import time
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cache, partial

import msgspec
import numpy as np

from feedline_loader.batch.builder import BuiltBatch, PendingBatch
from feedline_loader.engines.base import Engine
from feedline_loader.sources.base import Column
from feedline_protocol import messages, nested
from feedline_protocol.columns import is_numeric
from feedline_protocol.edits import Finisher
from feedline_protocol.framing import ALIGNMENT, encode_rows
from feedline_protocol.keyed import Ids
from feedline_protocol.messages import BatchReply, Message
from feedline_server.net.loop import Loop
from feedline_server.service.budget import is_out_of_files
from feedline_server.service.catalog import OpenRecipe
from feedline_server.service.scheduler import Scheduler
from feedline_server.service.sessions import Session, Sessions, failure_reply
from feedline_server.service.sharing import BatchSharing, SharedBatch
from feedline_server.shared_memory.pool import BatchAllocator

log = logging.getLogger("feedline")

_RETRY_READ_SECONDS = 10.0
_RETRY_PAUSE_SECONDS = 0.05


@dataclass(slots=True)
class BatchRequest:
    session: Session
    recipe: OpenRecipe
    id: int
    rows: Ids
    compact: bool
    edits: bool
    shared: SharedBatch | None
    """Set if other jobs are expected to ask for the same rows."""
    received_at: float = field(default_factory=time.perf_counter)


@dataclass
class RequestRunner:
    """Takes each batch request from the event loop to the scheduler, and its reply back."""

    sessions: Sessions
    scheduler: Scheduler
    sharing: BatchSharing
    loop: Loop
    engine: Engine

    def submit(self, request: BatchRequest) -> None:
        if not (session := request.session).is_closed:
            source, work = request.recipe.shared_source, _BatchWork(self, request)
            self.scheduler.submit(session, source, request.id, len(request.rows), work)

    def send(self, request: BatchRequest, reply: Message, allocator: BatchAllocator) -> None:
        session = request.session
        session.open_requests -= 1
        if isinstance(reply, BatchReply) and not session.is_closed:
            for counter in (session.counter, self.sessions.counter):
                counter.served += len(reply.names)
                counter.bad += len(reply.bad)
            reply.seconds["server"] = time.perf_counter() - request.received_at
            try:
                retired = session.slots.send_to_client(allocator.slots) if session.slots else ()
            except OSError:
                self.sessions.close(session, "it stopped accepting shared memory")
                return
            late = [self.engine.late_warning, *request.recipe.builder.data_warnings.since_survey()]
            if retired or allocator.shortage or any(late):
                warnings = _warn_once(session, allocator.shortage, late)
                reply = msgspec.structs.replace(reply, retired=retired, warnings=warnings)
        self.sessions.reply(session, reply, allocator.frames)


@dataclass
class _BatchWork:
    """One request's `read` and `compute` stages, which the scheduler runs."""

    runner: RequestRunner
    request: BatchRequest
    pending: PendingBatch | None = None
    """Stays None if another request builds the shared batch."""

    @property
    def code_group(self) -> int | None:
        recipe = self.request.recipe
        return recipe.id if recipe.has_calls else None

    def read(self) -> int | None:
        request, shared = self.request, self.request.shared
        try:
            if self.pending is None:
                if shared and not shared.build_lock.acquire(blocking=False):
                    return self._wait_for(shared)
                self.pending = request.recipe.builder.start(request.rows)
            self._read_samples(self.pending)
            return self.pending.nbytes()
        except Exception as error:
            self._fail(error, BatchAllocator(None))
            return None

    def compute(self) -> bool:
        request = self.request
        if request.session.is_closed and request.shared is None:
            return True
        allocator = BatchAllocator(request.session.slots)
        try:
            if (batch := self._build(allocator)) is None:
                allocator.free_unsent(batch_failed=True)
                return False
            finishings = request.recipe.builder.finishings
            self._reply(_pack(request.id, batch, finishings, allocator), allocator)
        except Exception as error:
            self._fail(error, allocator)
        return True

    def _wait_for(self, shared: SharedBatch) -> int | None:
        if shared.future.done():
            return 0
        # Another request is building this batch. Resubmit this request when the batch is ready,
        # since waiting here would block a reader thread.
        resubmit = partial(self.runner.submit, self.request)
        shared.future.add_done_callback(lambda _: self.runner.loop.call_soon(resubmit))
        return None

    def _read_samples(self, pending: PendingBatch) -> None:
        """Retries while no file descriptor is free.

        A flood of connections can take every descriptor until the event loop cuts the surplus.
        """
        deadline = time.monotonic() + _RETRY_READ_SECONDS
        while True:
            try:
                return self.request.recipe.builder.read(pending)
            except Exception as error:
                if not is_out_of_files(error) or time.monotonic() > deadline:
                    raise
            time.sleep(_RETRY_PAUSE_SECONDS)

    def _build(self, allocator: BatchAllocator) -> BuiltBatch | None:
        request, shared, builder = self.request, self.request.shared, self.request.recipe.builder
        deferrable = builder.compact_fields(with_edits=request.compact and request.edits)
        compact = deferrable if request.compact else ()
        if shared is None:
            assert self.pending is not None
            return builder.compute(self.pending, allocator.allocate, compact)
        if self.pending is not None:
            # Edits are deferred only if this job applies them itself. Otherwise the server would
            # have to apply them once for each job.
            if (batch := builder.compute(self.pending, compact=deferrable)) is None:
                return None
            shared.future.set_result(batch)
            self.runner.loop.call_soon(partial(self.runner.sharing.on_built, shared))
        return builder.finish(shared.future.result(), allocator.allocate, keep=compact)

    def _fail(self, error: Exception, allocator: BatchAllocator) -> None:
        if (shared := self.request.shared) and not shared.future.done():
            shared.future.set_exception(error)
            self.runner.loop.call_soon(partial(self.runner.sharing.on_built, shared))
        self._reply(failure_reply(self.request.id, error), allocator)

    def _reply(self, reply: Message, allocator: BatchAllocator) -> None:
        allocator.free_unsent(batch_failed=isinstance(reply, messages.Failure))
        self.runner.loop.call_soon(partial(self.runner.send, self.request, reply, allocator))


def _warn_once(session: Session, shortage: str | None, late: list[str | None]) -> tuple[str, ...]:
    warnings = []
    if shortage and not session.warned_of_shortage:
        session.warned_of_shortage = True
        warnings.append(
            f"Shared memory is short ({shortage}), so some batches are sent as ZeroMQ frames, "
            "which is slower. Keep fewer batches, or give the server more memory."
        )
    for warning in late:
        if warning and warning not in session.warnings_sent:
            session.warnings_sent += (warning,)
            warnings.append(warning)
    for warning in warnings:
        log.warning(warning, extra={"is_in_reply": True})
    return tuple(warnings)


def _pack(
    id: int, batch: BuiltBatch, finishings: Container[str], allocator: BatchAllocator
) -> BatchReply:
    """A shared batch is always copied, so each job may write into the arrays that it receives."""
    return BatchReply(
        id,
        {name: _pack_column(column, allocator) for name, column in batch.columns.items()},
        ids=encode_rows(batch.ids),
        names=batch.names,
        bad=tuple(batch.bad),
        seconds=dict(batch.seconds),
        compact=tuple(name for name in batch.compact if name in finishings),
        edited={
            name: _pack_edits(finisher, allocator)
            for name, finisher in batch.compact.items()
            if name not in finishings
        },
    )


def _pack_edits(finisher: Finisher, allocator: BatchAllocator) -> messages.EditedField:
    noise = _pack_column(list(finisher.noise), allocator) if finisher.noise else None
    return messages.EditedField(finisher.planar, finisher.finishing, finisher.edits, noise)


@cache
def _name_of(dtype: np.dtype[np.generic]) -> str:
    """NumPy computes the name in Python each time."""
    return dtype.name


def _pack_column(column: Column, allocator: BatchAllocator) -> messages.WireColumn:
    if isinstance(column, np.ndarray):
        dtype_name = _name_of(column.dtype)
        return messages.DenseColumn(dtype_name, column.shape, allocator.place(column))
    if nested.is_nested(column):
        structure, flat = nested.pack(
            nested.gather(column), lambda size: allocator.allocate([size], np.uint8)
        )
        return messages.NestedColumn(structure, allocator.place(flat))
    if not is_numeric(column):
        return messages.TextColumn(list(column))
    dtype = column[0].dtype  # The builder gives all rows the same dtype.
    sizes = (-(-row.size * dtype.itemsize // ALIGNMENT) * ALIGNMENT for row in column)
    *offsets, total = itertools.accumulate(sizes, initial=0)
    flat = allocator.allocate([total], np.uint8)
    for row, start, stop in zip(column, offsets, [*offsets[1:], total], strict=True):
        values = flat[start:stop].view(dtype)
        values[: row.size] = row.ravel()
        # The alignment padding must not leak what the memory held before.
        values[row.size :] = 0
    shapes = tuple(row.shape for row in column)
    return messages.RaggedColumn(dtype.name, shapes, tuple(offsets), allocator.place(flat))
