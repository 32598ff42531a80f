"""Fetching several small batches, or single samples, at once, since a request has a fixed cost.

Each step gets the reply, or the error, that it would have got if it had been requested alone.
"""

import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from feedline._transport.server_pool import ServerPool
from feedline._transport.unpacking import ReceivedBatch
from feedline_protocol.keyed import Ids
from feedline_protocol.messages import FieldSpec
from feedline_protocol.nested import NESTED_DTYPE, is_nested
from feedline_protocol.ops import AspectBuckets, Pad
from feedline_protocol.ops.mixing import Mixing
from feedline_protocol.recipe import Recipe

# Values are counted, not bytes, so that images are grouped alike whether they are compact or not.
_MAX_GROUP_VALUES = 20 << 20
# Large groups need larger slots of shared memory, which take longer to make than a short pass would
# save. So they wait for a second epoch, or for this many steps.
_MAX_EARLY_GROUP_VALUES = 5 << 20
_EARLY_STEPS = 256
# A server with many threads asks for many open requests, each of which takes shared memory.
_MAX_OPEN_GROUP_BYTES = 1 << 30
_MAX_GROUP_SAMPLES = 64
# A small batch may still be slow to make, so few are grouped, and none in a very short run.
MAX_GROUP_BATCHES = 4
_BATCHES_SEEN_PER_GROUPED_BATCH = 4
_UNTYPED = ("str", "bytes", NESTED_DTYPE)

_Replies = Sequence[Future[ReceivedBatch]]


class Grouper:
    """Sends one request for several steps, and splits the reply."""

    def __init__(
        self, pool: ServerPool, recipe: Recipe, specs: Mapping[str, FieldSpec], *, unbatched: bool
    ) -> None:
        self.pool = pool
        self._specs = specs
        self._unbatched = unbatched
        # With these ops, a sample's values depend on the other rows of its request.
        self._may_group = not any(field.has(Pad, Mixing, AspectBuckets) for field in recipe.fields)
        self._steps_seen = self._values_seen = self._bytes_seen = 0
        self.is_past_first_epoch = False

    @property
    def size(self) -> int:
        """The number of steps to put in a group: a power of two, which grows as replies arrive.

        It does not depend on timing, so jobs that read the same samples from the same servers soon
        make the same groups, which a server builds once.
        """
        seen = self._steps_seen
        if self._unbatched:
            most = min(_MAX_GROUP_SAMPLES, 4 * seen)
        else:
            most = min(MAX_GROUP_BATCHES, seen // _BATCHES_SEEN_PER_GROUPED_BATCH)
        open_bytes = self._bytes_seen * self.pool.prefetch_depth()
        by_bytes = _MAX_OPEN_GROUP_BYTES * seen // max(1, open_bytes)
        is_early = seen < _EARLY_STEPS and not self.is_past_first_epoch
        max_values = _MAX_EARLY_GROUP_VALUES if is_early else _MAX_GROUP_VALUES
        by_values = max_values * seen // max(1, self._values_seen)
        steps = max(1, min(most, by_bytes, by_values))
        return 1 << (steps.bit_length() - 1)

    def fetch(self, steps: Sequence[Ids]) -> _Replies:
        """A future for each step's rows. Cancelling the last one withdraws the whole request."""
        if len(steps) == 1:
            reply = self.pool.fetch(steps[0])
            reply.add_done_callback(partial(self._count, 1))
            return [reply]
        replies: _Replies = [Future() for _ in steps]
        self._request(steps, replies)
        return replies

    def _request(self, steps: Sequence[Ids], replies: _Replies) -> None:
        group = self.pool.fetch(np.concatenate(steps))
        group.add_done_callback(partial(self._resolve, steps, replies))
        # A strong reference would make a cycle, which would keep the reply's shared memory in use.
        replies[-1].add_done_callback(partial(_cancel, weakref.ref(group)))

    def _resolve(
        self, steps: Sequence[Ids], replies: _Replies, group: Future[ReceivedBatch]
    ) -> None:
        if group.cancelled():
            for reply in replies:
                reply.cancel()
        elif len(steps) > 1 and (group.exception() or not self._keeps_types(group.result())):
            # A server sends each warning only once.
            for message in () if group.exception() else group.result().warnings:
                self.pool.queue_warning(message)
            for rows, reply in zip(steps, replies, strict=True):
                self._request([rows], [reply])
        elif error := group.exception():
            with suppress(InvalidStateError):
                replies[0].set_exception(error)
        else:
            self._count(len(steps), group)
            start = 0
            for rows, reply in zip(steps, replies, strict=True):
                with suppress(InvalidStateError):
                    reply.set_result(group.result().part(start, start + len(rows)))
                start += len(rows)

    def _count(self, steps: int, reply: Future[ReceivedBatch]) -> None:
        if self._may_group and not (reply.cancelled() or reply.exception()):
            for column in reply.result().columns.values():
                self._bytes_seen += (nbytes := _nbytes(column))
                array = column[0] if isinstance(column, list) and column else column
                self._values_seen += nbytes // getattr(array, "itemsize", 1)
            self._steps_seen += steps

    def _keeps_types(self, reply: ReceivedBatch) -> bool:
        """False if a record of an unusual type may have changed the type of the other rows."""
        return all(
            (dtype := self._specs[name].dtype) in _UNTYPED
            or getattr(column[0], "dtype", None) == dtype
            for name, column in reply.columns.items()
            if name not in reply.compact
        )


def _cancel(group: "weakref.ref[Future[ReceivedBatch]]", _: object) -> None:
    if future := group():
        future.cancel()


def _nbytes(value: Any) -> int:
    if is_nested(value):
        return int(value[0].tree.nbytes)
    if isinstance(value, list):
        return sum(map(_nbytes, value))
    return len(value) if isinstance(value, str | bytes) else np.asarray(value).nbytes
