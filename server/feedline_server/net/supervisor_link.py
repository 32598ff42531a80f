"""The messages between a supervisor and one GPU's process, as JSON over a socket pair.

The supervisor sends an `Assignment`. From then on the process sends a `Report` several times a
second, and gets a `Reply` to each.
"""

import json
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import msgspec

from feedline_protocol.keys import ServerKey
from feedline_protocol.messages import GpuProcess

Message = TypeVar("Message", bound=msgspec.Struct)

_REPORT_INTERVAL_SECONDS = 0.2


class Assignment(msgspec.Struct):
    gpu: int
    options: dict[str, Any]
    named_recipes: dict[str, dict[str, Any]]
    server_key: ServerKey | None
    """Read once by the supervisor, since the file may be gone when a process restarts."""
    listeners: dict[str, int]
    """The descriptor of each address's listening socket, which the process inherits."""
    processes: tuple[GpuProcess, ...]
    socket_name: str
    """Identifies the process across restarts of the whole server, for its file in --socket-dir."""
    private_folder: str | None
    """Set for a private server."""


class Report(msgspec.Struct):
    status: dict[str, Any] | None = None
    """None until the process serves."""
    error: str | None = None
    """Why the process is about to exit."""


class Reply(msgspec.Struct):
    status: dict[str, Any] | None
    """The status of all the processes together."""
    should_stop: bool


def send(connection: Connection, message: msgspec.Struct) -> None:
    # Python's json, unlike msgspec's, can carry paths that are not valid UTF-8.
    connection.send_bytes(json.dumps(msgspec.to_builtins(message, enc_hook=int)).encode())


def receive(connection: Connection, kind: type[Message]) -> Message:
    return msgspec.convert(json.loads(connection.recv_bytes()), kind)


class SupervisorLink:
    """The process's end. It has its own thread, so the event loop never waits for a reply."""

    def __init__(self, connection: Connection) -> None:
        self.assignment = receive(connection, Assignment)
        self.own_status: dict[str, Any] | None = None
        self.reply = Reply(None, should_stop=False)
        self._connection = connection
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="supervisor", daemon=True).start()

    def report(self, error: str | None = None) -> None:
        with self._lock, suppress(EOFError, OSError):
            send(self._connection, Report(self.own_status, error))
            self.reply = receive(self._connection, Reply)

    def _run(self) -> None:
        while True:
            self.report()
            time.sleep(_REPORT_INTERVAL_SECONDS)
