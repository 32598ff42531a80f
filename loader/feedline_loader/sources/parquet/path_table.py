"""A Parquet table of image paths, which is indexed and read like any other list of files."""

import os
from typing import Any

import numpy as np

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.files.columns import exact_numbers
from feedline_loader.sources.files.index import INDEX_VERSION, FileIndex
from feedline_loader.sources.files.source import FileSource
from feedline_loader.sources.files.table import Table
from feedline_loader.sources.parquet.source import ParquetSource
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import Parquet


class _PathTableSource(FileSource):
    def __init__(self, table: ParquetSource, index: FileIndex, context: SourceContext) -> None:
        self._shards = table.index.shards
        super().__init__(self._shards.title, table.root, index, context)
        self.warnings = list(dict.fromkeys([*table.warnings, *self.warnings]))
        self.damage = table.damage

    def is_current(self) -> bool:
        return self._shards.is_current() and super().is_current()


def open_path_table(
    source: ParquetSource, spec: Parquet, context: SourceContext
) -> FileSource | None:
    """None unless every row has a path and a plain label, since a list has no gaps.

    `source` then reads the files itself, and treats a row with a gap as a bad sample.
    """
    index, roles = source.index, source.table.roles
    files = [name for role, name in roles.items() if role != "label"]
    if "image" not in roles or source.prefers_window or source.table.ambiguous:
        return None
    if any(name not in index.leaves or index.may_have_nulls(name) for name in files):
        return None
    if not all(index.leaves[name].is_text for name in files):
        return None
    if source.labels and (not source.labels.is_complete or index.leaves[roles["label"]].classes):
        return None

    def build() -> dict[str, Any]:
        columns = {name: _read_column(source, name) for name in index.leaves}
        for name in files:
            columns[name] = [path.replace("\\", "/") for path in columns[name]]
        labels, masks = (columns.get(roles.get(role, "")) for role in ("label", "mask"))
        if isinstance(labels, list):
            labels = [
                row.tolist() if isinstance(row, np.ndarray | np.generic) else row for row in labels
            ]
        served_as = roles | {"path": roles["image"]}
        table = Table(
            lambda row: repr(os.fsdecode(source.names(np.array([row]))[0])),
            columns[roles["image"]],
            labels,
            masks,
            {name: values for name, values in columns.items() if served_as.get(name) != name},
            source.layout,
        )
        return table.index(spec.classes, {}).arrays

    key = f"paths 2 {INDEX_VERSION} {roles} {spec.classes}"
    try:
        return _PathTableSource(source, FileIndex(index.shards.cached(key, build)), context)
    finally:
        source.close()


def _read_column(source: ParquetSource, name: str) -> Any:
    values: list[Any] = []
    for ids, rows, damage in source.reader.read_column(name, "Reading the row groups of a column"):
        if damage:
            first = os.fsdecode(source.names(np.array([ids.start]))[0])
            raise SourceError(f"{first!r}: {damage}. Copy the file again")
        values += rows
    numbers = exact_numbers(values) if source.index.leaves[name].is_number else None
    return values if numbers is None else numbers
