"""The server's ends of the root process, of a program's parent process, and of a worker."""

import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from feedline_loader.user_code.buffers import Buffer
from feedline_loader.user_code.commands import (
    Combine,
    Done,
    Fork,
    Kill,
    Load,
    Loaded,
    Run,
    receive,
    send,
)
from feedline_loader.user_code.forking import ONE_THREAD
from feedline_protocol.errors import AccessError, LimitError, RecipeError, ServerError

PEER_GONE = (EOFError, ConnectionError)
_POLL_SECONDS = 0.25


class WorkerLost(Exception):
    """A worker has died or hung. `item` is the index of the item that it was running, if any."""

    def __init__(self, item: int | None, has_hung: bool) -> None:
        self.item = item
        self.has_hung = has_hung


def _request_fork(connection: Connection, command: Load | Fork) -> tuple[int, Connection]:
    ours, theirs = Pipe()
    with theirs:
        send(connection, command)
        send_handle(connection, theirs.fileno(), 0)
    if (pid := receive(connection, int)) < 0:
        raise LimitError(
            f"The server cannot start a worker process: {os.strerror(-pid)}. Close some loaders, "
            "or lower the server's --code-workers."
        )
    return pid, ours


class Root:
    """Starts at its first use, and again if it has died. It exits when the server does."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def fork(self, load: Load) -> tuple[int, Connection]:
        with self._lock:
            for _ in range(2):
                self._running = self._running or self._start()
                try:
                    return _request_fork(self._running[1], load)
                except PEER_GONE:
                    self.close()
        raise ServerError("The process that starts workers has died. See the server's output.")

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            # The process has not been reaped, so its group's id still belongs to it.
            with suppress(ProcessLookupError):
                os.killpg(running[0].pid, signal.SIGKILL)
            running[0].wait()

    def _start(self) -> tuple["subprocess.Popen[bytes]", Connection]:
        ours, theirs = Pipe()
        program = (
            f"import sys; sys.path[:] = {sys.path!r}; "
            f"from feedline_loader.user_code.forking import run_root; run_root({theirs.fileno()})"
        )
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", program],
                stdin=subprocess.DEVNULL,
                stdout=2,  # The server's own standard output may be a pipe that nobody reads.
                env={**os.environ, **ONE_THREAD},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        return process, ours


class Parent:
    """A process that has loaded a program. It exits, with its workers, when this is collected."""

    def __init__(self, root: Root, load: Load, timeout: float) -> None:
        self._lock = threading.Lock()
        pid, self._connection = root.fork(load)
        if not self._connection.poll(timeout):
            os.kill(pid, signal.SIGKILL)
            raise LimitError(
                f"Loading {load.name} took more than {timeout:g} seconds, which is ten times the "
                "server's --code-timeout. Raise that limit, if the code is not stuck."
            )
        try:
            loaded: Loaded = receive(self._connection, Loaded)
        except PEER_GONE:
            raise ServerError(
                f"The process that was loading {load.name} has died. See the server's output."
            ) from None
        if loaded.is_refused:
            raise AccessError(loaded.error)
        if loaded.error:
            raise RecipeError(f"The server cannot load {load.name}: {loaded.error}")
        self.files = loaded.files

    def fork(self) -> tuple[int, Connection]:
        with self._lock:
            return _request_fork(self._connection, Fork())

    def kill(self, pid: int) -> int:
        """Returns the worker's exit code."""
        with self._lock, suppress(*PEER_GONE):
            send(self._connection, Kill(pid))
            return int(receive(self._connection, int))
        return -signal.SIGKILL


class Worker:
    """One thread uses a worker at a time."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._pid, self._connection = parent.fork()
        self._buffers: list[Buffer] = []
        # `Connection.poll` would build a selector for each chunk.
        self._poller = select.poll()
        self._poller.register(self._connection, select.POLLIN)

    def run(
        self,
        task: str,
        items: Sequence[Any],
        seeds: list[int],
        timeout: float,
        on_slow: Callable[[], None],
        combine: Combine | None,
    ) -> tuple[list[Any], Done]:
        """Raises WorkerLost. Calls `on_slow` while a single item takes long."""
        known = len(self._buffers)
        number = next((n for n, each in enumerate(self._buffers) if each.is_free), known)
        buffer = Buffer() if number == known else self._buffers[number]
        buffer.clear()
        run = Run(task, number, list(map(buffer.write, items)), seeds, buffer.used, combine)
        try:
            send(self._connection, run)
            if number == known:
                self._buffers.append(buffer)
                send_handle(self._connection, buffer.descriptor, self._pid)
            has_hung = not self._wait(buffer, timeout, on_slow)
            done: Done | None = None if has_hung else receive(self._connection, Done)
        except (EOFError, OSError):
            has_hung, done = False, None
        if done is None:
            raise WorkerLost(item if (item := buffer.running_item) >= 0 else None, has_hung)
        buffer.used = done.used
        return buffer.read(done.results, copy=False), done

    def kill(self) -> int:
        """Returns the exit code."""
        code = self._parent.kill(self._pid)
        self._connection.close()
        return code

    def _wait(self, buffer: Buffer, timeout: float, on_slow: Callable[[], None]) -> bool:
        """Wait for the reply, unless one item takes longer than `timeout`."""
        item, waited = -1, 0.0
        while not self._poller.poll(1000 * _POLL_SECONDS):
            # Polls are counted, not seconds, so that time for which the whole job was suspended
            # does not count.
            waited = waited + _POLL_SECONDS if buffer.running_item == item else 0.0
            item = buffer.running_item
            if waited >= timeout:
                return False
            if waited:
                on_slow()
        return True
