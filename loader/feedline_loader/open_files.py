"""Counting open files. Those that sources keep open take at most a quarter of the limit."""

import os
import resource
import weakref


class OpenFile:
    """Closes its descriptor when the last reference is dropped, so no read can still be using
    it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        weakref.finalize(self, os.close, fd)

    def may_stay_open(self) -> bool:
        """Count the file towards the limit, or return False if the limit is reached."""
        if may_keep_more():
            _kept_open.add(self)
        return self in _kept_open


def count_open_files() -> int:
    """All of this process's descriptors, not only those of sources."""
    # Since Linux 6.2 the folder's size is the count, which is much cheaper than a listing.
    return os.stat("/proc/self/fd").st_size or len(os.listdir("/proc/self/fd"))


def may_keep_more() -> bool:
    return len(_kept_open) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


_kept_open: weakref.WeakSet[OpenFile] = weakref.WeakSet()
