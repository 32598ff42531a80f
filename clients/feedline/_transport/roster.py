"""Which servers there are just now: names are resolved, and whoever lists servers is asked."""

import ipaddress
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, runtime_checkable

from feedline_protocol.errors import FeedlineError, RecipeError, ServerUnavailableError

LOOK_SECONDS = 2.0

_ADDRESS = re.compile(r"tcp://[^/\s]+:\d+|ipc://.+")
_NAMED = re.compile(r"tcp://([\w.-]+):(\d+)")

LookUp = Callable[[], Iterable[str]]


@runtime_checkable
class Directory(Protocol):
    """It may also have a `key`, for a loader that is given none."""

    def addresses(self) -> Iterable[str]: ...


ServerSpec = str | Sequence[str] | LookUp | Directory
"""What `server=` takes."""


def checked(listed: str | Iterable[str]) -> tuple[str, ...]:
    is_list = isinstance(listed, Iterable) and not isinstance(listed, str | bytes)
    addresses: list[object] = list(listed) if is_list else [listed]
    for address in addresses:
        if not (isinstance(address, str) and _ADDRESS.fullmatch(address)):
            raise RecipeError(
                f"{address!r} is not a server address. Write tcp://HOST:PORT or ipc://PATH."
            )
    return tuple(dict.fromkeys(map(str, addresses)))


class Roster:
    """Look-ups may hang, so they have a thread of their own. Others only read the attributes."""

    def __init__(self, listed: tuple[str, ...], look_up: LookUp | None = None) -> None:
        self.addresses = tuple(each for each in listed if not _name_in(each))
        self.trouble: FeedlineError | None = None
        """Why the last look failed. What it could not learn stays as it was."""
        self._listed, self._look_up = listed, look_up
        self._resolved: dict[str, tuple[str, ...]] = {}
        self._is_fixed = look_up is None and self.addresses == listed
        self._stopped = threading.Event()

    def __str__(self) -> str:
        names = [each for each in self._listed if each not in self.addresses]
        found = ", ".join(self.addresses)
        if names and found:
            return f"{', '.join(names)} ({found})"
        return found or ", ".join(names) or "any address, since server= lists none"

    def follow(self, on_look: Callable[[], object]) -> None:
        def run() -> None:
            while not self._stopped.is_set():
                self.look()
                on_look()
                self._stopped.wait(LOOK_SECONDS)

        if not self._is_fixed:
            threading.Thread(target=run, name="feedline-roster", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def first_addresses(self, timeout: float) -> tuple[str, ...]:
        """For a single question, which needs no following."""
        looked, deadline = threading.Event(), time.monotonic() + timeout
        self.follow(looked.set)
        try:
            while not self._is_fixed and looked.wait(deadline - time.monotonic()):
                looked.clear()
                if self.addresses or isinstance(self.trouble, RecipeError):
                    break
        finally:
            self.stop()
        if not self.addresses:
            raise self.trouble or ServerUnavailableError(
                f"No server was found at {self} in {timeout:g} seconds. Start one."
            )
        return self.addresses

    def look(self) -> None:
        trouble: FeedlineError | None = None
        if self._look_up is not None:
            try:
                self._listed = checked(self._look_up())
            except FeedlineError as error:
                trouble = error
            except Exception as error:
                trouble = ServerUnavailableError(f"Asking server= for addresses raised {error!r}.")
                trouble.__cause__ = error
        resolved = {}
        for address in self._listed:
            try:
                resolved[address] = resolve(address)
            except ServerUnavailableError as error:
                resolved[address], trouble = self._resolved.get(address, ()), trouble or error
        self._resolved, self.trouble = resolved, trouble
        self.addresses = tuple(dict.fromkeys(each for all in resolved.values() for each in all))


def resolve(address: str) -> tuple[str, ...]:
    """One address for each server that a name stands for."""
    if not (named := _name_in(address)):
        return (address,)
    try:
        found = socket.getaddrinfo(named[1], None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ServerUnavailableError(
            f"Cannot look up {address}: {error}. Check the name, and that it has servers."
        ) from None
    # A name's IPv6 addresses, where it has both kinds, are the same machines again.
    hosts = {str(place[0]) for family, *_, place in found if family == socket.AF_INET}
    hosts = hosts or {f"[{place[0]}]" for *_, place in found}
    return tuple(f"tcp://{host}:{named[2]}" for host in sorted(hosts))


def _name_in(address: str) -> re.Match[str] | None:
    if named := _NAMED.fullmatch(address):
        try:
            ipaddress.ip_address(named[1])
        except ValueError:
            return named
    return None
