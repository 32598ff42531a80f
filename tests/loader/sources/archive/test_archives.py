"""Folders in archives, compared with the same folders on disk."""

import io
import os
import shutil
import struct
import subprocess
import tarfile
import zipfile
import zlib

import numpy as np
import pytest

from feedline import FeedlineWarning, Loader, presets, sources
from feedline_loader.limits import DataLimits
from feedline_loader.sources.archive import zip as zips
from feedline_protocol.errors import AccessError, LimitError, SourceError
from support.batches import fingerprints
from support.file_sources import column, open_local, touch

COMMANDS = {
    "deflated.zip": "zip -qr",
    "stored.zip": "zip -qr0",
    "links.zip": "zip -qry",
    "zip64.zip": "zip -qr -fz",
    "gnu.tar": "tar -cf",
    "pax.tar": "tar --format=pax -cf",
    "gzip.tar.gz": "tar -czf",
    "no_extension": "tar -cf",
}


def pack(name, folder, *paths, command=None):
    program, *flags = (command or COMMANDS[name]).split()
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    subprocess.run([program, *flags, name, *paths], cwd=folder, check=True)


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    """`members` maps names to contents, or lists names that are their own content."""
    with zipfile.ZipFile(path, "w", method) as archive:
        for name in members:
            archive.writestr(name, members[name] if isinstance(members, dict) else name)
    return path


def write_tar(path, files, links=()):
    with tarfile.open(path, "w") as archive:
        for name in files:
            info = tarfile.TarInfo(name)
            info.size = len(name)
            archive.addfile(info, io.BytesIO(name.encode()))
        for name, target in links:
            info = tarfile.TarInfo(name)
            info.type, info.linkname = tarfile.SYMTYPE, target
            archive.addfile(info)


def everything(source):
    values = {name: column(source, name) for name in source.columns()}
    assert not source.read(np.arange(source.count), source.columns()).errors
    return values, source.classes, source.listing_digest, source.content_digest


def errors_of(source):
    return source.read(np.arange(source.count), ["image"]).errors


@pytest.fixture(params=[True, False], ids=["c", "python"])
def each_reader(request, monkeypatch):
    assert zips.HAS_EXTENSION
    monkeypatch.setattr(zips, "HAS_EXTENSION", request.param)


@pytest.fixture
def tree(data):
    top = data / "photos"
    touch(top, "b/2.jpg", "b/10.jpg", "b/sub/1.PNG", "b-x/1.jpg", "猫/é 1.jpg", "README.txt")
    touch(top, f"b/{'long' * 40}.jpg", os.fsdecode(b"caf\xe9/1.jpg"))
    touch(top, ".git/1.jpg", "b/._2.jpg", "b/.DS_Store")
    touch(data, "__MACOSX/photos/b/._2.jpg")
    (top / "b/big.jpg").write_bytes(bytes(range(256)) * 300)
    (top / "b/nothing.jpg").touch()
    (top / "a_empty").mkdir()
    (top / "b-x/soft.jpg").symlink_to("../b/2.jpg")
    (top / "linked").symlink_to("b/sub")
    os.link(top / "b/10.jpg", top / "b-x/hard.jpg")
    return top


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.usefixtures("tree", "each_reader")
def test_an_archive_reads_like_its_folder(data, name):
    pack(name, data, "photos", "__MACOSX")
    expected = everything(open_local(sources.Folder("photos"), data))
    assert expected[1][:2] == ("a_empty", "b")
    for spec in (sources.Folder(name), sources.Auto(name), sources.Auto(f"{name}/photos")):
        source = open_local(spec, data)
        assert everything(source) == expected
        assert f"{name}/photos" in source.layout


@pytest.mark.parametrize("name", ["deflated.zip", "gnu.tar"])
def test_an_archive_without_a_top_folder(data, tree, name):
    expected = everything(open_local(sources.Folder("photos"), data))
    pack(f"../{name}", tree, ".", command=COMMANDS[name])
    assert everything(open_local(sources.Folder(name), data)) == expected


@pytest.mark.parametrize("method", zips.METHODS)
def test_every_method_of_zipfile_gives_what_zipfile_reads(data, method):
    path = write_zip(data / "a.zip", {"x/1.jpg": os.urandom(999) * 9, "y/1.jpg": b""}, method)
    path.write_bytes(b"a program that unpacks the archive" + path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        expected = list(map(archive.read, archive.namelist()))
    assert column(open_local(sources.Folder("a.zip"), data), "image") == expected


def test_a_path_names_a_folder_inside(data):
    names = [f"set/{part}/{name}/1.jpg" for part in ("train", "val") for name in ("cat", "dog")]
    write_zip(data / "a.zip", [*names, "set/flat/1.jpg", "set/one/cat/1.jpg", "set/e\u0301/1.jpg"])

    def opened(path, **options):
        return open_local(sources.Auto(path, **options), data)

    for path in ("a.zip/val", "a.zip/set/val/"):
        assert column(opened(path), "image") == [name.encode() for name in names[2:]]
    assert column(opened("a.zip/val", classes=["dog", "eel", "cat"]), "label") == [2, 0]
    assert opened("a.zip/one").classes == ("cat",)
    assert opened("a.zip/flat").classes is opened("a.zip/é").classes is None
    with pytest.raises(SourceError, match=r"no folder 'test'.*'train', 'val'"):
        opened("a.zip/test")
    write_zip(data / "a.zip", names)
    assert "look like the splits" in opened("a.zip").warnings[0]


def test_masks_in_the_same_or_another_archive(data):
    touch(data, "set/images/a.jpg", "set/images/b.jpg", "set/masks/a.png")
    pack("gnu.tar", data, "set")
    pack("deflated.zip", data, "set/masks")
    for masks in ("gnu.tar/masks", "deflated.zip"):
        source = open_local(sources.Folder("gnu.tar/images", masks=masks), data)
        rows = source.read(np.arange(2), ["image", "mask"])
        assert rows.columns["mask"][0] == b"set/masks/a.png"
        assert list(rows.errors) == [1]
        assert "b.png': the file is missing" in rows.errors[1]
    with pytest.raises(SourceError, match=r"Only one of .* is in an archive"):
        open_local(sources.Folder("gnu.tar/images", masks="set/masks"), data)


def test_names_from_windows(data):
    with zipfile.ZipFile(data / "a.zip", "w") as archive:
        for name in ("AAAA\\1.jpg", "BBB/1.jpg", "CC/1.jpg"):
            info = zipfile.ZipInfo(name)
            info.create_system = 0
            if name[0] == "C":
                field = struct.pack("<BI", 1, zlib.crc32("狗/1.jpg".encode("gbk")))
                field += "狗/1.jpg".encode()
                info.extra = struct.pack("<HH", 0x7075, len(field)) + field
            archive.writestr(info, "x")
    stored = (data / "a.zip").read_bytes().replace(b"AAAA", "café".encode("cp437"))
    stored = stored.replace(b"BBB", "猫".encode()).replace(b"CC/", "狗/".encode("gbk"))
    (data / "a.zip").write_bytes(stored)
    assert open_local(sources.Folder("a.zip"), data).classes == ("café", "狗", "猫")


def test_no_member_or_link_leads_out_of_the_archive(data):
    touch(data, "secret.jpg")
    links = [("a/out.jpg", "../../secret.jpg"), ("a/root.jpg", str(data / "secret.jpg"))]
    links += [("a/self.jpg", "self.jpg"), ("a/loop", "."), ("gone", "/mnt/gone")]
    write_tar(data / "a.tar", ["/a/1.jpg", "../../b/1.jpg", "a/../b/2.jpg", "./a/1.jpg"], links)
    source = open_local(sources.Folder("a.tar"), data)
    paths = ["a/1.jpg", "a/out.jpg", "a/root.jpg", "a/self.jpg", "b/1.jpg", "b/2.jpg"]
    assert column(source, "path") == paths
    assert column(source, "image")[0] == b"./a/1.jpg"
    assert errors_of(source) == dict.fromkeys([1, 2, 3], "the file is missing")
    assert "['gone'] lead nowhere" in source.warnings[0]
    for path in ("a.tar", "a.tar/a"):
        with pytest.raises(AccessError):
            open_local(sources.Folder(path), data, roots=[data / "other"])


@pytest.mark.usefixtures("each_reader")
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_damaged_member_is_a_bad_sample(data, method):
    contents = {f"a/{number}.jpg": os.urandom(500) for number in range(4)}
    path = write_zip(data / "a.zip", contents, method)
    with zipfile.ZipFile(path) as archive:
        offsets = [info.header_offset for info in archive.infolist()]
    stored = bytearray(path.read_bytes())
    stored[offsets[0] + 200] ^= 1
    stored[offsets[1]] ^= 1
    stored[offsets[2] + 29] = 0xFF  # The length of the extra field.
    path.write_bytes(stored)
    rows = open_local(sources.Folder("a.zip"), data).read(np.arange(4), ["image"])
    assert list(rows.errors) == [0, 1, 2]
    assert "CRC is wrong" in rows.errors[0]
    assert "header is corrupt" in rows.errors[1]
    assert rows.columns["image"][3] == contents["a/3.jpg"]


def patch_directory(path, offset, value):
    """Overwrite a field of the last entry of the central directory."""
    stored = bytearray(path.read_bytes())
    struct.pack_into("<I", stored, stored.rindex(b"PK\1\2") + offset, value)
    path.write_bytes(stored)


@pytest.mark.usefixtures("each_reader")
def test_bombs_and_enormous_members(data):
    def opened(name="a.zip", **limits):
        return open_local(sources.Folder(name), data, limits=DataLimits(**limits))

    path = write_zip(data / "a.zip", {"1.jpg": b"small", "2.jpg": bytes(1 << 20)})
    with pytest.raises(LimitError, match="over 500 times its size"):
        opened(max_record_bytes=1 << 19)
    with pytest.raises(LimitError, match="--max-batch-bytes"):
        errors_of(opened(max_batch_bytes=1 << 19))
    patch_directory(path, 24, 10)  # The size, which now hides how much the member unpacks to.
    assert "does not have the 10 bytes" in errors_of(opened())[1]
    patch_directory(path, 42, 0)  # The offset, so that two members share their data.
    with pytest.raises(SourceError, match="overlap"):
        opened()
    write_tar(data / "a.tar", ["1.jpg", "enormous.jpg"])
    assert list(errors := errors_of(opened("a.tar", max_record_bytes=8))) == [1]
    assert "--max-record-bytes" in errors[1]


def test_links_that_multiply_paths_are_refused(data, monkeypatch):
    monkeypatch.setattr("feedline_loader.sources.archive.tree._SPARE_STEPS", 1000)
    links = [(f"{level}/{side}", f"../{level + 1}") for level in range(30) for side in "ab"]
    write_tar(data / "a.tar", ["30/1.jpg"], links)
    with pytest.raises(LimitError, match="far more paths than members"):
        open_local(sources.Folder("a.tar"), data)


def test_archives_that_cannot_be_read(data):
    touch(data, "a/1.jpg")
    pack("secret.zip", data, "a", command="zip -qr -P word")
    (data / "a/2.jpg").write_bytes(np.random.default_rng(0).bytes(100_000))
    pack("split.zip", data, "a", command="zip -qr -s 64k")
    whole = write_zip(data / "cut.zip", ["a/1.jpg"]).read_bytes()
    (data / "cut.zip").write_bytes(whole[:-30])
    patch_directory(write_zip(data / "deflate64.zip", ["a/1.jpg"]), 8, 9 << 16)
    (data / "page.zip").write_text("<!DOCTYPE html><p>Sign in")
    write_zip(data / "empty.zip", [])
    write_tar(data / "nested.tar", ["set/n01.tar", "set/n02.tar"])
    for name, message in {
        "secret.zip": "are encrypted",
        "split.zip": "If it is split into several files",
        "cut.zip": "is truncated or damaged",
        "deflate64.zip": "compression method 9",
        "page.zip": "not a zip file: it is HTML",
        "empty.zip": "holds no images",
        "nested.tar": "only other files such as 'n01.tar'",
    }.items():
        with pytest.raises(SourceError, match=message):
            open_local(sources.Folder(name), data)


def test_a_truncated_tar_keeps_its_good_images_only_on_request(data):
    write_tar(data / "a.tar", ["a/1.jpg", "b/1.jpg", "b/2.jpg"])
    os.truncate(data / "a.tar", 5 * 512 + 3)
    with pytest.raises(SourceError, match="is truncated"):
        open_local(sources.Folder("a.tar"), data)
    source = open_local(sources.Folder("a.tar"), data, keep_damaged=True)
    assert column(source, "path") == ["a/1.jpg", "b/1.jpg"]
    assert source.damage == source.warnings != []


def test_a_rewritten_archive_is_noticed(data):
    path = write_zip(data / "a.zip", ["a/1.jpg", "b/1.jpg"])
    os.utime(path, (1, 1))
    source = open_local(sources.Folder("a.zip"), data)
    assert source.is_current()
    write_zip(path, ["c/1.jpg", "d/1.jpg"])
    assert not source.is_current()
    with pytest.raises(SourceError, match="has changed"):
        errors_of(source)
    assert open_local(sources.Folder("a.zip"), data).classes == ("c", "d")


def test_a_loader_gets_the_same_batches_and_can_resume_from_the_folder(server, photos, tmp_path):
    def loader(source, **options):
        return Loader(presets.imagenet_train(source, batch_size=8, size=32, **options), server)

    with loader(photos) as folder:
        first = next(batches := iter(folder))
        state, expected = folder.state_dict(), fingerprints(batches)
    for name in ("deflated.zip", "stored.zip", "gzip.tar.gz"):
        pack(tmp_path / name, photos.parent, photos.name, command=COMMANDS[name])
        with loader(tmp_path / name) as archive:
            assert np.array_equal(archive.peek()["label"], first["label"])
            archive.load_state_dict(state)
            assert fingerprints(archive) == expected
    stored = bytearray((tmp_path / "stored.zip").read_bytes())
    stored[stored.index(b"\xff\xd8\xff") + 700] ^= 1
    (tmp_path / "damaged.zip").write_bytes(stored)
    mix = sources.Mix([tmp_path / "damaged.zip", photos])
    with loader(mix, on_error="skip") as mixed, pytest.warns(FeedlineWarning, match="CRC"):
        assert sum(len(batch["label"]) for batch in mixed) == 47
