"""The server's file descriptors, threads and memory, and whether a new client fits in them."""

import errno
import resource
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from feedline_loader.cores import cgroup_folders
from feedline_loader.open_files import count_open_files
from feedline_loader.threads import max_storage_threads, spare_threads, thread_limit_error
from feedline_protocol.errors import LimitError
from feedline_server.monitoring.memory import free_bytes

_MEMORY_RESERVE_BYTES = 128 << 20
_REPORT_INTERVAL_SECONDS = 0.5


class Budget:
    """Divides the limit on open files among clients, readers and scans (see docs/security.md)."""

    def __init__(self, engine_threads: int) -> None:
        self._max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # A client has two descriptors: its connection, and its channel for shared memory.
        self._max_clients = self._max_files // 6
        self.max_client_descriptors = 2 * self._max_clients + self._max_files // 16
        """The descriptors for all clients, including connections that have no session."""
        self.readers = max_storage_threads() // 2
        self.max_scans = max(2, max_storage_threads() // 8)
        self._file_reserve = min(self._max_files // 16, 256)
        # Enough for a new recipe's DALI pipelines and a few readers.
        self._thread_reserve = 2 * engine_threads + 8
        self._cgroups = cgroup_folders("memory")
        self._scans: Counter[Hashable] = Counter()
        self._scan_ended = threading.Condition()

    def check_new_client(self, clients: int) -> None:
        if clients >= self._max_clients:
            raise LimitError(
                f"The server has {clients} clients, which is as many as its limit of "
                f"{self._max_files:,} open files allows. Close some loaders, or raise the "
                "server's `ulimit -Hn`."
            )

    def check_new_recipe(self) -> None:
        """Raises if too few descriptors or threads are free to open another recipe.

        Measures actual use, because the fixed limits above do not count what indexes, connections
        to object stores and DALI use.
        """
        if self._max_files - count_open_files() < self._file_reserve:
            raise out_of_files_error()
        if spare_threads() < self._thread_reserve:
            raise thread_limit_error()

    def check_memory(self, needed: int, promised: int) -> None:
        """`promised` is the bytes set aside for admitted clients that have had no batch yet."""
        if needed > (free := free_bytes(self._cgroups) - promised - _MEMORY_RESERVE_BYTES):
            raise LimitError(
                f"This loader needs at least {needed:,} bytes of the server's memory, and the "
                f"other clients leave {max(free, 0):,}. Close some loaders, use smaller batches, "
                "or give the server more memory."
            )

    @contextmanager
    def scanning(self, source: Hashable, on_wait: Callable[[int], None]) -> Iterator[None]:
        """Waits while `max_scans` other sources are being opened. `on_wait` gets their count."""
        with self._scan_ended:
            while source not in self._scans and len(self._scans) >= self.max_scans:
                on_wait(len(self._scans))
                self._scan_ended.wait(_REPORT_INTERVAL_SECONDS)
            self._scans[source] += 1
        try:
            yield
        finally:
            with self._scan_ended:
                self._scans -= Counter([source])
                self._scan_ended.notify_all()


def is_out_of_files(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return True
        error = error.__cause__
    return False


def out_of_files_error() -> LimitError:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return LimitError(
        f"The server is too near its limit of {limit:,} open files. Close some loaders, or raise "
        "the server's `ulimit -Hn`."
    )
