import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline.sources import Parquet
from feedline_loader.limits import DataLimits
from feedline_protocol.errors import FeedlineError, LimitError, SourceError
from support.file_sources import column, open_local
from support.parquet_files import blob, bytes_in, count_reads, write_blobs, write_table

SMALL = DataLimits(max_record_bytes=1 << 20, max_batch_bytes=4 << 20)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize("kept", [0, 3, 2000, -1])
def test_a_truncated_file_is_refused_or_left_out_by_policy(data, kept):
    write_blobs(data / "0.parquet", 4)
    cut = write_blobs(data / "1.parquet", 4, first=4)
    write_blobs(data / "2.parquet", 2, first=8)
    cut.write_bytes(cut.read_bytes()[:kept])
    with pytest.raises(SourceError, match=r"1\.parquet' is truncated or has a corrupt footer"):
        open_local(Parquet("."), data)
    source = open_local(Parquet("."), data, keep_damaged=True)
    assert column(source, "image") == [blob(n) for n in (0, 1, 2, 3, 8, 9)]
    assert len(source.damage) == 1


def test_another_kind_of_file_is_named(data):
    (data / "a.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SourceError, match="not a Parquet file: it is a Git LFS pointer"):
        open_local(Parquet("a.parquet"), data)


@pytest.mark.parametrize("name", ["image", "label"])
def test_a_damaged_chunk_makes_only_its_rows_bad_and_is_read_once(data, monkeypatch, name):
    path = write_blobs(data / "a.parquet", 6, row_group_size=2, write_page_checksum=True)
    chunk = pq.read_metadata(path).row_group(1).column(name == "label")
    overwrite(path, chunk.data_page_offset + chunk.total_compressed_size - 2, b"\xff")
    source = open_local(Parquet("a.parquet"), data)
    rows = source.read(np.arange(6), ["image", "label"])
    assert sorted(rows.errors) == [2, 3]
    assert f"the column {name!r}" in rows.errors[2]
    assert rows.columns["image"][4] == blob(4)
    reads = count_reads(monkeypatch)
    assert source.read(np.arange(6), ["image", "label"]).errors == rows.errors
    assert not reads


def test_a_file_that_changes_is_an_error_and_not_bad_samples(data):
    write_blobs(data / "a.parquet", 6)
    source = open_local(Parquet("a.parquet"), data)
    write_blobs(data / "a.parquet", 7)
    with pytest.raises(SourceError, match="has changed since the data set was opened"):
        column(source, "image")
    assert not source.is_current()


def test_an_enormous_row_group_is_refused_unread_but_its_labels_are_served(data, monkeypatch):
    write_blobs(data / "a.parquet", 20, size=100_000, compression="zstd")
    write_table(data / "b.parquet", {"label": np.zeros(200_000, np.int8)})
    source = open_local(Parquet("a.parquet"), data, limits=SMALL)
    assert column(source, "label")[:4] == [0, 1, 2, 0]
    reads = count_reads(monkeypatch)
    with pytest.raises(LimitError, match=r"'image' of a row group.*row_group_size=100"):
        source.require("image")
    with pytest.raises(LimitError, match="'label' of a row group"):
        open_local(Parquet("b.parquet"), data, limits=SMALL)
    assert bytes_in(reads) == 0


def test_a_value_that_every_row_repeats_is_not_expanded(data):
    repeated = pa.DictionaryArray.from_arrays(np.zeros(50_000, np.int32), [blob(1, 500_000)])
    write_table(data / "a.parquet", {"image": repeated}, store_schema=False)
    source = open_local(Parquet("a.parquet"), data, limits=SMALL)
    assert source.read(np.array([49_999]), ["image"]).columns["image"] == [blob(1, 500_000)]
    with pytest.raises(LimitError, match="max-batch-bytes"):
        source.read(np.arange(50_000), ["image"])


def test_values_that_share_prefixes_are_stopped_at_the_limit(data):
    options = {"use_dictionary": False, "column_encoding": {"image": "DELTA_BYTE_ARRAY"}}
    write_table(data / "a.parquet", {"image": [blob(1, 100_000)] * 50}, **options)
    with pytest.raises(LimitError, match="max-record-bytes"):
        open_local(Parquet("a.parquet"), data, limits=SMALL).read(np.array([0]), ["image"])


def test_random_damage_gives_only_feedlines_errors(data):
    columns = {
        "image": [{"bytes": b"x" * 9, "path": "a"}] * 4,
        "label": list("abab"),
        "n": [[1]] * 4,
    }
    original = write_table(data / "0.parquet", columns, row_group_size=2).read_bytes()
    random, outcomes = np.random.default_rng(0), set()
    for number in range(60):
        damaged = bytearray(original)
        damaged[random.integers(len(damaged))] = random.integers(256)
        (data / f"{number}.parquet").write_bytes(damaged)
        try:
            source = open_local(Parquet(f"{number}.parquet"), data, limits=SMALL)
            rows = source.read(np.arange(source.count), source.columns())
            outcomes.add("bad rows" if rows.errors else "read")
        except FeedlineError:
            outcomes.add("refused")
    assert outcomes == {"bad rows", "read", "refused"}
