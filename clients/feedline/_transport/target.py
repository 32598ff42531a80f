"""Which servers a loader talks to, and how."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from feedline_protocol.errors import RecipeError

_ADDRESS = re.compile(r"tcp://[^/\s]+:\d+|ipc://.+")


@dataclass(frozen=True)
class Target:
    addresses: tuple[str, ...]
    """Empty for a private server."""
    server_options: dict[str, Any]
    timeout: float
    shared_memory: bool
    working_folder: str

    @classmethod
    def of(
        cls,
        server: str | Sequence[str] | None,
        server_options: Mapping[str, Any] | None,
        timeout: float,
        shared_memory: bool,
    ) -> "Target":
        if server is None:
            listed = os.environ.get("FEEDLINE_SERVER", "").split(",")
            addresses = [address.strip() for address in listed if address.strip()]
        elif not (addresses := [server] if isinstance(server, str) else list(server)):
            raise RecipeError("server is an empty list. Name one, or pass None for a private one.")
        for address in addresses:
            if not _ADDRESS.fullmatch(address):
                raise RecipeError(
                    f"{address!r} is not a server address. Write tcp://HOST:PORT or ipc://PATH."
                )
        if server is not None and server_options:
            raise RecipeError(
                "server_options set up a private server, but server= names another. "
                "Give those settings to `feedline serve`."
            )
        if not timeout > 0:
            raise RecipeError(f"timeout must be more than 0 seconds, but is {timeout}.")
        options = {name.replace("-", "_"): value for name, value in (server_options or {}).items()}
        return cls(tuple(dict.fromkeys(addresses)), options, timeout, shared_memory, os.getcwd())
