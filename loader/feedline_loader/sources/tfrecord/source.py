"""The source for TFRecord shards. Its columns are the records' features."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from feedline_loader.sources.base import Rows, SourceContext, TableColumn, short_digest
from feedline_loader.sources.shards.find import ShardList
from feedline_loader.sources.shards.index import ShardIndex
from feedline_loader.sources.shards.source import ShardSource
from feedline_loader.sources.tfrecord.example import feature_keys, feature_values
from feedline_loader.sources.tfrecord.index import scan_records
from feedline_loader.sources.tfrecord.reader import RecordReader
from feedline_loader.sources.tfrecord.shards import TFRECORD
from feedline_loader.sources.tfrecord.sidecar import merge_classes, read_sidecars
from feedline_loader.storage.index_cache import Arrays
from feedline_protocol.errors import FeedlineError, LimitError, SourceError
from feedline_protocol.keyed import Ids, permute
from feedline_protocol.sources import TFRecord

# The name and format version of the cache entry that lists the feature keys found in the records.
_KEYS_ENTRY = "keys 1"
# The feature keys that ImageNet, DeepLab and TFDS use for each column, in order of preference.
_DEFAULT_KEYS = {
    "image": ("image/encoded", "image"),
    "label": ("image/class/label", "label"),
    "mask": ("mask", "image/segmentation/class/encoded", "segmentation_mask", "segmentation_label"),
}
_MAX_KEYS_LISTED = 100

# Records have no schema, so a key is looked for in a few records (the quick search), and then in
# many (the full search). The limits keep a mistyped key from causing a terabyte to be read.
_QUICK_SEARCH_RECORDS = 16
_MAX_SEARCH_RECORDS = 200_000
_MAX_SEARCH_BYTES = 1 << 30
_SEARCH_CHUNK_BYTES = 1 << 20


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_text, value))
    return (
        str(value, "utf-8", "surrogateescape") if isinstance(value, bytes | memoryview) else value
    )


class TFRecordSource(ShardSource):
    def __init__(self, spec: TFRecord, context: SourceContext) -> None:
        shards = ShardList(spec.path, TFRECORD, context)
        super().__init__(ShardIndex(shards, "index 1", scan_records))
        self._context = context
        self._explicit_keys = {"image": spec.image_key, "label": spec.label_key}
        # These results are cached by hand, because before Python 3.12 `functools.cached_property`
        # makes all instances wait on one lock.
        self._quick_search_result: set[str] | None = None
        self._full_search_result: list[str] | None = None
        self._reader = RecordReader(self.index, self.files)
        self._sidecars = read_sidecars(shards, context.roots)
        self.classes, self.num_classes = merge_classes(self._sidecars, spec.classes)
        self.is_multi_hot = any(sidecar.has_flags for sidecar in self._sidecars.values())
        self.labels_are_sets = any(sidecar.has_sets for sidecar in self._sidecars.values())
        # No digests: the content digest covers whole records.
        self.table_columns = {
            name: TableColumn("str", "")
            for sidecar in self._sidecars.values()
            for name in sidecar.text_columns
        }
        self.listing_digest = self.index.listing_digest()
        self.content_digest = short_digest(self._reader.lengths.data, self._reader.checksums.data)
        self._check_sizes()

    def require(self, column: str, *, optional: bool = False) -> bool:
        candidates = self._candidate_keys(column)
        if self._first_present(candidates) is not None:
            return True
        # A key given as `image_key` or `label_key` is never optional, so a typo is reported.
        if optional and not self._explicit_keys.get(column):
            return False
        raise SourceError(self._missing_key_message(column, candidates))

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        keys = tuple(map(self._key_for, columns))
        values, sizes, unread, _ = self._reader.features(ids, keys)
        payloads = self._reader.payloads(ids[unread]) if unread else ()
        errors = {}
        for row, payload in zip(unread, payloads, strict=True):
            if isinstance(payload, str):
                errors[row] = payload
                continue
            try:
                for column, value in zip(values, feature_values(payload, keys), strict=True):
                    column[row] = value
            except DecodeError:
                errors[row] = "the record is not a tf.train.Example or SequenceExample"
        for index, key in enumerate(keys):
            if key in self.table_columns:
                values[index] = list(map(_as_text, values[index]))
        # Indexing is faster than iterating over an array, which ends in an IndexError.
        image_sizes = {column: sizes[index] for index, column in enumerate(columns)}
        return Rows(dict(zip(columns, values, strict=True)), errors, image_sizes)

    def with_window(self, size: int) -> "TFRecordSource":
        source = super().with_window(size)
        source._reader = RecordReader(source.index, source.files)
        return source

    def records(self, ids: Ids) -> Sequence[memoryview | str]:
        return list(self._reader.payloads(ids))

    def shard_paths(self) -> list[Path]:
        return [shard.path for shard in self.index.shards]

    def columns(self) -> list[str]:
        """The feature keys, with `image`, `label` and `mask` replacing the keys they map to."""
        column_of = {self._key_for(column): column for column in _DEFAULT_KEYS}
        return list(dict.fromkeys(column_of.get(key, key) for key in self._all_keys))

    def is_current(self) -> bool:
        try:
            sidecars = read_sidecars(self.index.shards, self._context.roots)
        except FeedlineError:
            return False
        return sidecars == self._sidecars and super().is_current()

    def _check_sizes(self) -> None:
        largest, limit = self._reader.lengths.argmax(), self._context.limits.max_record_bytes
        if (size := int(self._reader.lengths[largest])) > limit:
            name = os.fsdecode(self.names(np.array([largest]))[0])
            raise LimitError(
                f"The record {name!r} takes {size:,} bytes, but the server's "
                f"--max-record-bytes is {limit:,}. Raise the limit to read it"
            )

    def _candidate_keys(self, column: str) -> tuple[str, ...]:
        explicit = self._explicit_keys.get(column)
        return (explicit,) if explicit else _DEFAULT_KEYS.get(column, (column,))

    def _key_for(self, column: str) -> str:
        candidates = self._candidate_keys(column)
        return (len(candidates) > 1 and self._first_present(candidates)) or candidates[0]

    def _first_present(self, candidates: tuple[str, ...]) -> str | None:
        for key in candidates:
            if key in self._quick_keys:
                return key
        return next((key for key in candidates if key in self._all_keys), None)

    @property
    def _quick_keys(self) -> set[str]:
        if self._quick_search_result is None:
            self._quick_search_result = self._read_keys(self._ids_to_search(_QUICK_SEARCH_RECORDS))
        return self._quick_search_result

    @property
    def _all_keys(self) -> list[str]:
        """The keys that the full search finds. The result is kept in the index cache."""

        def search() -> Arrays:
            found = self._read_keys(np.sort(self._ids_to_search(_MAX_SEARCH_RECORDS)), report=True)
            return {"keys": np.frombuffer(msgspec.msgpack.encode(sorted(found)), np.uint8)}

        if self._full_search_result is None:
            stored = msgspec.msgpack.decode(
                self.index.shards.cached(_KEYS_ENTRY, search)["keys"].tobytes()
            )
            self._full_search_result = sorted(self._quick_keys.union(stored))
        return self._full_search_result

    def _ids_to_search(self, max_records: int) -> Ids:
        """Records from all over the data set. Every server picks the same ones."""
        ids = permute(np.arange(min(max_records, self.count)), self.count, key=0)
        return ids[: np.searchsorted(np.cumsum(self._reader.lengths[ids]), _MAX_SEARCH_BYTES) + 1]

    def _read_keys(self, ids: Ids, *, report: bool = False) -> set[str]:
        """The keys in the records, which are read in chunks. `report` turns on progress reports."""
        keys: set[str] = set()
        chunk_numbers, done = np.cumsum(self._reader.lengths[ids]) // _SEARCH_CHUNK_BYTES, 0
        for chunk in np.split(ids, np.flatnonzero(np.diff(chunk_numbers)) + 1):
            for payload in self._reader.payloads(chunk):
                if not isinstance(payload, str):
                    with contextlib.suppress(DecodeError):
                        keys |= feature_keys(payload)
            if report:
                done += len(chunk)
                self._context.progress("Looking for features in records", done, len(ids))
        return keys

    def _missing_key_message(self, column: str, candidates: tuple[str, ...]) -> str:
        keys, where = self._all_keys, self.index.shards.title
        if (searched := len(self._ids_to_search(_MAX_SEARCH_RECORDS))) < self.count:
            where = f"{searched:,} records drawn from the {self.count:,} of {where}"
        missing = f"There is no feature {' or '.join(map(repr, candidates))} in {where}"
        if not keys:
            return f"{missing}, nor any other: the records are not readable tf.train.Examples"
        listed = ", ".join(map(repr, keys[:_MAX_KEYS_LISTED]))
        if len(keys) > _MAX_KEYS_LISTED:
            listed += f" and {len(keys) - _MAX_KEYS_LISTED} more"
        has_option = column in self._explicit_keys
        hint = f"TFRecord(..., {column}_key=...)" if has_option else "Field(..., column=...)"
        return f"{missing}. The keys there are {listed}. Name one of them with {hint}"
