"""Lists the files in a tar archive: ustar, GNU, PAX or V7.

`tarfile` takes about ten times as long for each member, and stops silently at a corrupt header.
"""

import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from feedline_loader.sources.shards.format import ShardFormat
from feedline_loader.sources.shards.index import Damage

BLOCK_BYTES = 512

_FILE_TYPES, _TYPES_WITHOUT_DATA = b"0\x007", b"123456"
_HARD_LINK, _SYMLINK, _FOLDER, _GNU_SPARSE = b"125S"
_GNU_EXTENSIONS = {ord("L"): b"path", ord("K"): b"linkpath"}
_PAX_TYPES = b"xX"
_MAX_EXTENSION_BYTES = 1 << 20
_ADLER_MODULUS = 65521
_SPACES_SUM = 8 * ord(" ")


class Member(NamedTuple):
    name: bytes
    """As it is stored, so it may start with "./" or "/", or contain ".."."""
    offset: int
    """Where the content starts."""
    size: int
    start: int
    """Where the member's first header starts."""
    kind: str = "file"
    """Or "hardlink", "symlink" or "folder", which have no content. A "sparse" file is stored
    without its holes, so it cannot be read in place."""
    link: bytes = b""
    """A link's target. A hard link's target is the name of an earlier member."""


class TarListing:
    """Iterates over the files and links in an archive, up to its end or the first damage.

    `read(size, offset)` returns bytes of the archive. After the iteration, `damage` says why it
    stopped, and `good_bytes` where. With `folders`, the folders are listed too.
    """

    def __init__(self, read: Callable[[int, int], bytes], size: int, folders: bool = False) -> None:
        self._read, self._size, self._lists_folders = read, size, folders
        self.damage, self.good_bytes = Damage.NONE, 0
        self.cut_member: bytes | None = None
        """The name of the member in whose content the archive ends."""

    def __iter__(self) -> Iterator[Member]:
        try:
            yield from self._members()
        except EOFError:
            self.damage = Damage.TRUNCATED
        except ValueError:
            self.damage = Damage.CORRUPT_HEADER

    def _members(self) -> Iterator[Member]:
        read, start, offset = self._read, 0, 0
        extended: dict[bytes, bytes] = {}
        while len(header := read(BLOCK_BYTES, offset)) == BLOCK_BYTES:
            if not is_header(header):
                if any(header) or extended:
                    raise ValueError
                self._check_end(offset)
                return
            offset += BLOCK_BYTES
            kind, size, name = header[156], _number(header[124:136]), _text(header[:100])
            if header[345] and header[257:263] == b"ustar\0":
                name = _text(header[345:500]) + b"/" + name
            if kind in _PAX_TYPES or kind in _GNU_EXTENSIONS:
                extended |= self._extension(kind, offset, size)
                offset += size + -size % BLOCK_BYTES
                continue
            if extended:
                name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or name
                size = int(extended.get(b"size") or size)
            if kind == _GNU_SPARSE:
                offset = self._skip_sparse_map(header, offset)
            elif kind in _TYPES_WITHOUT_DATA:
                size = 0
            if size < 0:
                raise ValueError
            if offset + size > self._size:
                self.cut_member = name
                raise EOFError
            if kind == _GNU_SPARSE or (extended and _is_sparse(extended)):
                yield Member(name, offset, size, start, "sparse")
            elif kind in _FILE_TYPES and not name.endswith(b"/"):
                yield Member(name, offset, size, start)
            elif kind in (_HARD_LINK, _SYMLINK):
                link = extended.get(b"linkpath") or _text(header[157:257])
                link_kind = "symlink" if kind == _SYMLINK else "hardlink"
                yield Member(name, offset, 0, start, link_kind, link)
            elif self._lists_folders and (kind == _FOLDER or kind in _FILE_TYPES):
                yield Member(name, offset, 0, start, "folder")
            self.good_bytes = start = offset = offset + size + -size % BLOCK_BYTES
            extended = {}
        # Every writer ends an archive with zeros, so a file without them was not finished.
        raise EOFError

    def _extension(self, kind: int, offset: int, size: int) -> dict[bytes, bytes]:
        """The attributes that an extended header gives to the next member."""
        if not 0 <= size <= _MAX_EXTENSION_BYTES:
            raise ValueError
        if len(data := self._read(size, offset)) < size:
            raise EOFError
        if kind in _GNU_EXTENSIONS:
            return {_GNU_EXTENSIONS[kind]: _text(data)}
        attributes, start = {}, 0
        while start < size and data[start]:  # Each record is "LENGTH KEY=VALUE\n".
            space = data.index(b" ", start)
            end = start + int(data[start:space])
            if not space < end <= size:
                raise ValueError
            key, _, value = data[space + 1 : end - 1].partition(b"=")
            attributes[key], start = value, end
        return attributes

    def _skip_sparse_map(self, header: bytes, offset: int) -> int:
        has_more = header[482]
        while has_more:
            if len(block := self._read(BLOCK_BYTES, offset)) < BLOCK_BYTES:
                raise EOFError
            has_more, offset = block[504], offset + BLOCK_BYTES
        return offset

    def _check_end(self, offset: int) -> None:
        """Zeros end an archive, so members after them would be lost without a report.

        They are there if archives were joined with `cat`, or if a download left a hole.
        """
        for start in range(offset, self._size, _MAX_EXTENSION_BYTES):
            if not (data := self._read(_MAX_EXTENSION_BYTES, start)):
                return
            if data.count(0) < len(data):
                self.damage = Damage.DATA_AFTER_END
                return


def member_name(headers: bytes) -> bytes:
    """The name in the bytes from a member's `start` to its `offset`, or b"" if they are corrupt."""
    listing = TarListing(lambda size, offset: headers[offset : offset + size], sys.maxsize)
    return next((member.name for member in listing), b"")


def _member_sizes(pieces: Iterator[bytes]) -> Iterator[tuple[bytes, int]]:
    data, start = b"", 0

    def read(size: int, offset: int) -> bytes:
        """A listing never reads backwards, so everything before `offset` is dropped."""
        nonlocal data, start
        while start + len(data) < offset + size and (piece := next(pieces, None)) is not None:
            dropped = min(offset - start, len(data))
            data, start = data[dropped:] + piece, start + dropped
        return data[offset - start : offset - start + size]

    return ((member.name, member.size) for member in TarListing(read, sys.maxsize))


def is_header(block: bytes) -> bool:
    """Whether the bytes start with a tar header whose checksum is right."""
    field = block[148:156]
    try:
        stored = int(field.strip(b" \0"), 8)
    except ValueError:
        return False
    # The checksum is the sum of the header's bytes, with its own field counted as spaces. The low
    # half of Adler-32 is one more than the same sum, and is much faster than `sum`.
    total = (zlib.adler32(block[:BLOCK_BYTES]) & 0xFFFF) - 1 - sum(field) + _SPACES_SUM
    return (total - stored) % _ADLER_MODULUS == 0 and len(block) >= BLOCK_BYTES


def _is_sparse(extended: dict[bytes, bytes]) -> bool:
    return b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU tar stores sizes from 8 GiB in base 256.
        return int.from_bytes(field[1:], "big")
    return int(field.strip(b" \0") or b"0", 8)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _may_be_empty(head: bytes) -> bool:
    """True for an archive with no members, and for one that ends inside its first header."""
    return not any(head[:BLOCK_BYTES]) or (len(head) < BLOCK_BYTES and head[99:100] == b"\0")


TAR = ShardFormat(
    name="tar",
    file_name=re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)$", re.IGNORECASE),
    has_signature=is_header,
    signature_bytes=BLOCK_BYTES,
    signature="a tar header",
    may_be_empty=_may_be_empty,
    member_sizes=_member_sizes,
)
