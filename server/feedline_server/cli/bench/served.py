"""Feedline as a contestant: loaders, and the server behind them."""

import itertools
import os
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import zmq

from feedline import Loader, Recipe
from feedline_protocol import framing, messages
from feedline_protocol.errors import ServerUnavailableError
from feedline_server.cli.bench.contestant import Contestant

_LOOK_SECONDS = 0.02


@dataclass(frozen=True)
class ServerChoice:
    address: str | None = None
    """Of a running server. Without it, a private one is started with `options`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 10.0


class Served(Contestant):
    """Several clients are the ranks of one job, and are asked for a batch in turn."""

    def __init__(self, recipe: Recipe, server: ServerChoice, clients: int = 1) -> None:
        self._server = server
        self._field = recipe.fields[0].name
        # Full batches for ever, as the other contestants give.
        recipe = recipe.replace(last_batch="wrap")
        self._loaders = [
            Loader(
                recipe,
                server.address,
                rank=rank,
                world_size=clients,
                repeat=None,
                timeout=server.timeout,
                server_options=server.options,
            )
            for rank in range(clients)
        ]
        with ExitStack() as opened:
            streams = [iter(opened.enter_context(loader)) for loader in self._loaders]
            for stream in streams:
                next(stream)
            self._opened = opened.pop_all()
        self._streams = itertools.cycle(streams)
        self._address = next(iter(self._loaders[0].stats()["batches_by_server"]))
        self.stride = clients

    def next_batch(self) -> Any:
        return next(next(self._streams))[self._field]

    def facts(self) -> dict[str, Any]:
        stats = self._loaders[0].stats()
        return {
            "engine": stats["engine"],
            "transport": stats["transport"],
            "threads": self._status()["threads"],
            "samples": self._loaders[0].num_samples,
        }

    def cpu_seconds(self) -> float:
        return time.process_time() + float(self._status()["cpu_seconds"])

    def is_idle(self) -> bool:
        time.sleep(_LOOK_SECONDS)
        ours = [
            client
            for client in self._status()["clients"]
            if client["name"] == f"{socket.gethostname()}:{os.getpid()}"
        ]
        # What the server has made beyond what was taken is the loaders' window.
        made = sum(client["samples_served"] for client in ours)
        taken = sum(loader.stats()["batches"] for loader in self._loaders)
        self.ahead = max(0, made // (self._loaders[0].recipe.batch_size or 1) - taken)
        return not any(client["open_requests"] for client in ours)

    def close(self) -> None:
        self._opened.close()

    def _status(self) -> dict[str, Any]:
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
        with context.socket(zmq.DEALER) as line:
            line.linger, line.ipv6 = 0, "[" in self._address
            line.connect(self._address)
            line.send_multipart(framing.encode(messages.Status(1)))
            if line.poll(int(1000 * self._server.timeout)):
                reply = framing.decode_reply(line.recv_multipart())
                if isinstance(reply, messages.StatusReply):
                    return reply.status
        raise ServerUnavailableError(
            f"The server at {self._address} did not give its status. Check that it is running."
        )
