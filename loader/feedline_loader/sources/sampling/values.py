"""Reads one column of all the samples into an array: as labels, as weights or as group keys."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from feedline_loader.sources.base import Source, SourceContext
from feedline_loader.sources.mix import MixedSource
from feedline_loader.sources.sampling.subset import Subset
from feedline_loader.sources.shards.source import ShardSource
from feedline_protocol import sources as specs
from feedline_protocol.errors import RecipeError, SourceError
from feedline_protocol.framing import text_of
from feedline_protocol.keyed import Ids
from feedline_protocol.messages import NO_LABEL

_ROWS_PER_READ = 256


@dataclass(frozen=True)
class Kind:
    """What a column's values are used as."""

    rule: str
    missing: int | float
    """Stands for a value that is absent or cannot be read. Its type is the array's type."""
    convert: Callable[[Any], int | float]
    """Raises ValueError for a value that breaks the rule."""
    array_kinds: str = ""
    """The kinds of NumPy array that need no `convert`."""


def _to_label(value: Any) -> int:
    if not isinstance(value, int):
        raise ValueError
    return value


def _to_weight(value: Any) -> float:
    if not isinstance(value, int | float):
        raise ValueError
    return value


def _to_key(value: Any) -> int:
    """A hash of the value's text, so that 7, 7.0 and "7" match. Splits depend on these hashes."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, int | float | str):
        value = str(value).encode(errors="surrogateescape")
    if not isinstance(value, bytes | memoryview):
        raise ValueError
    return xxh3_64_intdigest(value) >> 1


LABEL = Kind("one whole number", NO_LABEL, _to_label, "iub")
WEIGHT = Kind("one number", math.nan, _to_weight, "iubf")
KEY = Kind("one number or text", NO_LABEL, _to_key)


def is_missing(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(np.isnan(values) if values.dtype.kind == "f" else values == NO_LABEL)


@dataclass
class ValueReader:
    """Reads columns of `source`, which was opened from `spec`."""

    source: Source
    spec: specs.Source
    context: SourceContext

    def parts(self) -> list["ValueReader"]:
        """A reader for each source of a mix, or else this reader."""
        if isinstance(self.source, MixedSource) and isinstance(self.spec, specs.Mix):
            pairs = zip(self.source.parts, self.spec.sources, strict=True)
            return [ValueReader(part, spec, self.context) for part, spec in pairs]
        return [self]

    def read(self, column: str, kind: Kind, option: str) -> NDArray[Any]:
        """A value for each sample. `option` is the setting that needs them, for messages."""
        source = self.source
        if isinstance(source, MixedSource):
            values = [part.read(column, kind, option) for part in self.parts()]
            if column == "label" and kind is LABEL:
                values = [source.renumber(number, labels) for number, labels in enumerate(values)]
            return np.concatenate(values)
        if isinstance(source, Subset) and column != "label":
            whole = ValueReader(source.whole, self.spec, self.context)
            return whole.read(column, kind, option)[source.ids]
        try:
            source.require(column)
        except SourceError as error:
            raise SourceError(f"{option} needs the column {column!r}. {error}") from None
        if isinstance(source, ShardSource):
            return self._read_shards(source, column, kind, option)
        return self._read(np.arange(source.count), column, kind, option)

    def name(self, id: int) -> str:
        return text_of(self.source.names(np.array([id]))[0])

    def left_out_warnings(self, values: NDArray[Any], column: str, option: str) -> list[str]:
        missing = np.flatnonzero(is_missing(values))
        if not missing.size:
            return []
        return [
            f"{option} leaves out {missing.size} sample(s) whose {column} is missing or cannot be "
            f"read. The first is {self.name(missing[0])!r}."
        ]

    def _read_shards(
        self, source: ShardSource, column: str, kind: Kind, option: str
    ) -> NDArray[Any]:
        """Cached, because the column is spread over all the shards."""
        # Options such as `label_key` decide what a column holds.
        spec = msgspec.structs.replace(self.spec, split=None, keep_classes=None)
        key = msgspec.json.encode([spec, column, kind.rule, ascii(source.classes), source.count])
        stored = source.index.shards.cached(
            f"values 1 {hashlib.sha256(key).hexdigest()}",
            lambda: {"values": self._read(np.arange(source.count), column, kind, option)},
        )
        # The cached result may include a read that failed only once, so try those again.
        values = stored["values"].copy()
        missing = np.flatnonzero(is_missing(values))
        values[missing] = self._read(missing, column, kind, option)
        return values

    def _read(self, all_ids: Ids, column: str, kind: Kind, option: str) -> NDArray[Any]:
        values = np.full(len(all_ids), kind.missing)
        for first in range(0, len(all_ids), _ROWS_PER_READ):
            self.context.progress(f"Reading the column {column}", first, len(all_ids))
            ids = all_ids[first : first + _ROWS_PER_READ]
            rows = self.source.read(ids, [column])
            stored, chunk = rows.columns[column], values[first : first + len(ids)]
            is_flat = isinstance(stored, np.ndarray) and stored.ndim == 1
            if is_flat and np.asarray(stored).dtype.kind in kind.array_kinds:
                chunk[:] = stored
                chunk[list(rows.errors)] = kind.missing
                continue
            items = np.asarray(stored).tolist() if is_flat else map(_only_item, stored)
            for row, item in enumerate(items):
                # Only NaN differs from itself.
                if row in rows.errors or item is None or item != item or item in ("", b""):
                    continue
                try:
                    chunk[row] = kind.convert(item)
                except ValueError:
                    raise RecipeError(
                        f"{option} needs {kind.rule} as each sample's {column}, but "
                        f"{self.name(ids[row])!r} has {item!r:.80}."
                    ) from None
        return values


def _only_item(value: Any) -> Any:
    """Unwrap an array of one value, which is how TFRecord stores a number."""
    if isinstance(value, np.ndarray | np.generic):
        return value.item() if value.size == 1 else value.tolist() or None
    return bytes(value) if isinstance(value, memoryview) else value
