import io
import os
import subprocess
import tarfile

import pytest

from feedline_loader.sources.shards.index import Damage
from feedline_loader.sources.shards.tar import TarListing, member_name
from support.tars import tar_bytes

THREE = tar_bytes({"a": "1", "b": bytes(range(256)) * 4, "c": "3"}, tarfile.GNU_FORMAT)


def listed(data):
    listing = TarListing(lambda size, offset: data[offset : offset + size], len(data))
    return list(listing), listing


def gnu_tar(folder, *options):
    return subprocess.check_output(["tar", "-c", "--sort=name", *options, "."], cwd=folder)


@pytest.mark.parametrize("tar_format", ["gnu", "oldgnu", "posix", "ustar", "v7"])
def test_members_are_those_that_tarfile_finds(data, tar_format):
    folder = data / ("short" if tar_format == "v7" else f"{'x' * 70}/{'ü' * 30}")
    folder.mkdir(parents=True)
    for size in (0, 1, 512, 513):
        (folder / os.fsdecode(b"\xff%d" % size)).write_bytes(b"x" * size)
    (data / "a").write_text("linked")
    (data / "b").hardlink_to(data / "a")
    (data / "c").symlink_to("a")
    archive = gnu_tar(data, f"--format={tar_format}")
    members, listing = listed(archive)
    with tarfile.open(fileobj=io.BytesIO(archive)) as reference:
        expected = [
            (os.fsencode(m.name), m.offset_data, m.size, os.fsencode(m.linkname))
            for m in reference
            if not m.isdir()
        ]
    assert [(m.name, m.offset, m.size, m.link) for m in members] == expected
    assert [m.kind for m in members] == ["file", "hardlink", "symlink", *["file"] * 4]
    assert [member_name(archive[m.start : m.offset]) for m in members] == [m.name for m in members]
    assert listing.damage is Damage.NONE


@pytest.mark.parametrize("tar_format", ["gnu", "posix"])
def test_members_after_a_sparse_file_are_found(data, tar_format):
    with (data / "a").open("wb") as file:
        for number in range(30):
            file.seek(number << 16)
            file.write(b"x")
    (data / "b").write_text("after")
    archive = gnu_tar(data, "--sparse", f"--format={tar_format}")
    (sparse, after), _ = listed(archive)
    assert (sparse.name, sparse.kind) == (b"./a", "sparse")
    assert archive[after.offset :][: after.size] == b"after"


@pytest.mark.parametrize(
    ("archive", "names", "damage", "good_bytes"),
    [
        (THREE[:1100], "a", Damage.TRUNCATED, 1024),
        (THREE[:2000], "a", Damage.TRUNCATED, 1024),
        (THREE[:2560], "ab", Damage.TRUNCATED, 2560),
        (THREE[:1024] + b"z" + THREE[1025:], "a", Damage.CORRUPT_HEADER, 1024),
        (THREE[:1024] + bytes(1536) + THREE[2560:], "a", Damage.DATA_AFTER_END, 1024),
        (THREE + THREE, "abc", Damage.DATA_AFTER_END, 3584),
    ],
    ids=["in a header", "in a member", "between members", "checksum", "hole", "joined"],
)
def test_damage_is_found_with_its_offset(archive, names, damage, good_bytes):
    members, listing = listed(archive)
    assert b"".join(member.name for member in members) == names.encode()
    assert (listing.damage, listing.good_bytes) == (damage, good_bytes)


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        (tarfile.REGTYPE, Damage.TRUNCATED),
        (tarfile.GNUTYPE_LONGNAME, Damage.CORRUPT_HEADER),
        (tarfile.XHDTYPE, Damage.CORRUPT_HEADER),
    ],
)
def test_a_header_that_claims_a_terabyte_is_damage(kind, damage):
    info = tarfile.TarInfo("a")
    info.size, info.type = 1 << 40, kind
    members, listing = listed(info.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    assert (members, listing.damage) == ([], damage)
