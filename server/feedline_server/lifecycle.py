"""The process-wide setup that a server and a supervisor both need."""

import resource
import signal


def catch_stop_signals() -> list[int]:
    """Returns a list that grows with each SIGINT and SIGTERM."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    return signals


def raise_open_file_limit() -> None:
    """The soft limit is often only 1,024, and it caps the number of clients."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
