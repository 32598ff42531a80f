"""The server's side of a `Dataset`: asking the workers for samples, and making columns of them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline_loader.blobs import StoredColumn
from feedline_loader.sources.base import Rows, Source, SourceContext, short_digest
from feedline_loader.user_code import datasets
from feedline_protocol import nested
from feedline_protocol.columns import Column
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids, Words
from feedline_protocol.nested import WHOLE_SAMPLE
from feedline_protocol.sources import Dataset

_SURVEY_SAMPLES = 16


class DatasetSource(Source):
    runs_code = True

    def __init__(self, spec: Dataset, context: SourceContext) -> None:
        is_factory = isinstance(spec.dataset, str)
        self._program = context.workers.load(
            spec.dataset, datasets.prepare, is_factory, progress=context.progress
        )
        (summary,), errors = self._program.map(datasets.summarize, [None], np.zeros(1, np.uint64))
        if errors:
            raise SourceError(f"The data set {self._program.name} cannot be opened: {errors[0]}")
        self._name, self.count, classes = summary
        if not self.count:
            raise SourceError(f"The data set {self._name} is empty: its __len__ returns 0")
        self.classes = spec.classes or (tuple(classes) if classes else None)
        self.num_classes = len(self.classes) if self.classes else None
        # The samples are unknown until code has run, and a pickle differs between processes.
        self.listing_digest = self.content_digest = short_digest(self._name.encode())
        self.layout = f"The samples are what {self._name} returns, in worker processes."

    def columns(self) -> list[str]:
        return [name for name, column in self._survey.items() if column.is_listed] or [WHOLE_SAMPLE]

    def require(self, column: str, *, optional: bool = False) -> bool:
        if column == WHOLE_SAMPLE or column in self._survey:
            return True
        if optional:
            return False
        raise SourceError(
            f"The samples of {self._name} have no column {column!r}. They have: "
            f"{', '.join([*self._survey, WHOLE_SAMPLE]):.500}. Name one with Field(column=...)"
        )

    def names(self, ids: Ids) -> list[bytes]:
        return list(map(b"#%d".__mod__, ids.tolist()))

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        return self.read_seeded(ids, columns, ids.astype(np.uint64))

    def read_seeded(self, ids: Ids, columns: Sequence[str], seeds: Words) -> Rows:
        wanted = [(name, self._is_nested(name)) for name in columns]
        chunks, errors = self._program.map_and_combine(
            datasets.read_sample, datasets.pack_samples, wanted, ids.tolist(), seeds
        )
        trees = [
            (nested.unpack(structure, memory), count, len(structure) + len(memory))
            for structure, memory, count in chunks
            if count
        ]
        # A bad row's values do not matter, so it repeats a good row's.
        is_good = np.ones(len(ids), bool)
        is_good[list(errors)] = False
        order = np.maximum(is_good.cumsum() - 1, 0).tolist()
        found: dict[str, StoredColumn] = {}
        for number, (name, is_nested) in enumerate(wanted):
            rows = []
            for node, count, size in trees:
                assert isinstance(node, nested.Container)
                rows += nested.rows_of(node.items[number], count, size // len(wanted))
            if not rows:
                found[name] = [None] * len(ids)
                continue
            rows = [rows[row] for row in order] if errors else rows
            found[name] = rows if is_nested else _flat_column(rows)
        return Rows(found, errors)

    def is_current(self) -> bool:
        return self._program.is_current()

    def is_intact(self) -> bool:
        """The workers keep the code that they have loaded, even if its files have changed."""
        return True

    def _is_nested(self, name: str) -> bool:
        return name == WHOLE_SAMPLE or (name in self._survey and self._survey[name].is_nested)

    @functools.cached_property
    def _survey(self) -> dict[str, datasets.ColumnInfo]:
        """The columns of a few samples from all over the data set."""
        ids = np.unique(np.linspace(0, self.count - 1, _SURVEY_SAMPLES).astype(np.uint64))
        found, errors = self._program.map(datasets.list_columns, ids.tolist(), ids)
        if len(errors) == len(ids):
            raise SourceError(
                f"None of {len(ids)} samples from all over {self._name} can be read. The first "
                f"failure is #0: {errors[0]}"
            )
        columns: dict[str, datasets.ColumnInfo] = {}
        for name, *flags in (column for sample in found for column in sample or ()):
            if name not in columns or not columns[name].is_nested:
                columns[name] = datasets.ColumnInfo(name, *flags)
        return columns


def _flat_column(rows: list[nested.NestedRow]) -> Column:
    node = nested.gather(rows)
    if isinstance(node, nested.Arrays):
        return node.stack.joined()
    values: list[Any] = nested.rebuild(node, len(rows), lambda arrays: arrays.stack.joined())
    return values
