"""Turns a server's batch reply into NumPy arrays, without copying where possible."""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feedline._transport.shared_memory import MappedSlot, SlotTable
from feedline_protocol import messages, nested
from feedline_protocol.columns import aligned, aligned_empty
from feedline_protocol.edits import Finisher
from feedline_protocol.framing import ROW_TYPE, texts_of
from feedline_protocol.keyed import Ids


class ReceivedBatch(msgspec.Struct, frozen=True):
    """A server's reply to one request: its columns, and where and how they were made."""

    columns: dict[str, Any]
    ids: Ids
    names: list[str]
    bad: tuple[messages.BadSample, ...]
    warnings: tuple[str, ...]
    seconds: dict[str, float]
    server: str
    engine: str
    transport: str
    frame_bytes: int
    compact: dict[str, Finisher]
    """What is left to do to each image column that has yet to be normalized or edited."""
    slots: Sequence[MappedSlot]
    """The shared memory that the arrays lie in."""

    def part(self, start: int, stop: int) -> "ReceivedBatch":
        """Some rows as a batch of their own. The first gets what concerns the whole request."""
        rows, is_first = range(start, stop), start == 0
        return replace(
            self,
            columns={name: _rows_of(column, start, stop) for name, column in self.columns.items()},
            ids=_rows_of(self.ids, start, stop),
            names=self.names[start:stop],
            bad=tuple(replace(bad, row=bad.row - start) for bad in self.bad if bad.row in rows),
            warnings=self.warnings if is_first else (),
            seconds=self.seconds if is_first else {},
            frame_bytes=self.frame_bytes if is_first else 0,
            compact={name: finisher.for_rows(rows) for name, finisher in self.compact.items()},
        )

    def finished(self) -> "ReceivedBatch":
        if not self.compact:
            return self
        columns = dict(self.columns)
        for name, finisher in self.compact.items():
            columns[name] = finisher.finish(columns[name], aligned_empty)
        return replace(self, columns=columns, compact={})


def unpack(
    reply: messages.BatchReply,
    frames: Sequence[memoryview],
    slots: SlotTable | None,
    server: str,
    opened: messages.Opened,
) -> ReceivedBatch:
    """Raises LookupError, TypeError or ValueError if the reply contradicts itself."""
    used_slots: list[MappedSlot] = []

    def read(column: messages.WireColumn) -> Any:
        if isinstance(column, messages.TextColumn):
            return column.values
        if column.buffer.slot is not None and slots is not None:
            memory = slots.view(column.buffer.slot)
            used_slots.append(slots.mapped(column.buffer.slot))
        else:
            memory = aligned(np.frombuffer(frames[column.buffer.frame or 0], np.uint8))
        if isinstance(column, messages.DenseColumn):
            return _view(memory, 0, column.shape, column.dtype)
        if isinstance(column, messages.NestedColumn):
            node = nested.unpack(column.structure, memory)
            return nested.rows_of(node, len(reply.names), len(column.structure) + len(memory))
        rows = zip(column.offsets, column.shapes, strict=True)
        return [_view(memory, start, shape, column.dtype) for start, shape in rows]

    columns = {name: read(column) for name, column in reply.columns.items()}
    compact = {}
    for name in reply.compact:
        finishing = opened.finishings[name]
        compact[name] = Finisher(finishing, finishing.planar)
    for name, field in reply.edited.items():
        noise = read(field.noise) if field.noise else ()
        compact[name] = Finisher(field.finishing, field.planar, field.edits, noise)
    for name, finisher in compact.items():
        finisher.check(columns[name])
    if slots is not None:
        slots.retire(reply.retired)
    return ReceivedBatch(
        columns,
        ids=aligned(np.frombuffer(reply.ids, ROW_TYPE)),
        names=texts_of(reply.names),
        bad=reply.bad,
        warnings=reply.warnings,
        seconds=reply.seconds,
        server=server,
        engine=opened.engine,
        transport="shared memory" if used_slots else "frames",
        frame_bytes=sum(map(len, frames)),
        compact=compact,
        slots=used_slots,
    )


def _rows_of(column: Any, start: int, stop: int) -> Any:
    """A slice of a column, which is a copy only if it would not be aligned."""
    rows = column[start:stop]
    return rows if isinstance(rows, list) else aligned(rows)


def _view(data: NDArray[np.uint8], start: int, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    return np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
