"""Validates a loader's `server=` argument, and resolves it to the servers' current addresses."""

import ipaddress
import os
import re
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from feedline_protocol.errors import (
    AccessError,
    FeedlineError,
    FeedlineWarning,
    RecipeError,
    ServerUnavailableError,
)
from feedline_protocol.keys import ClientKey, decode_key

LOOKUP_INTERVAL_SECONDS = 2.0

_ADDRESS = re.compile(r"tcp://[^/\s]+:\d+|ipc://.+")
_HOST_AND_PORT = re.compile(r"tcp://([\w.-]+):(\d+)")


@runtime_checkable
class ServerGroup(Protocol):
    """An object that lists servers. Its optional `key` attribute is the default for `key=`."""

    def addresses(self) -> Iterable[str]: ...


Lookup = Callable[[], Iterable[str]]
ServerSpec = str | Sequence[str] | Lookup | ServerGroup
"""What `server=` accepts."""


@dataclass(frozen=True)
class ConnectionOptions:
    """A loader's validated arguments that say which servers to use, and how."""

    addresses: tuple[str, ...]
    """Host names are not resolved yet. Empty for a private server, or when `lookup` is set."""
    lookup: Lookup | None
    server_options: dict[str, Any]
    timeout: float
    shared_memory: bool
    key: ClientKey | None = field(repr=False)
    compact: bool | None
    """Whether images travel as uint8, to be normalized by the client.

    None means yes, unless they arrive through shared memory and stay on the CPU.
    """
    normalizes_on_device: bool = False
    edits_on_device: bool = False
    """Whether the adapter also erases and mixes compact images."""
    working_folder: str = field(default_factory=os.getcwd)

    @property
    def is_private(self) -> bool:
        return not self.addresses and self.lookup is None

    @classmethod
    def from_arguments(
        cls,
        server: ServerSpec | None,
        server_options: Mapping[str, Any] | None,
        timeout: float,
        shared_memory: bool,
        key: str | os.PathLike[str] | None,
        compact: bool | None = None,
    ) -> "ConnectionOptions":
        """Validate the arguments, with FEEDLINE_SERVER and FEEDLINE_KEY as the defaults."""
        addresses: tuple[str, ...] = ()
        lookup: Lookup | None = None
        if server is None:
            listed = os.environ.get("FEEDLINE_SERVER", "").split(",")
            addresses = _validate_addresses(filter(None, map(str.strip, listed)))
        elif isinstance(server, ServerGroup):
            lookup = server.addresses
        elif callable(server):
            lookup = server
        elif not (addresses := _validate_addresses(server)):
            raise RecipeError(
                "server is an empty list. Give an address, or pass None for a private server."
            )
        if server is not None and server_options:
            raise RecipeError(
                "server_options configure a private server, but server= names another server. "
                "Give those settings to `feedline serve`."
            )
        if addresses and server_options:
            warnings.warn(
                f"server_options ({', '.join(server_options)}) are ignored, because "
                "FEEDLINE_SERVER names a server. Give those settings to `feedline serve`, or "
                "unset the variable to get a private server.",
                FeedlineWarning,
                stacklevel=3,
            )
        if not timeout > 0:
            raise RecipeError(f"timeout must be more than 0 seconds, but is {timeout}.")
        options = {name.replace("-", "_"): value for name, value in (server_options or {}).items()}
        # A private server needs no key, because only its owner can open its socket.
        client_key = None
        if not key and isinstance(server, ServerGroup) and hasattr(server, "key"):
            client_key = server.key if isinstance(server.key, ClientKey) else _read_key(server.key)
        elif addresses or lookup is not None:
            client_key = _read_key(key or os.environ.get("FEEDLINE_KEY"))
        return cls(addresses, lookup, options, timeout, shared_memory, client_key, compact)


class ServerDiscovery:
    """Keeps `addresses` current, by periodically calling `lookup` and resolving host names.

    Both operations can hang, so they run on their own thread. Other threads only read attributes.
    """

    def __init__(self, listed: tuple[str, ...], lookup: Lookup | None) -> None:
        self.addresses = tuple(address for address in listed if not _match_host_name(address))
        self.lookup_error: FeedlineError | None = None
        """Why the last refresh failed. The addresses that it could not refresh are kept."""
        self._listed, self._lookup = listed, lookup
        self._resolved: dict[str, tuple[str, ...]] = {}
        self._is_static = lookup is None and self.addresses == listed
        self._stopped = threading.Event()

    def __str__(self) -> str:
        names = ", ".join(address for address in self._listed if address not in self.addresses)
        found = ", ".join(self.addresses)
        if names and found:
            return f"{names} ({found})"
        return found or names or "any address, since server= lists none"

    def start(self, on_refresh: Callable[[], object]) -> None:
        def run() -> None:
            while not self._stopped.is_set():
                self._refresh()
                on_refresh()
                self._stopped.wait(LOOKUP_INTERVAL_SECONDS)

        if not self._is_static:
            threading.Thread(target=run, name="feedline-discovery", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def discover_once(self, timeout: float) -> tuple[str, ...]:
        """Run discovery only until it finds addresses, and return them."""
        refreshed, deadline = threading.Event(), time.monotonic() + timeout
        self.start(refreshed.set)
        try:
            while not self._is_static and refreshed.wait(deadline - time.monotonic()):
                refreshed.clear()
                if self.addresses or isinstance(self.lookup_error, RecipeError):
                    break
        finally:
            self.stop()
        if not self.addresses:
            raise self.lookup_error or ServerUnavailableError(
                f"No server was found at {self} in {timeout:g} seconds. Start one."
            )
        return self.addresses

    def _refresh(self) -> None:
        failure: FeedlineError | None = None
        if self._lookup is not None:
            try:
                self._listed = _validate_addresses(self._lookup())
            except FeedlineError as error:
                failure = error
            except Exception as error:
                failure = ServerUnavailableError(f"Asking server= for addresses raised {error!r}.")
                failure.__cause__ = error
        resolved = {}
        for address in self._listed:
            try:
                resolved[address] = resolve(address)
            except ServerUnavailableError as error:
                resolved[address], failure = self._resolved.get(address, ()), failure or error
        self._resolved, self.lookup_error = resolved, failure
        self.addresses = tuple(dict.fromkeys(ip for ips in resolved.values() for ip in ips))


def resolve(address: str) -> tuple[str, ...]:
    """One address for each server behind a host name. Other addresses are returned unchanged."""
    if not (match := _match_host_name(address)):
        return (address,)
    name, port = match.groups()
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ServerUnavailableError(
            f"Cannot look up {address}: {error}. Check the host name, and that its servers are up."
        ) from None
    # Use IPv6 only if the name has no IPv4 address. Using both would list each server twice.
    hosts = {str(sockaddr[0]) for family, *_, sockaddr in found if family == socket.AF_INET}
    hosts = hosts or {f"[{sockaddr[0]}]" for *_, sockaddr in found}
    return tuple(f"tcp://{host}:{port}" for host in sorted(hosts))


def _match_host_name(address: str) -> re.Match[str] | None:
    """Match a TCP address's host and port, unless the host is an IP address."""
    if match := _HOST_AND_PORT.fullmatch(address):
        try:
            ipaddress.ip_address(match[1])
        except ValueError:
            return match
    return None


def _validate_addresses(listed: str | Iterable[str]) -> tuple[str, ...]:
    """Return one address or several as a tuple without duplicates."""
    is_list = isinstance(listed, Iterable) and not isinstance(listed, str | bytes)
    addresses: list[object] = list(listed) if is_list else [listed]
    for address in addresses:
        if not (isinstance(address, str) and _ADDRESS.fullmatch(address)):
            raise RecipeError(
                f"{address!r} is not a server address. Write tcp://HOST:PORT or ipc://PATH."
            )
    return tuple(dict.fromkeys(map(str, addresses)))


def _read_key(path: str | os.PathLike[str] | None) -> ClientKey | None:
    try:
        return decode_key(Path(path).read_bytes(), ClientKey, path) if path else None
    except OSError as error:
        raise AccessError(
            f"Cannot read the key {path}: {error.strerror}. Check key= and FEEDLINE_KEY."
        ) from None
