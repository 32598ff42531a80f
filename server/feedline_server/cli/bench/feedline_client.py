"""Feedline as a `TimedLoader`: one or more clients and their server."""

import itertools
import os
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from feedline import Loader, Recipe
from feedline._stats import find_bottleneck
from feedline._transport.discovery import ConnectionOptions
from feedline._transport.query import fetch_status
from feedline_server.cli.bench.rounds import TimedLoader

_IDLE_CHECK_SECONDS = 0.02
_STAGES = (
    "storage",
    "read",
    "plan",
    "engine",
    "decode",
    "transform",
    "code",
    "network",
    "normalize",
    "client",
)


@dataclass(frozen=True)
class ServerSettings:
    """The running server at `address`, or else a private server started with `options`."""

    address: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = 10.0


class FeedlineLoader(TimedLoader):
    """Reads batches round-robin from `clients` loaders, which are the ranks of one job."""

    loader_class: type[Loader] = Loader

    def __init__(self, recipe: Recipe, server: ServerSettings, clients: int = 1) -> None:
        self._server = server
        target = ConnectionOptions.from_arguments(server.address, None, server.timeout, False, None)
        self._key = target.key
        self._field = recipe.fields[0].name
        # An endless stream of full batches, like the baselines.
        recipe = recipe.replace(last_batch="drop" if recipe.has_bucketed_batches else "wrap")
        self._loaders = [
            self.loader_class(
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
        with ExitStack() as stack:
            streams = [iter(stack.enter_context(loader)) for loader in self._loaders]
            for stream in streams:
                next(stream)
            self._exit_stack = stack.pop_all()
        self._streams = itertools.cycle(streams)
        self._address = next(iter(self._loaders[0].stats()["batches_by_server"]))
        self.burst_size = clients

    def next_batch(self) -> Any:
        return next(next(self._streams))[self._field]

    def details(self) -> dict[str, Any]:
        stats, status = self._loaders[0].stats(), self._status()
        # The pauses between rounds must not count as time spent in a trainer.
        bottleneck, sentence = find_bottleneck(stats["seconds"] | {"trainer": 0})
        seconds = {stage: stats["seconds"][stage] for stage in _STAGES if stage in stats["seconds"]}
        return {
            "stage_ms_per_batch": {k: 1000 * v / stats["batches"] for k, v in seconds.items()},
            "bottleneck": bottleneck,
            "verdict": sentence,
            "engine": stats["engine"],
            "transport": stats["transport"],
            "threads": status["threads"],
            # Older servers do not report it.
            "hw_decoder_load": status.get("hw_decoder_load"),
            "samples": self._loaders[0].num_samples,
        }

    def cpu_seconds(self) -> float:
        return time.process_time() + float(self._status()["cpu_seconds"])

    def is_idle(self) -> bool:
        time.sleep(_IDLE_CHECK_SECONDS)
        own_name = f"{socket.gethostname()}:{os.getpid()}"
        ours = [client for client in self._status()["clients"] if client["name"] == own_name]
        # A batch is prefetched if the server has sent it and the benchmark has not read it.
        samples_sent = sum(client["samples_served"] for client in ours)
        batches_sent = samples_sent // (self._loaders[0].recipe.batch_size or 1)
        batches_read = sum(loader.stats()["batches"] for loader in self._loaders)
        self.prefetched = max(0, batches_sent - batches_read)
        # The batches of one request arrive together.
        self.burst_size = sum(loader._start().grouper.size for loader in self._loaders)
        return not any(client["open_requests"] for client in ours)

    def close(self) -> None:
        self._exit_stack.close()

    def _status(self) -> dict[str, Any]:
        return fetch_status(self._address, self._key, self._server.timeout)
