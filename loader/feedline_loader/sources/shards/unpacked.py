"""The unpacked copies of compressed shards, which are needed for random access.

A copy has the shard's content, one byte that says whether the compressed stream was complete, and
a checksum. It may be damaged or deleted at any time, and is then unpacked again.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

import xxhash

from feedline_loader.open_files import OpenFile
from feedline_loader.sources.shards.compression import BrokenStreamError, unpack
from feedline_loader.sources.shards.find import Shard, ShardList, raise_if_changed, read_error
from feedline_loader.storage.cache_files import atomic_write, build_lock, temporary_file
from feedline_protocol.errors import LimitError, SourceError

MARK_INTERVAL_SECONDS = 60
"""How often a reader marks its copies as used, so that other processes do not evict them."""

# The number is the format version. All formats use this folder, so that one limit covers them.
_FOLDER = "unpacked-tfrecord-2"
_MAX_COMPRESSION_RATIO = 500
_CHECKSUM_BYTES = 8
_CHUNK_BYTES = 1 << 20
_IDLE_AFTER_SECONDS = 10 * MARK_INTERVAL_SECONDS
_MAX_IDLE_SECONDS = 7 * 86400
_MAX_IDLE_SHARE_OF_DISK = 0.1

_open_copies: weakref.WeakValueDictionary[int, "UnpackedCopy"] = weakref.WeakValueDictionary()


class UnpackedCopy:
    """One shard's copy: in the cache folder, or else in a temporary file. Thread-safe."""

    def __init__(self, shard: Shard, shards: ShardList) -> None:
        self._shard, self._format, self._context = shard, shards.format, shards.context
        name = hashlib.sha256(os.fsencode(shard.path)).hexdigest()[:32]
        self.path = self._context.cache_dir / _FOLDER / name / "-".join(map(str, shard.version))
        self._temporary: OpenFile | None = None
        self._is_verified = False
        _open_copies[id(self)] = self

    def exists(self) -> bool:
        return self._temporary is not None or os.path.exists(self.path)

    def open(self, *, verify: bool) -> OpenFile:
        """With `verify`, the whole copy is verified the first time that it is opened."""
        if verify and not self._is_verified:
            return self.open_verified()
        return self._open_existing() or self.open_verified()

    def open_verified(
        self, shard_fd: int | None = None, progress: Callable[[int], None] = lambda offset: None
    ) -> OpenFile:
        """Verify the whole copy, and unpack it again if needed.

        Pass `shard_fd` if the compressed shard is already open.
        """
        with build_lock(self.path, self._context.progress):
            if (file := self._open_existing()) and self._is_intact(file):
                self._is_verified = True
                return file
            if shard_fd is not None:
                return self._create(partial(self._write, shard_fd, progress))
            raise_if_changed(self._shard, self._context.roots)
            try:
                shard = OpenFile(self._context.roots.open(self._shard.path))
            except OSError as error:
                raise read_error(self._shard.path, error) from error
            return self._create(partial(self._write, shard.fd, progress))

    def mark_used(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path)

    def delete_other_versions(self) -> None:
        with contextlib.suppress(OSError):
            for other in self.path.parent.iterdir():
                if not other.name.startswith(self.path.name):
                    other.unlink()

    def close(self) -> None:
        self._temporary = None
        _open_copies.pop(id(self), None)

    def _open_existing(self) -> OpenFile | None:
        with contextlib.suppress(OSError):
            return self._temporary or OpenFile(os.open(self.path, os.O_RDONLY))
        return None

    def _new_checksum(self) -> xxhash.xxh3_64:
        """A checksum that includes the copy's name, so another shard's copy fails the check."""
        return xxhash.xxh3_64("/".join(self.path.parts[-2:]).encode())

    def _is_intact(self, file: OpenFile) -> bool:
        checksum = self._new_checksum()
        try:
            end = os.fstat(file.fd).st_size - _CHECKSUM_BYTES
            for start in range(0, end, _CHUNK_BYTES):
                checksum.update(os.pread(file.fd, min(_CHUNK_BYTES, end - start), start))
            return os.pread(file.fd, _CHECKSUM_BYTES, end) == checksum.digest()
        except OSError:
            return False

    def _write(self, shard_fd: int, progress: Callable[[int], None], out: IO[bytes]) -> None:
        checksum = self._new_checksum()

        def write(data: bytes) -> None:
            checksum.update(data)
            out.write(data)

        def write_pieces() -> Iterator[bytes]:
            for data, packed_bytes in unpack(shard_fd):
                progress(packed_bytes)
                write(data)
                self._check_ratio(out.tell(), packed_bytes)
                yield data

        try:
            for name, size in self._format.member_sizes(pieces := write_pieces()):
                self._check_member(name, size)
            for _ in pieces:  # Write what `member_sizes` did not need.
                pass
        except BrokenStreamError:
            write(b"\0")
        else:
            write(b"\1")
        out.write(checksum.digest())

    def _check_member(self, name: bytes, size: int) -> None:
        if size > (limit := self._context.limits.max_record_bytes):
            raise LimitError(
                f"The member {os.fsdecode(name)!r} of {str(self._shard.path)!r} unpacks to "
                f"{size:,} bytes, above the server's --max-record-bytes of {limit:,}. If you trust "
                "the file, unpack it yourself or raise the limit"
            )

    def _check_ratio(self, unpacked_bytes: int, packed_bytes: int) -> None:
        """Stop a decompression bomb before it fills the disk."""
        limit = self._context.limits.max_record_bytes
        if unpacked_bytes > max(limit, _MAX_COMPRESSION_RATIO * packed_bytes):
            raise LimitError(
                f"{str(self._shard.path)!r} unpacks to over {_MAX_COMPRESSION_RATIO} times its "
                f"size, and to more than the server's --max-record-bytes of {limit:,}. If you "
                "trust the file, unpack it yourself or raise the limit"
            )

    def _create(self, write: Callable[[IO[bytes]], None]) -> OpenFile:
        cache_dir = self._context.cache_dir
        while True:
            try:
                with atomic_write(self.path) as out:
                    write(out)
                self._temporary = None
                return OpenFile(os.open(self.path, os.O_RDONLY))
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not (is_full and evict_copies(cache_dir, needs_space=True)):
                    problem = f"{str(cache_dir)!r} ({error.strerror})"
                    break
        fix = "Compressed shards need a writable --cache-dir with space for their unpacked size"
        try:
            file = OpenFile(temporary_file(write))
            if not file.may_stay_open():
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        except OSError as error:
            raise SourceError(
                f"Cannot unpack {str(self._shard.path)!r} into {problem}, nor into a temporary "
                f"file ({error.strerror}). {fix}"
            ) from error
        self._context.warn(f"Cannot unpack into {problem}, so temporary files are used. {fix}")
        self._temporary = file
        return file


def content_of(copy: OpenFile) -> tuple[int, bool]:
    """The size of a verified copy's content, and whether its compressed stream was complete."""
    size = os.fstat(copy.fd).st_size - _CHECKSUM_BYTES - 1
    return size, os.pread(copy.fd, 1, size) == b"\1"


def evict_copies(cache_dir: Path, *, needs_space: bool = False) -> bool:
    """Delete idle copies that are old or take too much space. Returns whether any was deleted.

    With `needs_space`, delete every idle copy.
    """
    in_use = {copy.path.parent for ref in _open_copies.valuerefs() if (copy := ref())}
    has_deleted = False
    with contextlib.suppress(OSError):
        room = 0 if needs_space else shutil.disk_usage(cache_dir).total * _MAX_IDLE_SHARE_OF_DISK
        folders = set(cache_dir.glob("unpacked-tfrecord-*/*/")) - in_use
        for idle_seconds, size, folder in sorted(filter(None, map(_usage, folders))):
            # A folder of another format version may be in use by a release that does not call
            # `mark_used`, so it is deleted only after _MAX_IDLE_SECONDS.
            is_idle = idle_seconds > _IDLE_AFTER_SECONDS and folder.parent.name == _FOLDER
            room -= size if is_idle else 0
            if (is_idle and room < 0) or idle_seconds > _MAX_IDLE_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)
                has_deleted |= not folder.exists()
    return has_deleted


def _usage(folder: Path) -> tuple[float, int, Path] | None:
    """The seconds since a shard's folder was last used, its size, and the folder."""
    try:
        files = [path.stat() for path in folder.iterdir()]
    except OSError:
        return None
    last_used = max((max(file.st_mtime, file.st_atime) for file in files), default=time.time())
    return time.time() - last_used, sum(file.st_size for file in files), folder
