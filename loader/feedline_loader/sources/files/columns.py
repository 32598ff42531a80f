"""A table's further columns, such as captions and weights, stored in a few flat arrays each."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline_protocol.columns import Column
from feedline_protocol.keyed import Ids

_NUMBER_TYPES = {bool, int, float}
_MAX_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class StoredColumn:
    dtype: str
    """A NumPy dtype name, "str" (stored as UTF-8), or "object" (stored as msgpack)."""
    values: NDArray[Any]
    offsets: Ids | None = None
    """Where each row starts in `values`, and where the last ends. None for rows of one shape."""
    missing: NDArray[np.bool_] | None = None
    stray_text: str | None = None
    """A value because of which a column of mostly numbers is text."""

    @classmethod
    def from_bytes(cls, dtype: str, rows: Iterable[bytes]) -> "StoredColumn":
        blob = io.BytesIO()
        sizes = np.fromiter(itertools.chain([0], map(blob.write, rows)), np.int64)
        return cls(dtype, np.frombuffer(blob.getbuffer(), np.uint8), sizes.cumsum(out=sizes))

    def take(self, ids: Ids) -> Column:
        rows: Column
        if self.offsets is None:
            rows = self.values[ids]
        else:
            spans = zip(self.offsets[ids].tolist(), self.offsets[ids + 1].tolist(), strict=True)
            rows = [self._decode(self.values[start:end]) for start, end in spans]
        if self.missing is None:
            return rows
        if isinstance(rows, np.ndarray) and rows.ndim == 1:
            rows = rows[:, None]  # The shape of a field's default. The batch drops the axis again.
        return [None if gap else row for gap, row in zip(self.missing[ids], rows, strict=True)]

    def _decode(self, row: NDArray[Any]) -> Any:
        if self.dtype == "str":
            return str(row.data, "utf-8", "surrogatepass")
        return msgspec.msgpack.decode(row.data) if self.dtype == "object" else row.copy()


def normalize(heading: str) -> str:
    return re.sub(r"[ -]", "_", heading.lower())


def position_of(name: str, header: Sequence[str]) -> int | None:
    """The column with this heading, or else the only one that differs just in case or spaces."""
    if name in header:
        return header.index(name)
    alike = [i for i, heading in enumerate(header) if normalize(heading) == normalize(name)]
    return alike[0] if len(alike) == 1 else None


def store_columns(columns: Mapping[str, Column]) -> Iterator[tuple[str, StoredColumn]]:
    """Each column's name and stored form. A column of dicts gives `name.key` for each key."""
    for name, rows in columns.items():
        if not isinstance(rows, np.ndarray) or rows.dtype.kind not in "biuf":
            rows = [row.tolist() if isinstance(row, np.generic) else row for row in rows]
            if set(map(type, rows)) - {type(None)} == {dict}:
                keys = dict.fromkeys(key for row in rows for key in row or ())
                nested = {f"{name}.{key}": [(row or {}).get(key) for row in rows] for key in keys}
                yield from store_columns(nested)
                continue
        yield name, _store(rows)


def _store(rows: Column) -> StoredColumn:
    if isinstance(rows, np.ndarray):
        return StoredColumn(rows.dtype.name, rows)
    missing = np.array([row is None for row in rows])
    present = [row for row in rows if row is not None]
    column = _store_present(present)
    if not missing.any():
        return column
    if column.offsets is not None:
        offsets = column.offsets[np.concatenate([[0], np.cumsum(~missing)])]
        return replace(column, offsets=offsets, missing=missing)
    values = np.zeros(len(rows), column.values.dtype)
    values[~missing] = column.values
    return replace(column, values=values, missing=missing)


def _store_present(rows: list[Any]) -> StoredColumn:
    types = set(map(type, rows))
    if types <= _NUMBER_TYPES and (numbers := exact_numbers(rows)) is not None:
        return StoredColumn(numbers.dtype.name, numbers)
    if types <= {list, tuple, np.ndarray}:
        numbers = exact_numbers(list(itertools.chain.from_iterable(rows)))
        if numbers is not None:
            return StoredColumn(numbers.dtype.name, numbers, np.cumsum([0, *map(len, rows)]))
    if not types <= {str, *_NUMBER_TYPES}:
        with contextlib.suppress(OverflowError, UnicodeError):
            encode = msgspec.msgpack.Encoder(enc_hook=lambda array: array.tolist()).encode
            return StoredColumn.from_bytes("object", map(encode, rows))
    texts = (str(row).encode(errors="surrogatepass") for row in rows)
    stray = next((row for row in rows if isinstance(row, str)), None) if len(types) > 1 else None
    return replace(StoredColumn.from_bytes("str", texts), stray_text=stray)


def exact_numbers(values: list[Any]) -> NDArray[Any] | None:
    """The values as an array. None if they are not numbers of one shape, or would be rounded."""
    if values and isinstance(values[0], str | bytes):
        return None
    with contextlib.suppress(ValueError):
        array = np.array(values)
        is_large = array.dtype.kind == "f" and (np.abs(array) >= _MAX_EXACT_FLOAT).any()
        if is_large and any(type(value) is int and float(value) != value for value in values):
            return None
        if array.dtype.kind in "biuf":
            return array
    return None
