"""What the server and the processes that run users' code send each other, as msgpack."""

from multiprocessing.connection import Connection
from typing import Any

import msgspec

from feedline_protocol.code import Owner


class Load(msgspec.Struct, tag=True):
    """To the root: fork a parent that loads a program. The parent's connection follows."""

    name: str
    pickle_path: str | None
    owner: Owner | None
    """None on a shared server, where `name` must be defined by its own module."""
    prepare: str | None
    arguments: list[Any]


class Loaded(msgspec.Struct, tag=True):
    """From a parent, once it has loaded its program or failed to."""

    error: str | None = None
    is_refused: bool = False
    files: list[str] = []
    """The files of the modules that loading imported."""


class Fork(msgspec.Struct, tag=True):
    """To a parent: fork a worker. The worker's connection follows."""


class Kill(msgspec.Struct, tag=True):
    """To a parent: kill a worker. The reply is the worker's exit code."""

    pid: int


class Combine(msgspec.Struct):
    """How a worker makes one result of all the items of a Run. See `Program.map_and_combine`."""

    function: str
    argument: Any


class Run(msgspec.Struct, tag=True):
    """To a worker: run a task on some items, whose arrays are in the numbered buffer.

    If the buffer is new, its file descriptor follows.
    """

    task: str
    buffer: int
    items: list[bytes]
    seeds: list[int]
    used: int
    """The end of the items' arrays in the buffer. The results' arrays go after it."""
    combine: Combine | None = None


class Done(msgspec.Struct, tag=True):
    """From a worker: the reply to Run."""

    results: list[bytes]
    errors: dict[int, str]
    used: int
    memory_growth: int
    """How many bytes of private memory the worker has gained since it was forked."""
    has_many_files: bool
    cpu_seconds: float


def send(connection: Connection, message: object) -> None:
    connection.send_bytes(msgspec.msgpack.encode(message))


def receive(connection: Connection, kind: Any) -> Any:
    return msgspec.msgpack.decode(connection.recv_bytes(), type=kind)
