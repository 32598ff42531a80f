import errno
import gzip
import os
import shutil
import time

import numpy as np
import pytest

from feedline_loader.sources.shards import unpacked
from feedline_protocol.errors import SourceError
from support.tfrecords import labels, numbered, write_shard


def write_compressed(path, examples):
    path.write_bytes(gzip.compress(write_shard(path, examples).read_bytes()))


def copies(tmp_path):
    return [path for path in tmp_path.glob("cache/unpacked*/*/*") if path.suffix != ".lock"]


def make_idle(tmp_path, seconds):
    for path in tmp_path.glob("cache/unpacked*/*/*"):
        os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize("when", ["before reading", "after reading", "without an index"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-2048] + bytes(2048)),
        lambda path: os.truncate(path, 3000),
        lambda path: path.write_bytes(b""),
        lambda path: shutil.rmtree(path.parents[2]),
    ],
    ids=["zeroed", "truncated", "emptied", "deleted"],
)
def test_a_damaged_copy_is_unpacked_again(tmp_path, data, open_source, damage, when):
    write_compressed(data / "s", numbered(5))
    source = open_source()
    if when == "after reading":
        labels(source)
    damage(*copies(tmp_path))
    if when == "without an index":
        shutil.rmtree(tmp_path / "cache/indexes", ignore_errors=True)
        source = open_source()
    assert labels(source) == list(range(5))


def test_a_record_that_is_bad_in_the_shard_stays_a_bad_sample(tmp_path, data, open_source):
    records = write_shard(data / "s", numbered(3)).read_bytes()
    (data / "s").write_bytes(gzip.compress(records.replace(b"00000001", b"0000000x", 1)))
    source = open_source()
    inode = copies(tmp_path)[0].stat().st_ino
    for _ in range(2):
        assert source.read(np.arange(3), ["label"]).errors.keys() == {1}
    assert copies(tmp_path)[0].stat().st_ino == inode


def test_a_lost_copy_of_a_changed_shard_is_an_error(tmp_path, data, open_source):
    write_compressed(data / "s", numbered(5))
    source = open_source()
    write_compressed(data / "s", numbered(4))
    open_source()
    with pytest.raises(SourceError, match="has changed since"):
        labels(source)


def test_shards_are_unpacked_where_locks_fail(tmp_path, data, open_source, monkeypatch):
    def unsupported(*_):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr("fcntl.flock", unsupported)
    write_compressed(data / "s", numbered(5))
    assert labels(open_source()) == list(range(5))
    assert len(copies(tmp_path)) == 1


def test_an_unwritable_cache_folder_gives_way_to_temporary_files(
    tmp_path, data, open_source, monkeypatch
):
    write_compressed(data / "s", numbered(5))
    (tmp_path / "cache").touch()
    warnings = []
    assert labels(open_source(warn=warnings.append)) == list(range(5))
    assert "temporary files are used" in warnings[0]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "cache"))
    with pytest.raises(SourceError, match="need a writable --cache-dir"):
        open_source()


def test_a_full_disk_evicts_idle_copies(tmp_path, data, open_source, monkeypatch):
    def unpack_if_alone(*arguments, unpack=unpacked.unpack):
        if len(copies(tmp_path)) > 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return unpack(*arguments)

    monkeypatch.setattr(unpacked, "unpack", unpack_if_alone)
    for name in "ab":
        write_compressed(data / name, numbered(5))
    open_source("a").close()
    first = copies(tmp_path)
    make_idle(tmp_path, 3600)
    assert labels(open_source("b", warn=pytest.fail)) == list(range(5))
    assert len(copies(tmp_path)) == 1
    assert copies(tmp_path) != first


@pytest.mark.parametrize(
    ("idle_seconds", "share", "left"), [(8 * 86400, 1, 1), (3600, 1, 2), (3600, 0, 1), (0, 0, 2)]
)
def test_idle_copies_are_evicted_by_age_and_size(
    tmp_path, data, open_source, monkeypatch, idle_seconds, share, left
):
    monkeypatch.setattr(unpacked, "_MAX_IDLE_SHARE_OF_DISK", share)
    for name in "ab":
        write_compressed(data / name, numbered(5))
    open_source("a").close()
    in_use = open_source("b")
    make_idle(tmp_path, idle_seconds)
    unpacked.evict_copies(tmp_path / "cache")
    assert len(copies(tmp_path)) == left
    assert in_use.is_current()
