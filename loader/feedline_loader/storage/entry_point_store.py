"""The file that keeps JPEGs' entry points, so that each image is scanned only once.

The file has a 64-byte header that starts with the hash's random seed, then a hash table, then the
records. A bucket of the table has eight slots, each with 24 bits of a JPEG's digest and the 40-bit
offset of its record. A record is a checksum and the entry points. The checksum covers the digest,
so any damage, and any race between the servers that share the file, only causes another scan.
`loader/native/splice/store.c` reads and writes the slots and the records.
"""

import logging
import os
import secrets
import tempfile
import threading
import time
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil

_HEADER_BYTES = _BUCKET_BYTES = 64
_SEED_BYTES = 8
_TABLE_FRACTION = 1 / 256
_MAX_BYTES = 1 << 40
_FULL_FRACTION = 0.99
# Records are never evicted one by one: in a shuffled epoch, that would drop each before its next
# use. Emptying a store that has long been full makes room for a new data set.
_MAX_SECONDS_FULL = 24 * 3600
_MIN_FREE_DISK_BYTES = 1 << 30
# Each look-up there would wait longer than a scan takes.
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "weka", "fuse.")

_log = logging.getLogger(__name__)


class StoreHandle(NamedTuple):
    """What the C code needs to use the file. With no buckets, nothing is loaded or stored."""

    fd: int = -1
    append_fd: int = -1
    seed: int = 0
    buckets: int = 0
    max_bytes: int = 0


class EntryPointStore:
    """The file is opened by the first call of `prepare_to_write`."""

    def __init__(self, cache_dir: Path, max_bytes: int) -> None:
        self.handle = StoreHandle()
        self._folder = cache_dir / "entry-points-1"  # The number is the format version.
        self._max_bytes = min(max_bytes, _MAX_BYTES)
        self._buckets = int(self._max_bytes * _TABLE_FRACTION) // _BUCKET_BYTES
        self._lock = threading.Lock()
        self._has_warned = False

    def prepare_to_write(self) -> StoreHandle:
        if self._buckets and self._lock.acquire(blocking=False):
            try:
                if self.handle.fd < 0:
                    self.handle = self._open()
                self.handle = self._refresh(self.handle)
            except OSError as error:
                self.report(error.errno or 0)
            finally:
                self._lock.release()
        return self.handle

    def report(self, errno: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Cannot keep JPEG entry points in %r (%s), so decoding is slower. Free some space, "
                "choose another --cache-dir, or set --entry-points 0",
                str(self._folder),
                os.strerror(errno),
            )

    def _open(self) -> StoreHandle:
        # The table's size depends on the limit, so each limit has its own file.
        path = self._folder / str(self._max_bytes)
        try:
            if not _is_on_network(self._folder):
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                for other in set(self._folder.iterdir()) - {path}:
                    other.unlink(missing_ok=True)
                return self._open_file(path)
        except OSError as error:
            _log.info("Cannot use %r: %s", str(path), error.strerror)
        _log.info("Entry points are kept in a temporary file, until the server stops")
        with tempfile.NamedTemporaryFile() as file:
            return self._open_file(Path(file.name))

    def _open_file(self, path: Path) -> StoreHandle:
        with ExitStack() as stack:
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, fd)
            append_fd = os.open(path, os.O_WRONLY | os.O_APPEND)
            stack.callback(os.close, append_fd)
            # Reading ahead would only push other data out of the page cache.
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
            weakref.finalize(self, stack.pop_all().close).atexit = False
        return StoreHandle(fd, append_fd)

    def _refresh(self, handle: StoreHandle) -> StoreHandle:
        """Empty the file if it is new, cut short or long full, and pick up its current seed."""
        fd, table_end = handle.fd, _HEADER_BYTES + self._buckets * _BUCKET_BYTES
        status = os.fstat(fd)
        is_full = status.st_size > _FULL_FRACTION * self._max_bytes
        is_expired = is_full and time.time() - status.st_mtime > _MAX_SECONDS_FULL
        if status.st_size < table_end or is_expired:
            os.ftruncate(fd, 0)
            os.pwrite(fd, secrets.token_bytes(_SEED_BYTES), 0)
            os.ftruncate(fd, table_end)
        seed = int.from_bytes(os.pread(fd, _SEED_BYTES, 0), "little")
        disk = os.fstatvfs(fd)
        has_room = disk.f_bavail * disk.f_frsize > _MIN_FREE_DISK_BYTES
        max_bytes = self._max_bytes if has_room else 0
        return handle._replace(seed=seed, buckets=self._buckets, max_bytes=max_bytes)


def _is_on_network(folder: Path) -> bool:
    real = folder.resolve()
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    innermost = next((types[path] for path in (real, *real.parents) if path in types), "")
    return innermost.startswith(_NETWORK_FILE_SYSTEMS)
