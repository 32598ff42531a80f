import bz2
import gzip
import lzma
import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

from feedline import sources
from feedline_loader.limits import DataLimits
from feedline_loader.sources.shards import files
from feedline_loader.sources.webdataset.samples import looks_like_webdataset
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import AccessError, LimitError, SourceError
from support.file_sources import column, open_local, touch
from support.tars import numbered, tar_bytes

SAMPLE_BYTES = 3 * 1024
ALL = sources.WebDataset(".")


def test_members_need_not_be_adjacent_and_a_key_may_be_used_again(open_shard):
    names = ["b.txt", "a.jpg", "__meta__/x.txt", "README", "._a.jpg", "b.jpg", "a.txt", "b.txt"]
    source = open_shard([(name, str(number)) for number, name in enumerate(names)])
    assert column(source, "__key__") == ["b", "a", "b"]
    assert column(source, "image") == [b"5", b"1", None]
    assert column(source, "txt") == ["0", "6", "7"]


def test_a_hard_link_is_read_and_a_symlink_is_never_followed(data, tmp_path):
    touch(folder := tmp_path / "files", "a.jpg", "c.txt")
    (folder / "b.jpg").hardlink_to(folder / "a.jpg")
    (folder / "c.jpg").symlink_to(folder / "a.jpg")
    subprocess.run(["tar", "--sort=name", "-cf", data / "a.tar", "."], cwd=folder, check=True)
    source = open_local(ALL, data)
    assert column(source, "__key__") == ["./a", "./b", "./c"]
    assert column(source, "image") == [b"a.jpg", b"a.jpg", None]
    assert "1 member(s) of '.' are symbolic links" in source.warnings[0]


def test_keys_that_do_not_separate_samples_are_refused(open_shard):
    with pytest.raises(SourceError, match=r"'a\.jpg' twice"):
        open_shard([("a.jpg", "1"), ("a.jpg", "2")])
    with pytest.raises(SourceError, match="keys that have no dots"):
        open_shard({f"cat.{number}.jpg": "" for number in range(300)})


def test_shards_may_differ_in_their_extensions_and_be_empty(data):
    (data / "0.tar").write_bytes(tar_bytes({"a.png": "x" * 70_000}))
    (data / "1.tar").write_bytes(tar_bytes({}))
    (data / "2.tar").write_bytes(tar_bytes(numbered(1, 70_000)))
    touch(data, "2_stats.json", "2.parquet")
    source = open_local(sources.Auto("."), data)
    assert column(source, "image") == [b"x" * 70_000, b"70000"]
    assert column(source, "label") == [None, [70_000]]
    assert source.names(np.arange(2)) == [b"0.tar#0", b"2.tar#0"]


@pytest.mark.parametrize(
    ("names", "glob"),
    [
        (["in1k-train-0000", "in1k-train-0001", "in1k-validation-00"], "in1k-train*"),
        (["Test", "Train_0"], "Test*"),
        (["train-0", "train-1", "interval-0", "testimony-0"], None),
    ],
)
def test_a_folder_with_several_splits_gets_a_warning(data, names, glob):
    for name in names:
        (data / f"{name}.tar").write_bytes(tar_bytes(numbered(1)))
    warnings = open_local(ALL, data).warnings
    assert [text.rpartition(" ")[2] for text in warnings] == ([repr(glob)] if glob else [])


def test_a_missing_shard_of_a_pattern_or_one_outside_the_roots_is_refused(data):
    for path in (data / "0.tar", data.parent / "outside.tar"):
        path.write_bytes(tar_bytes(numbered(1)))
    with pytest.raises(SourceError, match=r"No file or folder matches '.*/1\.tar'"):
        open_local(sources.WebDataset("{0..1}.tar"), data)
    with pytest.raises(AccessError):
        open_local(sources.WebDataset("{0,../outside}.tar"), data)


@pytest.mark.parametrize("extra", [0, 100, 513, 1024, 1100, 2048, 2560])
def test_a_truncated_shard_serves_its_whole_samples_by_policy(data, extra):
    (data / "a.tar").write_bytes(tar_bytes(numbered(5))[: 3 * SAMPLE_BYTES + extra])
    with pytest.raises(SourceError, match=r"a\.tar' is truncated .* after 3 good samples"):
        open_local(ALL, data)
    source = open_local(ALL, data, keep_damaged=True)
    assert column(source, "label") == [0, 1, 2]
    assert source.damage == source.warnings != []


def test_a_truncated_compressed_shard_serves_its_whole_samples(data):
    (data / "a.tgz").write_bytes(gzip.compress(tar_bytes(numbered(5)), 0)[: 3 * SAMPLE_BYTES + 999])
    source = open_local(ALL, data, keep_damaged=True)
    assert column(source, "txt") == [f"caption {number}" for number in range(3)]
    assert "compressed stream" in source.damage[0]


@pytest.mark.parametrize("extension", ["jpg", "json"])
def test_an_enormous_member_is_refused_with_or_without_an_index(data, extension):
    (data / "a.tar").write_bytes(tar_bytes({f"a.{extension}": " " * 2000}))
    for _ in range(2):
        with pytest.raises(LimitError, match=r"takes 2,000 bytes.*--max-record-bytes"):
            open_local(ALL, data, limits=DataLimits(max_record_bytes=1999))
        assert open_local(ALL, data).count == 1


@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
def test_a_bomb_is_refused_and_leaves_no_copy(data, tmp_path, codec):
    members = {f"{number}.jpg": bytes(1 << 20) for number in range(4)}
    (data / "a.tar").write_bytes(codec.compress(tar_bytes(members)))
    with pytest.raises(LimitError, match="unpacks to over 500 times"):
        open_local(ALL, data, limits=DataLimits(max_record_bytes=1 << 20))
    assert not any(path.stat().st_size for path in tmp_path.glob("cache/unpacked*/*/*"))


@pytest.mark.parametrize("kind", [sources.WebDataset, sources.Folder])
@pytest.mark.parametrize("tar_format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_an_enormous_compressed_member_is_refused_by_its_header_alone(data, kind, tar_format):
    with gzip.open(data / "a.tgz", "wb") as file:
        for name, content in (("a.jpg", os.urandom(512 * 300)), ("b" * 200 + ".jpg", b"")):
            info = tarfile.TarInfo(name)
            info.size = len(content) or 50 << 30
            file.write(info.tobuf(tar_format) + content)
    with pytest.raises(LimitError, match=r"b\.jpg' of .* unpacks to 53,687,091,200 bytes"):
        open_local(kind("a.tgz"), data)


def test_a_compressed_shard_is_unpacked_once_and_again_if_its_copy_is_damaged(data, tmp_path):
    (data / "a.tar.gz").write_bytes(gzip.compress(tar_bytes(numbered(3))))
    open_local(ALL, data)
    (copy,) = (path for path in tmp_path.glob("cache/unpacked*/*/*") if path.suffix != ".lock")
    inode, images = copy.stat().st_ino, [b"0", b"1", b"2"]
    assert column(source := open_local(ALL, data), "image") == images
    assert copy.stat().st_ino == inode
    os.truncate(copy, 1000)
    assert column(source, "image") == images
    copy.write_bytes(copy.read_bytes().replace(b"caption", b"corrupt"))
    assert column(open_local(ALL, data), "txt")[0] == "caption 0"


def test_a_shard_that_is_rewritten_during_a_run_is_an_error(open_shard, data):
    source = open_shard(numbered(3))
    assert column(source, "image")[0] == b"0"
    (data / "a.tar").write_bytes(tar_bytes(numbered(3, 5)))
    os.utime(data / "a.tar", (1, 1))
    assert not source.is_current()
    with pytest.raises(SourceError, match="has changed since"):
        column(source, "image")


def test_digests_follow_the_samples_and_not_their_storage(data):
    def digests(members, folder, pack=bytes):
        (data / folder).mkdir()
        (data / folder / "a.tar").write_bytes(pack(tar_bytes(members)))
        source = open_local(sources.WebDataset(folder), data)
        return np.array([source.listing_digest, source.content_digest])

    members = {"a.jpg": "1", "a.cls": "2"}
    first = digests(members, "first")
    # Checkpoints store these.
    assert first.tolist() == ["57c4dfe9fa11fdd0", "43ab093f1cd9ba38"]
    assert (digests(members, "packed", gzip.compress) == first).all()
    assert (digests(members | {"a.cls": "3"}, "label") == first).tolist() == [False, True]
    assert (digests({"b.jpg": "1", "b.cls": "2"}, "key") == first).tolist() == [False, True]
    assert (digests(members | {"a.jpg": "11"}, "size") == first).tolist() == [True, False]


def test_the_index_is_small_and_a_batch_is_one_native_call(data, monkeypatch):
    members = numbered(1000) | {f"{number:05}.json": '{"a": 1}' for number in range(1000)}
    (data / "0.tar").write_bytes(tar_bytes(sorted((members | {"00000.jpg": "x" * 70_000}).items())))
    shutil.copy(data / "0.tar", data / "1.tar")
    source = open_local(ALL, data)
    assert sum(array.nbytes for array in source.index.arrays.values()) < 26 * source.count
    results, read_spans = [], files.read_spans

    def recorded(*arguments, **keywords):
        results.append(read_spans(*arguments, **keywords))
        return results[-1]

    monkeypatch.setattr(files, "read_spans", recorded)
    rows = source.read(np.array([1999, 5]), ["image", "label", "txt", "json.a"])
    assert (rows.columns["image"], rows.columns["label"].tolist()) == ([b"999", b"5"], [999, 5])
    assert [result.unread for result in results] == [[]]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["0.jpg", "0.cls", "1.jpg", "1.cls"], True),
        (["./0.jpg", "./1.jpg"], True),
        (["cat/0.jpg", "cat/0.txt", "dog/1.png", "dog/1.txt"], True),
        (["cat/0.jpg", "cat/0.seg.png", "dog/1.jpg", "dog/1.seg.png"], True),
        (["train/7.jpg", "train/2.cls", "train/5.cls", "train/1.jpg"], True),
        (["7.jpg", "2.cls", "5.cls", "1.jpg"], True),
        (["0.jpg", "0.pyd", "1.jpg", "1.pyd"], True),
        (["0.input.npy", "0.cls"], True),
        (["0.jpg", "README.md", "1.jpg"], False),
        (["labels/0.txt", "labels/1.txt", "images/0.jpg"], False),
        (["cat/0.jpg", "cat/0.xml", "dog/1.jpg", "dog/1.xml"], False),
        (["cat/0.jpg", "cat/1.jpg", "dog/0.jpg"], False),
        (["README.md", "cat/._0.jpg", "cat/0.jpg", "cat/0.png", "cat/1.v2.jpg"], False),
        (["cat/cat.0.jpg", "cat/cat.1.jpg", "dog/dog.0.jpg"], False),
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_shards_are_told_from_class_folders(data, names, expected, pack):
    (data / "a.tar").write_bytes(pack(tar_bytes(dict.fromkeys(names, "x"))))
    assert looks_like_webdataset(data / "a.tar", Roots([data])) == expected
