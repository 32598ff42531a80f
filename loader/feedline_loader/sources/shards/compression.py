"""Detects and unpacks shards that are compressed with gzip, zlib, bzip2 or xz."""

import bz2
import lzma
import os
import zlib
from collections.abc import Iterator
from typing import Any

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_CHUNK_BYTES = 1 << 16
_MAX_OUTPUT_BYTES = 1 << 20
_STREAM_ERRORS = (zlib.error, lzma.LZMAError, OSError)  # bz2 raises OSError.


class BrokenStreamError(Exception):
    """The compressed stream is truncated or corrupt."""


def unpack_head(head: bytes, size: int) -> bytes | None:
    """Up to `size` bytes of a compressed file's content, or None if it is not compressed."""
    if len(head) < 2:
        return None
    try:
        return bytes(_new_stream(head).decompress(head, size))
    except _STREAM_ERRORS:
        return None


def unpack(fd: int) -> Iterator[tuple[bytes, int]]:
    """The content in pieces, each with the number of compressed bytes that have been read."""
    head, offset = os.pread(fd, 16, 0), 0
    stream = _new_stream(head)
    while data := os.pread(fd, _CHUNK_BYTES, offset):
        offset += len(data)
        # Concatenated files have several streams, and the last stream may be padded with zeros.
        while data := data.lstrip(b"\0") if stream.eof else data:
            if stream.eof:
                stream = _new_stream(head)
            for piece in _decompress(stream, data):
                yield piece, offset
            data = stream.unused_data
    if not stream.eof:
        raise BrokenStreamError


def _new_stream(head: bytes) -> Any:
    if head.startswith(b"BZh"):
        return bz2.BZ2Decompressor()
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMADecompressor()
    return zlib.decompressobj(_GZIP_OR_ZLIB)


def _decompress(stream: Any, data: bytes) -> Iterator[bytes]:
    try:
        if not isinstance(stream, bz2.BZ2Decompressor | lzma.LZMADecompressor):
            yield stream.decompress(data)
            return
        # Unlike zlib, these can turn one chunk into many gigabytes.
        yield stream.decompress(data, _MAX_OUTPUT_BYTES)
        while not (stream.eof or stream.needs_input):
            yield stream.decompress(b"", _MAX_OUTPUT_BYTES)
    except _STREAM_ERRORS as error:
        raise BrokenStreamError from error
