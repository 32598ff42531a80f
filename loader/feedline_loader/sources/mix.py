"""Several sources, one after the other, as one."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from feedline_loader.sources.base import Column, Rows, Source, SourceContext
from feedline_protocol import sources as specs
from feedline_protocol.keyed import Ids


def open_mix(
    spec: specs.Mix,
    context: SourceContext,
    open_part: Callable[[specs.Source, SourceContext], Source],
) -> Source:
    def opened(classes: tuple[str, ...] | None) -> list[Source]:
        parts = (msgspec.structs.replace(p, classes=classes or p.classes) for p in spec.sources)
        return [open_part(part, context) for part in parts]

    parts = opened(spec.classes)
    named = {part.classes for part in parts if part.classes}
    if len(named) > 1:
        # Each numbered its own class names. One name must be one label in all of them.
        for part in parts:
            part.close()
        parts = opened(tuple(sorted({name for classes in named for name in classes})))
    return MixedSource(parts)


class MixedSource(Source):
    """It adds the column `source`: which of the sources a row is from."""

    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts = parts
        self.part_counts = tuple(part.count for part in parts)
        self._starts = np.cumsum([0, *self.part_counts])
        self.count = int(self._starts[-1])
        self.classes = next((part.classes for part in parts if part.classes), None)
        self.num_classes = max(filter(None, (part.num_classes for part in parts)), default=None)
        self.has_flags = all(part.has_flags for part in parts)
        self.listing_digest = _digest([part.listing_digest for part in parts])
        self.content_digest = _digest([part.content_digest for part in parts])
        self.warnings = [warning for part in parts for warning in part.warnings]
        self.damage = [warning for part in parts for warning in part.damage]
        self._having: dict[str, list[bool]] = {}

    def require(self, column: str, *, optional: bool = False) -> bool:
        if column == "source":
            return True
        self._having[column] = [part.require(column, optional=optional) for part in self._parts]
        return any(self._having[column])

    def names(self, ids: Ids) -> list[bytes]:
        names = [b""] * len(ids)
        for number, rows, own_ids in self._by_part(ids):
            for row, name in zip(rows, self._parts[number].names(own_ids), strict=True):
                names[row] = b"%d:%s" % (number, name)
        return names

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        merged: dict[str, list[Any]] = {column: [None] * len(ids) for column in columns}
        errors = {}
        for number, rows, own_ids in self._by_part(ids):
            present = [name for name in columns if name != "source" and self._having[name][number]]
            part = self._parts[number].read(own_ids, present)
            errors.update({rows[row]: reason for row, reason in part.errors.items()})
            for name, column in part.columns.items():
                for row, value in zip(rows, column, strict=True):
                    # As TFRecord has it, so that labels from any kind of source look alike.
                    merged[name][row] = (
                        np.array([value]) if isinstance(value, np.generic) else value
                    )
        result: dict[str, Column] = dict(merged)
        if "source" in columns:
            result["source"] = self._part_of(ids)
        return Rows(result, errors)

    def is_current(self) -> bool:
        return all(part.is_current() for part in self._parts)

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _part_of(self, ids: Ids) -> Ids:
        return np.searchsorted(self._starts, ids, side="right").astype(np.int64) - 1

    def _by_part(self, ids: Ids) -> Iterator[tuple[int, list[int], Ids]]:
        owners = self._part_of(ids)
        for number in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == number)
            yield number, rows.tolist(), ids[rows] - self._starts[number]


def _digest(digests: list[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16]
