"""The label column, which is read once and kept in the index cache."""

import itertools
import os
from collections.abc import Callable

import msgspec
import numpy as np
import pyarrow as pa

from feedline_loader.sources.files.labels import (
    Labels,
    check_numeric,
    class_name_warnings,
    encode_class_names,
)
from feedline_loader.sources.parquet.chunks import ChunkReader
from feedline_loader.sources.parquet.index import ParquetIndex
from feedline_loader.storage.index_cache import Arrays
from feedline_protocol.columns import Column
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids

_UNLABELLED = -1
"""What `datasets` stores as the `ClassLabel` of a sample whose class is not published."""


class LabelColumn:
    """Labels are int64 or float32, as in the other sources. Names are numbered by `classes`."""

    def __init__(
        self,
        column: str,
        classes: tuple[str, ...] | None,
        index: ParquetIndex,
        reader: ChunkReader,
        names: Callable[[Ids], list[bytes]],
    ) -> None:
        leaf = index.leaves.get(column)
        if leaf is None or leaf.depth > 1 or not (leaf.is_number or leaf.is_text):
            raise SourceError(
                f"The column {column!r} of {index.shards.title} cannot hold the labels, which are "
                "numbers, class names or lists of them. Read it with Field(..., column=...)"
            )
        arrays = index.shards.cached(f"labels 1 {column}", lambda: _read(column, index, reader))
        values, counts = arrays["values"], arrays.get("counts")
        self._missing, self._damaged = arrays["missing"], arrays["damaged"]
        self._column = column
        self.is_complete = not len(self._missing)
        self.warnings = []

        def locate(position: int) -> str:
            row = (
                position if counts is None else np.searchsorted(counts.cumsum(), position, "right")
            )
            return repr(os.fsdecode(names(np.array([row]))[0]))

        is_present = np.ones(len(values), bool)
        is_present[self._missing if counts is None else []] = False
        stored_names = leaf.classes or msgspec.msgpack.decode(arrays["names"].data)
        if leaf.classes and (unlabelled := is_present & (values == _UNLABELLED)).any():
            is_present &= ~unlabelled
            self.warnings.append(
                f"{unlabelled.sum():,} labels in the column {column!r} are -1, which marks a "
                "sample without a class, as in many test splits. They are served as -1"
            )
        positions = np.flatnonzero(is_present)

        def locate_present(position: int) -> str:
            return locate(int(positions[position]))

        if leaf.classes:
            _check_range(values[positions], len(leaf.classes), locate_present)
            # As with TFRecord, entirely new names replace the stored names.
            if classes and len(classes) == len(leaf.classes) and not set(classes) & {*leaf.classes}:
                stored_names = classes
            classes = classes or leaf.classes
        if stored_names:
            values, is_sorted = values.copy(), not classes
            values[positions], classes = encode_class_names(
                stored_names, values[positions], classes, locate_present
            )
            self.warnings += class_name_warnings(classes) if is_sorted else []
        offsets = None if counts is None else np.append(0, counts.cumsum())
        self.labels = Labels(values, offsets, are_names=bool(stored_names))
        if not stored_names:
            if counts is not None and counts.min() == counts.max() > 1:
                self.labels = Labels.from_flat(values, counts)
            self.labels = check_numeric(self.labels, classes, locate)
        self.classes = classes

    def take(self, ids: Ids, errors: dict[int, str]) -> Column:
        labels = self.labels.take(ids)
        if self.is_complete:
            return labels
        for row in np.flatnonzero(np.isin(ids, self._damaged)).tolist():
            errors[row] = f"the column {self._column!r} of its row group is damaged"
        pairs = zip(labels, np.isin(ids, self._missing), strict=True)
        return [None if is_missing else np.atleast_1d(label) for label, is_missing in pairs]

    def class_names(self, labels: Column) -> list[str | None]:
        classes = self.classes or ()
        return [None if label is None else self.labels.names(label, classes) for label in labels]

    def digest_parts(self) -> list[bytes | memoryview]:
        return [*self.labels.digest_parts(), self._missing.astype("<i8").data]


def _check_range(numbers: Ids, count: int, locate: Callable[[int], str]) -> None:
    if (is_invalid := (numbers < 0) | (numbers >= count)).any():
        first = int(is_invalid.argmax())
        raise SourceError(
            f"{locate(first)}: the label is {numbers[first]}, but the file names only {count} "
            "classes. Write the file again with all the names"
        )


def _read(column: str, index: ParquetIndex, reader: ChunkReader) -> Arrays:
    """A missing label is stored as 0, or as an empty list. Class names are stored as codes."""
    leaf, codes = index.leaves[column], dict[str, int]()
    dtype = np.float32 if pa.types.is_floating(leaf.type) else np.int64
    values, counts, missing, damaged = [], [], [], list[int]()
    for ids, rows, damage in reader.read_column(column, "Reading the labels of row groups"):
        if leaf.depth:
            # A list of labels that has a null is not a complete label.
            rows = [None if isinstance(row, list) and None in row else row for row in rows]
        missing += [id for id, row in zip(ids, rows, strict=True) if row is None]
        damaged += ids if damage else ()
        if leaf.depth:
            counts.append(np.array([0 if row is None else len(row) for row in rows]))
            rows = list(itertools.chain.from_iterable(row for row in rows if row is not None))
        if leaf.is_text:
            rows = [None if row is None else codes.setdefault(row, len(codes)) for row in rows]
        try:
            values.append(np.array([0 if row is None else row for row in rows], dtype))
        except OverflowError:
            raise SourceError(
                f"A label in the column {column!r} of {index.shards.title} does not fit in int64. "
                "Store the labels as text, or choose another label_column="
            ) from None
    arrays = {
        "values": np.concatenate(values),
        "missing": np.array(missing, np.int64),
        "damaged": np.array(damaged, np.int64),
        "names": np.frombuffer(msgspec.msgpack.encode(list(codes)), np.uint8),
    }
    return arrays | ({"counts": np.concatenate(counts)} if leaf.depth else {})
