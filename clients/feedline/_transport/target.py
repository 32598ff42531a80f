"""Which servers a loader talks to, and how."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feedline._transport.roster import Directory, LookUp, Roster, ServerSpec, checked
from feedline_protocol.errors import AccessError, RecipeError
from feedline_protocol.keys import ClientKey, decode_key


@dataclass(frozen=True)
class Target:
    addresses: tuple[str, ...]
    """As they were given. Empty for a private server, and with `look_up`."""
    server_options: dict[str, Any]
    timeout: float
    shared_memory: bool
    working_folder: str
    key: ClientKey | None = field(repr=False)
    compact: bool | None = None
    """Whether images travel as uint8. By default they do unless they are in shared memory."""
    finishes_on_device: bool = False
    look_up: LookUp | None = None

    @property
    def is_private(self) -> bool:
        return not self.addresses and self.look_up is None

    def roster(self) -> Roster:
        return Roster(self.addresses, self.look_up)

    @classmethod
    def of(
        cls,
        server: ServerSpec | None,
        server_options: Mapping[str, Any] | None,
        timeout: float,
        shared_memory: bool,
        key: str | os.PathLike[str] | None,
    ) -> "Target":
        addresses: tuple[str, ...] = ()
        look_up: LookUp | None = None
        if server is None:
            listed = os.environ.get("FEEDLINE_SERVER", "").split(",")
            addresses = checked(address.strip() for address in listed if address.strip())
        elif isinstance(server, Directory):
            look_up = server.addresses
        elif callable(server):
            look_up = server
        elif not (addresses := checked(server)):
            raise RecipeError("server is an empty list. Name one, or pass None for a private one.")
        if server is not None and server_options:
            raise RecipeError(
                "server_options set up a private server, but server= names another. "
                "Give those settings to `feedline serve`."
            )
        if not timeout > 0:
            raise RecipeError(f"timeout must be more than 0 seconds, but is {timeout}.")
        options = {name.replace("-", "_"): value for name, value in (server_options or {}).items()}
        # A private server has none: only its owner can open its socket.
        client_key = None
        if not key and isinstance(server, Directory) and hasattr(server, "key"):
            own = server.key
            client_key = own if isinstance(own, ClientKey) else _read_key(own)
        elif addresses or look_up is not None:
            client_key = _read_key(key or os.environ.get("FEEDLINE_KEY"))
        folder = os.getcwd()
        return cls(addresses, options, timeout, shared_memory, folder, client_key, look_up=look_up)


def _read_key(path: str | os.PathLike[str] | None) -> ClientKey | None:
    if not path:
        return None
    try:
        return decode_key(Path(path).read_bytes(), ClientKey, path)
    except OSError as error:
        raise AccessError(
            f"Cannot read the key {path}: {error.strerror}. Check key= and FEEDLINE_KEY."
        ) from None
