"""The members of one zip or tar archive: their cached index, and reading them."""

import os
import posixpath
import stat
import zipfile
from collections.abc import Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline_loader.sources.archive import zip as zips
from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.shards.files import Contents, ShardFiles
from feedline_loader.sources.shards.find import ShardList
from feedline_loader.sources.shards.index import ShardContent, ShardIndex, ShardScan
from feedline_loader.sources.shards.source import checked_damage
from feedline_loader.sources.shards.tar import TAR, TarListing
from feedline_protocol.errors import LimitError, SourceError
from feedline_protocol.keyed import Ids

INDEX_VERSION = 1
MISSING = -1
"""The member number of a file that is not in the archive."""

_MAX_COMPRESSION_RATIO = 500
_MAX_LINK_BYTES = 4096
_MAX_SIZE = 1 << 48
"""Claimed sizes are cut to this, so that their sums fit in 64 bits."""


class Kind(IntEnum):
    """Stored in place of a zip compression method. A file in a tar archive has the method 0."""

    FOLDER = -1
    SYMLINK = -2
    ENCRYPTED = -3
    SPARSE = -4


class _Member(NamedTuple):
    name: bytes
    link: bytes = b""
    method: int = 0
    packed_size: int = 0
    size: int = 0
    crc: int = 0
    offset: int = 0
    length: int = 0
    """With `offset`, the bytes to read. In a zip archive they include the local header."""


_NUMBER_FIELDS = _Member._fields[2:]
_METHOD, _SIZE, _OFFSET, _LENGTH = map(_NUMBER_FIELDS.index, ("method", "size", "offset", "length"))


class Archive:
    """Raises SourceError if the archive is damaged, and LimitError if it is a zip bomb."""

    def __init__(self, path: Path, context: SourceContext) -> None:
        self.title, self._limits = f"The archive {str(path)!r}", context.limits
        self._is_zip = not TAR.matches(path, context.roots)
        self.index = ShardIndex(
            ShardList(str(path), zips.ZIP if self._is_zip else TAR, context),
            f"members {INDEX_VERSION}",
            _scan_zip if self._is_zip else _scan_tar,
        )
        self.damage = checked_damage(self.index)
        self._numbers = self.index.arrays["numbers"].reshape(-1, len(_NUMBER_FIELDS))
        self._files = ShardFiles(self.index)

    def entries(self) -> Iterator[tuple[str, str, int]]:
        """Each member's path, its target if it is a symlink, and its method or `Kind`."""
        texts = os.fsdecode(self.index.arrays["names"].tobytes()).split("\0")
        return zip(texts[:-1:2], texts[1::2], self._numbers[:, _METHOD].tolist(), strict=True)

    def sizes(self, members: Ids) -> Ids:
        """The unpacked sizes, with -1 for a missing file."""
        return np.where(members == MISSING, -1, self._numbers[members, _SIZE])

    def check_readable(self, members: Ids) -> None:
        """Refuse the archive now, rather than report each of these members as a bad sample."""
        members = np.unique(members[members != MISSING])
        for method in np.setdiff1d(self._numbers[members, _METHOD], zips.METHODS).tolist():
            problem = {
                Kind.ENCRYPTED: "are encrypted",
                Kind.SPARSE: "are stored as sparse files",
            }.get(method, f"use compression method {method}, which Feedline does not read")
            raise SourceError(
                f"{self.title} has images that {problem}. Unpack it, and read the folder or "
                "archive it again with `zip -r` or `tar -c`"
            )
        limit, size = self._limits.max_record_bytes, self.sizes(members).sum(dtype=float)
        if self._is_zip and size > max(limit, _MAX_COMPRESSION_RATIO * self.index.shards[0].size):
            raise LimitError(
                f"{self.title} unpacks to over {_MAX_COMPRESSION_RATIO} times its size, and to "
                f"more than the server's --max-record-bytes of {limit:,}. If you trust the file, "
                "unpack it yourself or raise the limit"
            )

    def read(self, members: Ids) -> Contents:
        numbers, limit, errors = self._numbers[members], self._limits.max_record_bytes, {}
        sizes = numbers[:, 1:3].max(axis=1)
        for row in np.flatnonzero((members == MISSING) | (sizes > limit)).tolist():
            numbers[row] = 0
            errors[row] = (
                "the file is missing"
                if members[row] == MISSING
                else f"the file has {sizes[row]:,} bytes, above the server's --max-record-bytes "
                f"of {limit:,}"
            )
        self._limits.check_batch(len(members), int(numbers[:, _SIZE].sum()))
        shards = np.zeros_like(members)
        read = self._files.read(shards, numbers[:, _OFFSET], numbers[:, _LENGTH])
        if self._is_zip:
            entries = np.ascontiguousarray(numbers[:, :_OFFSET])
            read = read._replace(values=zips.unpack_members(read.values, entries, read.errors))
        return read._replace(errors=read.errors | errors)

    def close(self) -> None:
        self._files.close()


def _scan_zip(content: ShardContent) -> ShardScan:
    with zips.open_zip(content) as archive:
        return _to_scan(_zip_members(archive, content))


def _zip_members(archive: zipfile.ZipFile, content: ShardContent) -> Iterator[_Member]:
    """Uses only the central directory, so an archive in a bucket takes a few requests."""
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    ends = [*(info.header_offset for info in infos[1:]), archive.start_dir]
    for info, end in zip(infos, ends, strict=False):
        name, offset, packed = zips.member_name(info), info.header_offset, info.compress_size
        if not 0 <= offset <= end - packed - zips.LOCAL_HEADER.size or end > content.size:
            raise zipfile.BadZipFile("its members overlap, as in a zip bomb")
        content.report(offset)
        method = Kind.ENCRYPTED if zips.is_encrypted(info) else info.compress_type
        if name.endswith(b"/"):
            yield _Member(name, method=Kind.FOLDER)
        elif stat.S_ISLNK(info.external_attr >> 16) and method in zips.METHODS[:2]:
            with archive.open(info) as link:
                yield _Member(name, link.read(_MAX_LINK_BYTES), Kind.SYMLINK)
        else:
            length = min(end - offset, packed + zips.MAX_HEADER_BYTES)
            size = min(info.file_size, _MAX_SIZE)
            yield _Member(name, b"", method, packed, size, info.CRC, offset, length)


def _scan_tar(content: ShardContent) -> ShardScan:
    fd, end = content.fd, content.size  # An unpacked copy has a checksum after the content.
    listing = TarListing(lambda size, at: os.pread(fd, min(size, max(end - at, 0)), at), end, True)
    members: dict[bytes, _Member] = {}
    for found in listing:
        content.report(found.offset)
        name, size = _normalize(found.name), found.size
        if found.kind == "hardlink":
            dangling = _Member(name, b"", Kind.SYMLINK)
            members[name] = members.get(_normalize(found.link), dangling)._replace(name=name)
        else:
            method = 0 if found.kind == "file" else Kind[found.kind.upper()]
            members[name] = _Member(name, found.link, method, size, size, 0, found.offset, size)
    return _to_scan(members.values())._replace(damage=listing.damage, good_bytes=listing.good_bytes)


def _normalize(name: bytes) -> bytes:
    """Drops a leading "/" or "../", as tar and unzip do, so every path is inside the archive."""
    return posixpath.normpath(b"/" + name.partition(b"\0")[0]).lstrip(b"/")


def _to_scan(members: Iterable[_Member]) -> ShardScan:
    names = bytearray()

    def numbers() -> Iterator[int]:
        for member in members:
            names.extend(b"%s\0%s\0" % (_normalize(member.name), member.link.partition(b"\0")[0]))
            yield from member[2:]

    table = np.fromiter(numbers(), np.int64)
    count = len(table) // len(_NUMBER_FIELDS)
    return ShardScan(count, {"numbers": table, "names": np.frombuffer(names, np.uint8)})
