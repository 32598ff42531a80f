"""A size-limited disk cache of fetched objects.

A full cache refuses new entries unless it has some that are no longer in use. Evicting the least
recently used entries would discard those that a shuffled epoch is about to read.

Each file has a checksum, the object's version, a newline, and the data. The checksum also covers
the entry's key. The file's modification time is the time of its last use.
"""

import contextlib
import hashlib
import logging
import os
import tempfile
import threading
import time
from pathlib import Path

from crc32c import crc32c

_BLOCK_BYTES = 4096
_LOCK_TIMEOUT_SECONDS = 0.5

_log = logging.getLogger(__name__)


class DiskCache:
    """Threads and processes may share the folder. A disk failure only causes cache misses."""

    def __init__(self, cache_dir: Path, max_bytes: int) -> None:
        self._folder = cache_dir / "objects-1"  # The number is the format version.
        self._max_bytes = max_bytes
        self._chunk_bytes = max_bytes // 10  # Eviction frees one chunk of this size at a time.
        self._free_bytes = 0
        self._is_full = False
        self._evictable_before_ns = time.time_ns()
        self._epochs = _EpochDetector()
        self._lock = threading.Lock()
        self._has_warned = False

    def get(self, key: str) -> tuple[str, bytes] | None:
        """The version and the data, or None on a miss."""
        path = self._path(key)
        try:
            with open(path, "rb", buffering=0) as file:
                content = file.read()
            _mark_used(path)
        except OSError:
            return None
        if len(content) <= 4 or content[:4] != _checksum(key, content[4:]):
            return None
        end = content.index(b"\n", 4)
        return content[4:end].decode(), content[end + 1 :]

    def put(self, key: str, version: str, data: bytes) -> None:
        content = f"{version}\n".encode() + data
        size = _size_on_disk(4 + len(content))
        # Write under the lock, so that eviction sees every file that has been counted. If the lock
        # is not free in time, skip the write, so that a stalled disk does not block every thread.
        if size > self._chunk_bytes or not self._lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
            return
        try:
            if not self._make_room(key, size):
                Path(self._path(key)).unlink(missing_ok=True)  # It is outdated or damaged.
                return
            fd, partial = tempfile.mkstemp(dir=self._folder)
            try:
                with open(fd, "wb") as file:
                    file.write(_checksum(key, content) + content)
                _mark_used(partial)
                os.replace(partial, self._path(key))
            except OSError:
                os.unlink(partial)
                raise
            self._free_bytes -= size
        except OSError as error:
            if isinstance(error, FileNotFoundError):
                # The next eviction recreates the folder.
                self._free_bytes, self._is_full = 0, False
            if not self._has_warned:
                self._has_warned = True
                _log.warning("Cannot add to the disk cache, so data is fetched again: %s", error)
        finally:
            self._lock.release()

    def _path(self, key: str) -> str:
        return f"{self._folder}/{hashlib.sha256(key.encode()).hexdigest()[:32]}"

    def _make_room(self, key: str, size: int) -> bool:
        if size <= self._free_bytes:
            return True
        if self._is_full:
            if (since_ns := self._epochs.record_miss(key)) is None:
                return False
            self._evictable_before_ns, self._epochs = since_ns, _EpochDetector()
        self._evict()
        self._is_full = size > self._free_bytes
        return not self._is_full

    def _evict(self) -> None:
        """Delete the oldest unused files until a tenth of `max_bytes` is free, if there are any.

        Scans the folder, so that other processes' files are counted too.
        """
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    status = entry.stat()
                    files.append((status.st_mtime_ns, _size_on_disk(status.st_size), entry.path))
        free = self._max_bytes - sum(size for _, size, _ in files)
        for used_ns, size, path in sorted(files):
            if free >= (self._chunk_bytes if used_ns < self._evictable_before_ns else 0):
                break
            Path(path).unlink(missing_ok=True)
            free += size
        self._free_bytes = min(free, self._chunk_bytes)


class _EpochDetector:
    """Tells from a sample of the missed keys when a whole epoch has passed.

    An epoch reads a key once, so a whole epoch lies between the key's first and third miss. The
    three must be spread out, because two jobs with the same seed miss each key in quick succession.
    """

    def __init__(self) -> None:
        self._sampled: dict[str, tuple[int, list[int]]] = {}
        """For each key, the time of its first miss, and the value of `_misses` at every miss."""
        self._misses = self._next_sampled = 0

    def record_miss(self, key: str) -> int | None:
        """A time in nanoseconds since which a whole epoch has passed, if one is known."""
        self._misses += 1
        if key in self._sampled:
            first_ns, counts = self._sampled[key]
            margin = (self._misses - counts[0]) / 4
            if any(counts[0] + margin < count < self._misses - margin for count in counts):
                return first_ns
            counts.append(self._misses)
        elif self._misses >= self._next_sampled:
            self._sampled[key] = time.time_ns(), [self._misses]
            # Growing gaps keep the sample at a few hundred keys, however large the data set is.
            self._next_sampled = self._misses * 17 // 16
        return None


def _mark_used(path: str) -> None:
    # The file system's own clock is coarse, and may be another machine's.
    os.utime(path, ns=(time.time_ns(),) * 2)


def _checksum(key: str, content: bytes) -> bytes:
    return crc32c(content, crc32c(key.encode())).to_bytes(4, "little")


def _size_on_disk(size: int) -> int:
    return size + -size % _BLOCK_BYTES
