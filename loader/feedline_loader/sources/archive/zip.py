"""Lists the members of a zip archive, and unpacks them."""

import bz2
import io
import lzma
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from deflate import _deflate
from numpy.typing import NDArray

from feedline_loader.sources.file_kinds import describe_file
from feedline_loader.sources.shards.format import HEAD_BYTES, ShardFormat
from feedline_loader.sources.shards.index import ShardContent
from feedline_loader.storage.buffers import borrow_buffer
from feedline_protocol.errors import SourceError

try:
    from feedline_loader.storage._read import load_libdeflate, unzip_into
except ImportError:
    HAS_EXTENSION = False
else:
    HAS_EXTENSION = load_libdeflate(os.fsencode(_deflate.__file__))

ZIP = ShardFormat(
    name="zip",
    file_name=re.compile(r"\.zip$", re.IGNORECASE),
    has_signature=lambda head: head.startswith((b"PK\x03\x04", b"PK\x05\x06")),
    signature_bytes=4,
    signature="a zip header",
    may_be_compressed=False,
    has_checksums=True,
)

METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
LOCAL_HEADER = struct.Struct("<4s22xHH")
"""The signature, and the lengths of the name and the extra field that precede the data."""
MAX_HEADER_BYTES = LOCAL_HEADER.size + 2 * 0xFFFF

_IS_UTF_8 = 0x800
_UNIX = 3
_UNICODE_PATH = 0x7075
_MAX_LZMA_MEMORY = 1 << 30
_STREAM_ERRORS = (zlib.error, lzma.LZMAError, OSError)  # bz2 raises OSError.


class _ContentFile(io.RawIOBase):
    """A file object for a shard's content. It does not download a shard from its bucket."""

    def __init__(self, content: ShardContent) -> None:
        self._content, self._position = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (position := (0, self._position, self._content.size)[whence] + offset) < 0:
            raise OSError("The position is before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        data = self._content.read(len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextmanager
def open_zip(content: ShardContent) -> Iterator[zipfile.ZipFile]:
    """Raises SourceError if the archive, or a member that is read in the block, is damaged."""
    try:
        with zipfile.ZipFile(io.BufferedReader(_ContentFile(content))) as archive:
            yield archive
    except (
        *(zipfile.BadZipFile, NotImplementedError, UnicodeError),
        *(EOFError, zlib.error, lzma.LZMAError),
    ) as error:
        # The last file of a split archive starts in the middle of a member, with no signature.
        if describe_file(head := content.read(HEAD_BYTES, 0)):
            ZIP.check(content.shard.path, head)
        raise SourceError(
            f"The zip archive {str(content.shard.path)!r} is truncated or damaged ({error}). Copy "
            "it again. If it is split into several files, join them with `zip -s 0`"
        ) from None


def is_encrypted(info: zipfile.ZipInfo) -> bool:
    return bool(info.flag_bits & 1)


def member_name(info: zipfile.ZipInfo) -> bytes:
    """The path in UTF-8, or as it is stored if a Unix system wrote it in another encoding."""
    name = info.orig_filename.encode("utf-8" if info.flag_bits & _IS_UTF_8 else "cp437")
    if unicode_name := _unicode_path(info.extra, name):
        name = unicode_name
    elif info.create_system != _UNIX and name.decode(errors="ignore").encode() != name:
        # The format prescribes code page 437, but many programs write UTF-8 without saying so.
        name = info.orig_filename.encode()
    name = name.partition(b"\0")[0]
    return name if info.create_system == _UNIX else name.replace(b"\\", b"/")


def _unicode_path(extra: bytes, name: bytes) -> bytes | None:
    """The UTF-8 name that 7-Zip and WinRAR add to a name in a local code page."""
    while len(extra) >= 4:
        kind, size = struct.unpack_from("<HH", extra)
        field, extra = extra[4 : 4 + size], extra[4 + size :]
        if kind == _UNICODE_PATH and field[:5] == struct.pack("<BI", 1, zlib.crc32(name)):
            return field[5:]
    return None


def unpack_members(
    spans: Sequence[memoryview | None], entries: NDArray[np.int64], errors: dict[int, str]
) -> list[memoryview | None]:
    """The content of each span, which starts at a local header. Failures are added to `errors`.

    Each row of `entries` is a method, a packed size, a size and a CRC.
    """
    values: list[memoryview | None] = [None] * len(spans)
    if HAS_EXTENSION:
        size = int(entries[entries[:, 0] == zipfile.ZIP_DEFLATED, 2].sum())
        values = unzip_into(borrow_buffer(size), tuple(spans), entries)
    for row in [row for row, value in enumerate(values) if value is None]:
        if (span := spans[row]) is not None:
            if isinstance(result := _unpack(span, *entries[row].tolist()), str):
                errors[row] = f"the file is damaged in the zip archive: {result}"
            else:
                values[row] = result
    return values


def _unpack(span: memoryview, method: int, packed: int, size: int, crc: int) -> memoryview | str:
    if len(span) < LOCAL_HEADER.size or bytes(span[:4]) != b"PK\x03\x04":
        return "its header is corrupt"
    data = span[LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(span)[1:]) :][:packed]
    try:
        data = memoryview(_decompress(data, method, size + 1))
    except _STREAM_ERRORS:
        return "its compressed data is corrupt"
    if len(data) != size:
        return f"it does not have the {size:,} bytes that the archive lists"
    return data if zlib.crc32(data) == crc else "its CRC is wrong"


def _decompress(data: memoryview, method: int, max_bytes: int) -> bytes | memoryview:
    if method == zipfile.ZIP_DEFLATED:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, max_bytes)
    if method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(data, max_bytes)
    if method == zipfile.ZIP_LZMA:
        # An .lzma file has the same five bytes of properties, and then a size, here "unknown".
        stream = b"".join([data[4:9], b"\xff" * 8, data[9:]])
        return lzma.LZMADecompressor(lzma.FORMAT_ALONE, _MAX_LZMA_MEMORY).decompress(
            stream, max_bytes
        )
    return data
