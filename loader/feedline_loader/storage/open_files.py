"""Files that sources keep open, which together take at most a quarter of the open-file limit."""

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


def may_keep_more() -> bool:
    return len(_kept_open) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


_kept_open: weakref.WeakSet[OpenFile] = weakref.WeakSet()
