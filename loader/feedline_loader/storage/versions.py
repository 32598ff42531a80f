"""Versions of files and folders, which tell whether an index of them is out of date."""

import os
import time
from typing import NamedTuple

from feedline_loader.storage.roots import AnyPath, Roots
from feedline_protocol.errors import AccessError

try:
    from feedline_loader.storage._read import fast_version
except ImportError:  # Installed without a compiler.

    def fast_version(
        path: bytes, root_prefixes: tuple[bytes, ...], /
    ) -> tuple[int, int, int, int] | None:
        return None


_SECOND_NS = 1_000_000_000
_CLOCK_TICK_NS = _SECOND_NS // 50


class FileVersion(NamedTuple):
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    def seconds_until_settled(self) -> float:
        """The time until the file system's clock ticks past this version's timestamps.

        Until then, another change to the file may leave its version the same.
        """
        # A change time in whole seconds suggests a file system with coarse (1 or 2 s) timestamps.
        tick = _CLOCK_TICK_NS if self.ctime_ns % _SECOND_NS else 2 * _SECOND_NS
        age = time.time_ns() - self.ctime_ns
        return (tick - age) / _SECOND_NS if 0 <= age < tick else 0.0


MISSING = FileVersion(0, -1, 0, 0)
"""The version of a path that leads nowhere."""


def current_version(roots: Roots, path: AnyPath) -> FileVersion:
    # This runs for every batch. `Roots.stat` releases the GIL four times, and C only once.
    if version := fast_version(os.fsencode(path), roots.local_prefixes):
        return FileVersion(*version)
    try:
        return _version(roots.stat(path))
    except (OSError, AccessError):
        return MISSING


def version_before_reading(roots: Roots, path: AnyPath) -> FileVersion:
    """The file's version. If the file has just changed, waits for the file system's clock to tick,
    so that any later change gives a different version."""
    version = _version(roots.stat(path))
    if seconds := version.seconds_until_settled():
        time.sleep(seconds)
    return version


def are_unchanged(roots: Roots, versions: dict[bytes, FileVersion]) -> bool:
    return all(current_version(roots, path) == version for path, version in versions.items())


def _version(status: os.stat_result) -> FileVersion:
    return FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
