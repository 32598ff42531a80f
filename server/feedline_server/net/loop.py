"""The event loop. It runs on the one thread that owns the server's sockets."""

import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq


class Loop:
    def __init__(self) -> None:
        self._poller = zmq.Poller()
        self._readers: dict[Any, Callable[[], None]] = {}
        self._callbacks: deque[Callable[[], None]] = deque()
        self._is_wakeup_pending = False
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self.watch(self._wakeup_reader, self._run_callbacks)

    def watch(self, source: Any, on_readable: Callable[[], None]) -> None:
        self._readers[_poll_key(source)] = on_readable
        self._poller.register(_poll_key(source), int(zmq.POLLIN))

    def unwatch(self, source: Any) -> None:
        del self._readers[_poll_key(source)]
        self._poller.unregister(_poll_key(source))

    def call_soon(self, callback: Callable[[], None]) -> None:
        """The only method that other threads may call."""
        self._callbacks.append(callback)
        if not self._is_wakeup_pending:
            self._is_wakeup_pending = True
            with contextlib.suppress(OSError):  # The loop may have been closed.
                self._wakeup_writer.send(b"!")

    def run_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (remaining := end - time.monotonic()) > 0.001:
            events = self._poller.poll(int(1000 * remaining))
            for key, reader in [(key, self._readers[key]) for key, _ in events]:
                # A callback that ran earlier in this loop may have closed this socket.
                if self._readers.get(key) is reader:
                    reader()

    def close(self) -> None:
        self._wakeup_reader.close()
        self._wakeup_writer.close()

    def _run_callbacks(self) -> None:
        self._wakeup_reader.recv(256)
        # Clear the flag before taking callbacks, so that a later callback sends a new wakeup.
        self._is_wakeup_pending = False
        while self._callbacks:
            self._callbacks.popleft()()


def _poll_key(source: Any) -> Any:
    return source if isinstance(source, zmq.Socket) else source.fileno()
