"""The row groups and columns of Parquet files, found by reading only their footers."""

from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from feedline_loader.sources.base import short_digest
from feedline_loader.sources.parquet.format import MAGIC
from feedline_loader.sources.parquet.schema import Leaf, leaves_of
from feedline_loader.sources.shards.find import ShardList
from feedline_loader.sources.shards.index import Damage, ShardContent, ShardIndex, ShardScan
from feedline_loader.storage.index_cache import Arrays
from feedline_protocol.errors import LimitError, SourceError
from feedline_protocol.keyed import Ids

DAMAGE_ERRORS = (pa.ArrowException, OSError, ValueError)
"""What pyarrow raises for bytes that are not valid Parquet."""

_TAIL_BYTES = 8
_ENCRYPTED_MAGIC = b"PARE"
# Spark and Dask write these beside the data. They repeat the footers of the other files.
_SUMMARY_FILES = ("_metadata", "_common_metadata")
_MIN_VALUE_BYTES = 8


class ColumnSizes(msgspec.Struct, array_like=True):
    """Totals over all row groups. A chunk is one column of one row group."""

    total_bytes: int = 0
    largest_chunk_bytes: int = 0
    largest_chunk_file: bytes = b""
    complete_rows: int = 0
    """The rows of the chunks that are known to have no nulls."""
    has_values: bool = False


class _Summary(msgspec.Struct):
    schemas: dict[bytes, bytes] = {}
    """Each distinct Arrow schema, and the name of the first file that has it."""
    sizes: dict[str, ColumnSizes] = {}


class ParquetIndex(ShardIndex):
    """Row groups are numbered through the files. Empty row groups are left out."""

    def __init__(self, shards: ShardList) -> None:
        scanner = _Scanner(shards.context.limits.max_record_bytes)
        super().__init__(shards, "index 1", scanner.scan, scanner.finish)
        self.group_starts: Ids = np.append(0, self.arrays["group_rows"].cumsum())
        """Each row group's first sample id, and then the number of samples."""
        summary = msgspec.msgpack.decode(self.arrays["summary"].data, type=_Summary)
        self.sizes = summary.sizes
        self.leaves = _merge_schemas(summary.schemas)

    def groups_of(self, ids: Ids) -> Ids:
        return np.searchsorted(self.group_starts, ids, side="right") - 1

    def ids_in(self, group: int) -> range:
        return range(*self.group_starts[group : group + 2].tolist())

    def locate_group(self, group: int) -> tuple[int, int]:
        """The row group's file number, and its number within that file."""
        shard = self.shards_of(self.group_starts[group : group + 1]).item()
        return shard, int(self.arrays["group_numbers"][group])

    def footer_bytes(self, shard: int) -> int:
        """The length of the footer, with the tail that ends the file."""
        return int(self.arrays["footer_bytes"][shard])

    def may_have_nulls(self, column: str) -> bool:
        return self.sizes[column].complete_rows < self.count

    def content_digest(self) -> str:
        """A footer has the size of every chunk, so it changes with nearly any change of data."""
        return short_digest(self.arrays["footer_hashes"].data)


def parse_footer(footer: bytes | memoryview) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(MAGIC + footer))


def chunk_bytes(chunk: pq.ColumnChunkMetaData, column: pq.ColumnSchema) -> int:
    """The memory that a chunk needs. A run of equal values is stored in far fewer bytes."""
    fixed_bytes = chunk.num_values * max(_MIN_VALUE_BYTES, column.length or 0)
    return int(max(chunk.total_uncompressed_size, chunk.total_compressed_size, fixed_bytes))


class _Scanner:
    def __init__(self, max_footer_bytes: int) -> None:
        self._max_footer_bytes = max_footer_bytes
        self._summary = _Summary()

    def scan(self, content: ShardContent) -> ShardScan:
        footer, group_rows, damage = b"", np.zeros(0, "<i8"), Damage.NONE
        if content.shard.path.name not in _SUMMARY_FILES:
            footer = self._read_footer(content)
            try:
                group_rows = self._add(parse_footer(footer), content)
            except DAMAGE_ERRORS:
                damage = Damage.CORRUPT_FOOTER
        arrays = {
            "group_rows": group_rows[group_rows > 0],
            "group_numbers": np.flatnonzero(group_rows),
            "footer_bytes": np.array([len(footer)], "<i8"),
            "footer_hashes": np.array([xxhash.xxh3_64_intdigest(footer)], "<u8"),
        }
        return ShardScan(int(group_rows.sum()), arrays, damage, content.size - len(footer))

    def finish(self) -> Arrays:
        return {"summary": np.frombuffer(msgspec.msgpack.encode(self._summary), np.uint8)}

    def _read_footer(self, content: ShardContent) -> bytes:
        """Empty if the file does not end as a Parquet file does."""
        path = str(content.shard.path)
        tail = content.read(_TAIL_BYTES, max(0, content.size - _TAIL_BYTES))
        if tail.endswith(_ENCRYPTED_MAGIC):
            raise SourceError(f"{path!r} is an encrypted Parquet file. Decrypt it first")
        size = int.from_bytes(tail[:4], "little") + _TAIL_BYTES
        if not tail.endswith(MAGIC) or size > content.size:
            return b""
        if size > self._max_footer_bytes:
            raise LimitError(
                f"The footer of {path!r} takes {size:,} bytes, but the server's "
                f"--max-record-bytes is {self._max_footer_bytes:,}. Raise the limit to read it"
            )
        return content.read(size, content.size - size)

    def _add(self, footer: pq.FileMetaData, content: ShardContent) -> Ids:
        """Add a file's columns to the summary, and return the row count of each row group."""
        schema, name = footer.schema.to_arrow_schema(), bytes(content.shard.path)
        names = [column for column, _ in leaves_of(schema)]
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        rows = [group.num_rows for group in groups]
        if min(rows, default=0) < 0 or sum(rows) != footer.num_rows:
            raise ValueError
        # The whole footer is read first, so that a damaged file adds nothing.
        chunks = list(_describe_chunks(footer, groups, names))
        if chunks:
            self._summary.schemas.setdefault(schema.serialize().to_pybytes(), name)
        for column, size, complete_rows, has_values in chunks:
            sizes = self._summary.sizes.setdefault(column, ColumnSizes())
            sizes.total_bytes += size
            sizes.complete_rows += complete_rows
            sizes.has_values |= has_values
            if size > sizes.largest_chunk_bytes:
                sizes.largest_chunk_bytes, sizes.largest_chunk_file = size, name
        return np.array(rows, "<i8")


def _describe_chunks(
    footer: pq.FileMetaData, groups: list[pq.RowGroupMetaData], names: list[str]
) -> Iterator[tuple[str, int, int, bool]]:
    """Each chunk's column, its size, its rows if it has no nulls, and whether it has any value."""
    for number, name in zip(range(footer.num_columns), names, strict=True):
        column = footer.schema.column(number)
        for group in (group for group in groups if group.num_rows):
            chunk = group.column(number)
            if chunk.num_values < group.num_rows:
                raise ValueError
            statistics = chunk.statistics
            nulls = statistics.null_count if statistics is not None else None
            is_complete = nulls == 0 or not column.max_definition_level
            size = min(chunk_bytes(chunk, column), 2**48)  # So that the totals fit in 64 bits.
            yield name, size, group.num_rows * is_complete, nulls != chunk.num_values


def _merge_schemas(schemas: dict[bytes, bytes]) -> dict[str, Leaf]:
    """The columns of all files, each with a type that holds the values of every file."""
    merged: dict[str, tuple[Leaf, str]] = {}
    for schema, file_name in schemas.items():
        file = file_name.decode(errors="backslashreplace")
        leaves = leaves_of(pa.ipc.read_schema(pa.py_buffer(schema)))
        for name, count in Counter(name for name, _ in leaves).items():
            if count > 1:
                raise SourceError(f"{file!r} has {count} columns named {name!r}. Rename them")
        for name, leaf in leaves:
            known, known_file = merged.get(name, (leaf, file))
            if (common := _merge_leaves(known, leaf)) is None:
                differs_in = "class names" if known.classes != leaf.classes else "types"
                raise SourceError(
                    f"The column {name!r} has different {differs_in} in {known_file!r} and "
                    f"{file!r}. Read the files as separate sources, which Mix can join"
                )
            merged[name] = common, known_file
    return {name: leaf for name, (leaf, _) in merged.items()}


def _merge_leaves(first: Leaf, second: Leaf) -> Leaf | None:
    # pandas gives the type null to a column in which a file has no value.
    if first == second or pa.types.is_null(second.type):
        return first
    if pa.types.is_null(first.type):
        return second
    if first.depth != second.depth or first.classes != second.classes:
        return None
    if first.is_number and second.is_number:
        dtype = np.result_type(first.dtype, second.dtype)
        return first._replace(type=pa.from_numpy_dtype(dtype))
    is_alike = (first.is_text and second.is_text) or (first.is_bytes and second.is_bytes)
    return first if is_alike or first.type.id == second.type.id else None
