"""Which servers a loader talks to, and how."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feedline_protocol.errors import AccessError, RecipeError
from feedline_protocol.keys import ClientKey, decode_key

_ADDRESS = re.compile(r"tcp://[^/\s]+:\d+|ipc://.+")


@dataclass(frozen=True)
class Target:
    addresses: tuple[str, ...]
    """Empty for a private server."""
    server_options: dict[str, Any]
    timeout: float
    shared_memory: bool
    working_folder: str
    key: ClientKey | None = field(repr=False)
    compact: bool | None = None
    """Whether images travel as uint8. By default they do unless they are in shared memory."""
    finishes_on_device: bool = False

    @classmethod
    def of(
        cls,
        server: str | Sequence[str] | None,
        server_options: Mapping[str, Any] | None,
        timeout: float,
        shared_memory: bool,
        key: str | os.PathLike[str] | None,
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
        # A private server has none: only its owner can open its socket.
        client_key = _read_key(key or os.environ.get("FEEDLINE_KEY")) if addresses else None
        unique = tuple(dict.fromkeys(addresses))
        return cls(unique, options, timeout, shared_memory, os.getcwd(), client_key)


def _read_key(path: str | os.PathLike[str] | None) -> ClientKey | None:
    if not path:
        return None
    try:
        return decode_key(Path(path).read_bytes(), ClientKey, path)
    except OSError as error:
        raise AccessError(
            f"Cannot read the key {path}: {error.strerror}. Check key= and FEEDLINE_KEY."
        ) from None
