"""The C reader. An unread row falls back to Python, so these tests check which rows C reads."""

import os
import time
import weakref
from collections import deque

import numpy as np
import pytest

from feedline_loader.blobs import Blobs
from feedline_loader.limits import DataLimits
from feedline_loader.sources.tfrecord.example import encode_example
from feedline_loader.sources.tfrecord.framing import frame_record
from feedline_loader.storage import buffers, versions
from feedline_loader.storage.roots import Roots
from feedline_loader.storage.spans import read_spans
from feedline_protocol.columns import StackedRows
from support.file_sources import touch
from support.images import encoded, picture
from support.tfrecords import plain


@pytest.fixture
def roots(tmp_path):
    touch(tmp_path, "data/a", "data/sub/b", "other/c", "data-private/secret")
    return Roots([tmp_path / "data", tmp_path / "other"])


def contents(files, roots, limits=None, capacity=1000, **options):
    files = [file if isinstance(file, int) else os.fsencode(file) for file in files]
    rows = read_spans(files, roots, limits or DataLimits(), capacity=capacity, **options)
    assert rows.unread == [row for row, value in enumerate(rows.columns[0]) if value is None]
    return [value and bytes(value) for value in rows.columns[0]]


def read_records(folder, records):
    (folder / "shard").write_bytes(b"".join(records))
    lengths = np.array([len(record) for record in records])
    return read_spans(
        [bytes(folder / "shard")] * len(records),
        Roots([folder]),
        DataLimits(),
        capacity=int(lengths.sum()),
        offsets=lengths.cumsum() - lengths,
        lengths=lengths,
        checksums=[int.from_bytes(record[-4:], "little") for record in records],
        keys=("image", "label", "absent"),
    )


@pytest.mark.parametrize("last", [encoded(picture(2, 9, 7), "PNG"), b"text"], ids=["png", "text"])
def test_only_a_column_of_images_has_no_object_per_row(tmp_path, last):
    files = [encoded(picture(0, 20, 30)), encoded(picture(1, 200, 100)), last]
    paths = [tmp_path / str(row) for row in range(3)]
    for path, file in zip(paths, files, strict=True):
        path.write_bytes(file)
    records = [frame_record(encode_example({"image": file, "label": [1]})) for file in files]
    for rows in (
        read_spans(list(map(bytes, paths)), Roots([tmp_path]), DataLimits(), capacity=1 << 20),
        read_records(tmp_path, records),
    ):
        assert isinstance(rows.columns[0], list if last == b"text" else Blobs)
        assert list(rows.columns[0]) == files


def test_files_and_links_inside_the_roots_are_read(roots, tmp_path):
    (tmp_path / "data/file").symlink_to(tmp_path / "other/c")
    (tmp_path / "data/folder").symlink_to("sub")
    paths = [tmp_path / "data" / name for name in ("a", "sub/b", "file", "folder/b")]
    before = len(os.listdir("/proc/self/fd"))
    for allowed in (roots, Roots(["/"])):
        assert contents(paths, allowed) == [b"data/a", b"data/sub/b", b"other/c", b"data/sub/b"]
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize(
    "name",
    ["data-private/secret", "data/../data-private/secret", "data/folder/secret", "data/file"],
)
def test_nothing_outside_the_roots_is_read_or_described(roots, tmp_path, name):
    (tmp_path / "data/folder").symlink_to(tmp_path / "data-private")
    (tmp_path / "data/file").symlink_to(tmp_path / "data-private/secret")
    assert contents([tmp_path / name], roots) == [None]
    assert versions.current_version(roots, tmp_path / name) == versions.MISSING


def test_what_is_not_a_local_file_is_left_unread(roots, tmp_path):
    os.mkfifo(tmp_path / "data/pipe")
    paths = [f"{tmp_path}/data/{name}" for name in ("pipe", "sub", "absent", "a\0b")]
    for allowed in (roots, Roots(["/"])):
        assert contents([*paths, "s3://bucket/a", ""], allowed) == [None] * 6


def test_a_span_is_part_of_a_path_or_of_a_descriptor(roots, tmp_path):
    path = tmp_path / "data/sub/b"
    with path.open("rb") as file:
        files = [path, file.fileno(), file.fileno()]
        found = contents(files, roots, offsets=[5, 1, 9], lengths=[3, 4, 2])
        assert found == [b"sub", b"ata/", None]
        assert file.read() == b"data/sub/b"


def test_files_beyond_a_limit_are_left_unread(roots, tmp_path):
    (tmp_path / "data/large").write_bytes(bytes(500))
    paths = [tmp_path / "data" / name for name in ("a", "large", "a")]
    expected = [b"data/a", None, b"data/a"]
    assert contents(paths, roots, capacity=12) == expected
    assert contents(paths, roots, DataLimits(max_record_bytes=499)) == expected
    assert contents(paths, roots, DataLimits(max_batch_bytes=11)) == [b"data/a", None, None]


def test_records_of_any_length_are_checked_and_parsed(tmp_path):
    rng = np.random.default_rng(0)
    # A record is read in pieces of 262,144 bytes. The checksum of a piece changes its method at
    # 5,307 bytes, or with AVX-512 and a single piece, works on blocks of 256.
    near_limit = np.arange(5_230, 5_330)
    sizes = (*range(520), *near_limit, *range(262_060, 262_150), *(262_144 + near_limit), 1_000_003)
    images = [rng.bytes(size) for size in (*sizes, 5)]
    records = [frame_record(encode_example({"image": image, "label": [7]})) for image in images]
    rows = read_records(tmp_path, records)
    assert not rows.unread
    assert plain(rows.columns) == [images, [[7]] * len(images), [None] * len(images)]


@pytest.mark.parametrize("size", [100, 6_000, 300_000])
def test_a_changed_bit_anywhere_in_a_record_leaves_it_unread(tmp_path, size):
    rng = np.random.default_rng(0)
    record = frame_record(encode_example({"image": rng.bytes(size), "label": [7]}))
    records = [record]
    for position in np.linspace(0, len(record) - 1, 60).astype(int):
        records.append(changed := bytearray(record))
        changed[position] ^= 1 << int(rng.integers(8))
    assert read_records(tmp_path, records).unread == list(range(1, len(records)))


@pytest.mark.parametrize(
    ("labels", "are_stacked"),
    [
        ([[-1], [2**40], [3]], True),
        ([[0.5, 1.5], [2.5, 3.5]], True),
        ([[1], [2, 3]], False),
        ([[1], [2.5]], False),
        ([[], []], False),
    ],
)
def test_numbers_of_one_shape_and_type_are_also_stacked(tmp_path, labels, are_stacked):
    records = [frame_record(encode_example({"label": label})) for label in labels]
    _, column, _ = read_records(tmp_path, records).columns
    assert plain(column) == labels
    assert [row.dtype.kind for row in column] == [
        "f" if any(v % 1 for v in x) else "i" for x in labels
    ]
    assert isinstance(column, StackedRows) == are_stacked
    assert not are_stacked or column.array.tolist() == labels


def test_a_record_with_a_flipped_bit_is_left_unread(tmp_path):
    record = frame_record(encode_example({"image": bytes(30_000)}))
    places = [*range(14), *range(14, len(record), 1000), *range(len(record) - 30, len(record))]
    damaged = [record[:at] + bytes([record[at] ^ 1]) + record[at + 1 :] for at in places]
    assert read_records(tmp_path, [*damaged, record]).unread == list(range(len(places)))


def test_a_version_is_the_same_without_the_extension(roots, tmp_path, monkeypatch):
    (tmp_path / "data/link").symlink_to(tmp_path / "other/c")
    paths = [bytes(tmp_path / name) for name in ("data/a", "data/sub", "data/link")]
    fast = [versions.fast_version(path, roots.local_prefixes) for path in paths]
    monkeypatch.setattr(versions, "fast_version", lambda *_: None)
    assert fast == [versions.current_version(roots, path) for path in paths]


@pytest.fixture
def empty_pool(monkeypatch):
    monkeypatch.setattr(buffers, "_idle_buffers", deque(maxlen=8))


def test_a_small_read_does_not_hold_a_large_buffer(empty_pool):
    large = buffers.borrow_buffer(1 << 20).obj.base
    small = buffers.borrow_buffer(1000).obj.base
    assert small is not large
    assert buffers.borrow_buffer(1 << 20).obj.base is large
    assert buffers.borrow_buffer(1000).obj.base is small


def test_a_buffer_is_reused_after_its_last_slice_and_is_freed_when_idle(empty_pool, monkeypatch):
    part = buffers.borrow_buffer(1000)[5:9]
    block, other = weakref.ref(part.obj.base), buffers.borrow_buffer(1000)
    assert other.obj.base is not block()
    del part
    assert buffers.borrow_buffer(1000).obj.base is block()
    monkeypatch.setattr(buffers, "_last_borrowed", time.monotonic() + 3600)
    assert not buffers.free_idle_buffers()
    monkeypatch.setattr(buffers, "_last_borrowed", time.monotonic() - 3600)
    assert buffers.free_idle_buffers()
    assert block() is None
