"""GZIP and ZLIB shards are unpacked once, since a compressed stream has no random access."""

import fcntl
import hashlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from feedline_loader.sources.tfrecord.framing import HEADER, starts_with_header

HEAD_BYTES = 4096
"""Enough of a file's start to tell what it is."""

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_CHUNK_BYTES = 1 << 16
_FOLDER = "unpacked-tfrecord-1"


def unpacked_head(head: bytes) -> bytes | None:
    """How a compressed file's content starts, or None for a file that is not compressed."""
    if len(head) < 2 or starts_with_header(head):
        return None
    try:
        return zlib.decompressobj(_GZIP_OR_ZLIB).decompress(head, HEADER.size)
    except zlib.error:
        return None


def unpacked_path(cache_dir: Path, shard: Path, stamp: tuple[int, ...]) -> Path:
    name = hashlib.sha256(os.fsencode(shard)).hexdigest()[:32]
    return cache_dir / _FOLDER / name / "-".join(map(str, stamp))


def unpack(handle: int, target: Path, progress: Callable[[int], None]) -> bool:
    """Leave all that can be unpacked at `target`, and say whether that was the whole stream."""
    for folder in (target.parent.parent, target.parent):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    broken_mark, partial = target.with_suffix(".broken"), target.with_suffix(".partial")
    with target.parent.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            for outdated in target.parent.iterdir():
                outdated.unlink()
            try:
                with partial.open("wb") as out:
                    if not _inflate(handle, out, progress):
                        broken_mark.touch()
                    out.flush()
                    os.fsync(out.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
        return not broken_mark.exists()


def _inflate(handle: int, out: BinaryIO, progress: Callable[[int], None]) -> bool:
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    offset = 0
    while data := os.pread(handle, _CHUNK_BYTES, offset):
        offset += len(data)
        progress(offset)
        # Another stream may follow, as after `cat`, and zeros may pad the last one.
        while data := data.lstrip(b"\0") if stream.eof else data:
            if stream.eof:
                stream = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                out.write(stream.decompress(data))
            except zlib.error:
                return False
            data = stream.unused_data
    return stream.eof
