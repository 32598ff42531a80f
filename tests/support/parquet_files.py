"""Small Parquet files written by pyarrow, and a count of the bytes that are read from them."""

from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from feedline_loader.sources.shards.files import ShardFiles


def write_table(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_blobs(path, count, size=1000, first=0, **options):
    """Rows whose `image` is the row's number, repeated to `size` bytes."""
    numbers = range(first, first + count)
    columns = {"image": [blob(n, size) for n in numbers], "label": [n % 3 for n in numbers]}
    like_datasets = {"compression": "none", "use_dictionary": False, "write_statistics": ["label"]}
    return write_table(path, columns, **like_datasets | options)


def blob(number, size=1000):
    return b"%010d" % number * (size // 10)


def count_reads(monkeypatch):
    """Counts the reads of each span, given as (shard, offset, length), from now on."""
    reads, read = Counter(), ShardFiles.read

    def counted(self, shards, offsets, lengths):
        reads.update(zip(shards.tolist(), offsets.tolist(), lengths.tolist(), strict=True))
        return read(self, shards, offsets, lengths)

    monkeypatch.setattr(ShardFiles, "read", counted)
    return reads


def bytes_in(reads):
    return sum(length * count for (_, _, length), count in reads.items())
