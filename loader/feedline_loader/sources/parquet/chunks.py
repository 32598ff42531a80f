"""Reads chunks, which are one column of one row group each, through the server's cache."""

import io
import itertools
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline_loader.sources.parquet.cache import ChunkCache, Key, Loadable
from feedline_loader.sources.parquet.index import (
    DAMAGE_ERRORS,
    ParquetIndex,
    chunk_bytes,
    parse_footer,
)
from feedline_loader.sources.parquet.schema import leaves_of
from feedline_loader.sources.parquet.values import convert, convert_all
from feedline_loader.sources.shards.files import ShardFiles
from feedline_loader.sources.shards.find import raise_if_changed
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.threads import StoragePool
from feedline_protocol.errors import FeedlineError, LimitError, SourceError
from feedline_protocol.keyed import Ids

_REQUEST_BYTES = 8 << 20
# An Arrow array holds at most 2 GB of bytes, so a large chunk is decoded in pieces.
_PIECE_BYTES = 256 << 20
_PARSED_FOOTER_BYTES_PER_CHUNK = 1000
_GROUPS_PER_REPORT = 256

_cache = ChunkCache()
_read_pool = StoragePool("parquet", 32)


class _Footer(NamedTuple):
    metadata: pq.FileMetaData
    column_numbers: dict[str, int]


class _Chunk(NamedTuple):
    values: pa.ChunkedArray
    """Nulls if the chunk is damaged, or if its file lacks the column."""
    damage: str = ""

    @classmethod
    def of_nulls(cls, rows: int, damage: str = "") -> "_Chunk":
        return cls(pa.chunked_array([pa.nulls(rows)]), damage)


class ChunkReader:
    """Thread-safe."""

    def __init__(self, index: ParquetIndex, files: ShardFiles) -> None:
        self._index, self._files = index, files
        self._limits = index.shards.context.limits
        self._owner = object()

    def check_size(self, column: str) -> None:
        sizes = self._index.sizes[column]
        self._check_size(column, sizes.largest_chunk_bytes, os.fsdecode(sizes.largest_chunk_file))

    def read(
        self, ids: Ids, columns: Sequence[str], errors: dict[int, str]
    ) -> dict[str, list[Any]]:
        """Each column's values. Why a row is unreadable is stored in `errors[row]`."""
        groups = self._index.groups_of(ids)
        offsets = (ids - self._index.group_starts[groups]).tolist()
        rows_by_group: dict[int, list[int]] = {}
        for row, group in enumerate(groups.tolist()):
            rows_by_group.setdefault(group, []).append(row)
        values: dict[str, list[Any]] = {column: [None] * len(ids) for column in columns}
        batch_bytes = 0

        def copy(key: Key, chunk: _Chunk) -> None:
            nonlocal batch_bytes
            _, group, column = key
            for row in rows_by_group[group]:
                value = convert(chunk.values[offsets[row]], self._index.leaves[column])
                values[column][row] = value
                batch_bytes += len(value) if isinstance(value, bytes | str) else 0
                self._limits.check_batch(len(ids), batch_bytes)
                if chunk.damage:
                    errors[row] = chunk.damage

        def load(key: Key) -> None:
            _, group, column = key
            copy(key, self._cached(key, len(rows_by_group[group]), self._loadable(group, column)))

        missing = []
        for key in itertools.product([self._owner], rows_by_group, columns):
            if chunk := _cache.get(key, len(rows_by_group[key[1]])):
                copy(key, chunk)
            else:
                missing.append(key)
        if missing:
            _read_pool.map(load, missing)
        return values

    def read_column(self, column: str, activity: str) -> Iterator[tuple[range, list[Any], str]]:
        """Each row group's ids, values and damage. The chunks are not cached."""
        self.check_size(column)
        index, count = self._index, len(self._index.group_starts) - 1
        step = min(_GROUPS_PER_REPORT, 1 + _PIECE_BYTES // index.sizes[column].largest_chunk_bytes)
        for first in range(0, count, step):
            index.shards.context.progress(activity, first, count)
            groups = range(first, min(count, first + step))
            chunks = _read_pool.map(lambda group: self._loadable(group, column).load()[0], groups)
            for ids, chunk in zip(map(index.ids_in, groups), chunks, strict=True):
                yield ids, convert_all(chunk.values, index.leaves[column]), chunk.damage

    def close(self) -> None:
        _cache.drop(self._owner)

    def _cached(self, key: Key, rows: int, loadable: Loadable) -> Any:
        return _cache.load(key, rows, loadable, self._limits.max_window_bytes)

    def _loadable(self, group: int, column: str) -> Loadable:
        shard, number = self._index.locate_group(group)
        footer, rows = self._footer(shard), len(self._index.ids_in(group))
        if (position := footer.column_numbers.get(column)) is None:
            return Loadable(lambda: (_Chunk.of_nulls(rows), 0), 0, rows)
        metadata = footer.metadata
        size = chunk_bytes(metadata.row_group(number).column(position), metadata.schema[position])
        return Loadable(partial(self._load, shard, number, column, footer, size), size, rows)

    def _footer(self, shard: int) -> _Footer:
        length = self._index.footer_bytes(shard)

        def load() -> tuple[_Footer, int]:
            file = _ShardFile(self._index, self._files, shard)
            file.seek(-length, os.SEEK_END)
            metadata = parse_footer(file.read(length))
            leaves = leaves_of(metadata.schema.to_arrow_schema())
            chunks = metadata.num_row_groups * metadata.num_columns
            size = 2 * length + _PARSED_FOOTER_BYTES_PER_CHUNK * chunks
            return _Footer(metadata, {name: n for n, (name, _) in enumerate(leaves)}), size

        footer: _Footer = self._cached((self._owner, shard), 0, Loadable(load, length, 0))
        return footer

    def _load(
        self, shard: int, number: int, column: str, footer: _Footer, size: int
    ) -> tuple[_Chunk, int]:
        metadata, position = footer.metadata, footer.column_numbers[column]
        group, file = metadata.row_group(number), self._index.shards[shard]
        stored = group.column(position)
        # A few stored bytes can stand for a long value in every row. A dictionary is therefore kept
        # as it is, and values that share prefixes are decoded few at a time.
        is_dictionary = stored.physical_type == "BYTE_ARRAY" and any(
            "DICTIONARY" in encoding for encoding in stored.encodings
        )
        piece_rows = group.num_rows if "DELTA_BYTE_ARRAY" not in stored.encodings else 1
        piece_rows = min(group.num_rows, max(1, piece_rows * _PIECE_BYTES // size))
        pieces, nbytes = [], 0
        try:
            reader = pq.ParquetFile(
                _ShardFile(self._index, self._files, shard),
                metadata=metadata,
                read_dictionary=[position] if is_dictionary and size <= _PIECE_BYTES else None,
                pre_buffer=False,
                page_checksum_verification=True,
            ).reader
            for batch in reader.iter_batches(piece_rows, [number], [position], use_threads=False):
                nbytes += batch.get_total_buffer_size()
                self._check_size(column, nbytes, str(file.path))
                batch.validate(full=True)
                pieces.append(batch.column(0))
            if (rows := sum(map(len, pieces))) != group.num_rows:
                raise ValueError(f"it has {rows} rows instead of {group.num_rows}")
        except (FeedlineError, MemoryError):
            raise
        except DAMAGE_ERRORS as error:
            raise_if_changed(file, self._index.shards.context.roots)
            cause = str(error).strip().partition("\n")[0]
            damage = f"the column {column!r} of row group {number} is damaged ({cause})"
            return _Chunk.of_nulls(group.num_rows, damage), 0
        return _Chunk(pa.chunked_array(pieces)), nbytes

    def _check_size(self, column: str, size: int, path: str) -> None:
        if size > (limit := self._limits.max_record_bytes):
            raise LimitError(
                f"The column {column!r} of a row group in {path!r} takes {size:,} bytes or more, "
                f"but the server's --max-record-bytes is {limit:,}. Write the file with smaller "
                "row groups, such as row_group_size=100, or raise the limit"
            )


class _ShardFile(io.RawIOBase):
    """A shard as the file object that pyarrow reads from."""

    def __init__(self, index: ParquetIndex, files: ShardFiles, number: int) -> None:
        self._files, self._number, self._shard = files, number, index.shards[number]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.size)[whence]
        return self._position

    def read(self, size: int = -1) -> Any:
        start, end = self._position, min(self._position + size, self._shard.size)
        if not 0 <= start < end:
            return b""
        self._position = end
        # A bucket is much faster when a large chunk is fetched by several requests at once.
        offsets = np.arange(start, end, _REQUEST_BYTES if is_url(self._shard.path) else end - start)
        lengths = np.diff(offsets, append=end)
        values, _, errors = self._files.read(np.full(len(offsets), self._number), offsets, lengths)
        if errors:
            raise SourceError(
                f"Cannot read {str(self._shard.path)!r}: {min(errors.values())}. Check its storage"
            )
        return values[0] if len(values) == 1 else b"".join(filter(None, values))
