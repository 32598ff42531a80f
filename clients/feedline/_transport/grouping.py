"""Fetching samples that are delivered one at a time in groups, since a request has a fixed cost.

Each sample gets the reply, or the error, that it would have got if it had been requested alone.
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
from feedline_protocol.nested import NESTED_DTYPE, NestedRow
from feedline_protocol.ops import Pad
from feedline_protocol.ops.mixing import Mixing
from feedline_protocol.recipe import Recipe

_MAX_GROUP_ROWS = 64
_MAX_GROUP_BYTES = 20 << 20
_UNTYPED = ("str", "bytes", NESTED_DTYPE)


class SampleGrouper:
    """Sends one request for several samples, and splits the reply."""

    def __init__(self, pool: ServerPool, recipe: Recipe, specs: Mapping[str, FieldSpec]) -> None:
        self.pool = pool
        self._specs = specs
        # With these ops, a sample's values depend on the other rows of its request.
        depends_on_others = any(field.has(Pad, Mixing) for field in recipe.fields)
        self._max_rows = 1 if depends_on_others else _MAX_GROUP_ROWS
        self._rows_seen = self._bytes_seen = 0

    @property
    def size(self) -> int:
        """The number of samples to put in a group: a power of two, which grows as samples arrive.

        Jobs that read the same samples thus soon make the same groups, which a server builds once.
        """
        fitting = _MAX_GROUP_BYTES * self._rows_seen // max(1, self._bytes_seen)
        rows = max(1, min(fitting, self._max_rows, 4 * self._rows_seen))
        return 1 << (rows.bit_length() - 1)

    def fetch(self, rows: Ids) -> list[Future[ReceivedBatch]]:
        """A future for each row. Cancelling the last one withdraws the whole group's request."""
        samples: list[Future[ReceivedBatch]] = [Future() for _ in range(len(rows))]
        self._request(rows, samples)
        return samples

    def _request(self, rows: Ids, samples: Sequence[Future[ReceivedBatch]]) -> None:
        group = self.pool.fetch(rows)
        group.add_done_callback(partial(self._resolve, rows, samples))
        # A strong reference would make a cycle, which would keep the reply's shared memory in use.
        samples[-1].add_done_callback(partial(_cancel, weakref.ref(group)))

    def _resolve(
        self, rows: Ids, samples: Sequence[Future[ReceivedBatch]], group: Future[ReceivedBatch]
    ) -> None:
        if group.cancelled():
            for sample in samples:
                sample.cancel()
        elif len(rows) > 1 and (group.exception() or not self._keeps_types(group.result())):
            for row, sample in enumerate(samples):
                self._request(rows[row : row + 1], [sample])
        elif error := group.exception():
            with suppress(InvalidStateError):
                samples[0].set_exception(error)
        else:
            reply = group.result()
            self._bytes_seen += sum(map(_nbytes, reply.columns.values()))
            self._rows_seen += len(rows)
            for row, sample in enumerate(samples):
                with suppress(InvalidStateError):
                    sample.set_result(reply.row(row))

    def _keeps_types(self, reply: ReceivedBatch) -> bool:
        """False if a record of an unusual type may have changed the type of the other rows."""
        return all(
            self._specs[name].dtype in (*_UNTYPED, str(getattr(column[0], "dtype", "")))
            for name, column in reply.columns.items()
            if name not in reply.compact
        )


def _cancel(group: "weakref.ref[Future[ReceivedBatch]]", _: object) -> None:
    if future := group():
        future.cancel()


def _nbytes(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_nbytes, value))
    if isinstance(value, NestedRow):
        return value.nbytes
    return len(value) if isinstance(value, str | bytes) else np.asarray(value).nbytes
