"""Client sessions: starting them, attaching shared memory, sending replies, and closing them."""

import itertools
import logging
import secrets
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import zmq

from feedline_loader.engines.base import GpuLost
from feedline_protocol import framing
from feedline_protocol.errors import FeedlineError, LimitError
from feedline_protocol.messages import DRAINING, Failure, Hello, Message, Welcome
from feedline_server.net.connections import Connection
from feedline_server.net.endpoint import Endpoint
from feedline_server.net.loop import Loop
from feedline_server.options import ServerOptions
from feedline_server.service.budget import Budget, is_out_of_files, out_of_files_error
from feedline_server.service.catalog import OpenRecipe
from feedline_server.shared_memory.fd_passing import SlotListener
from feedline_server.shared_memory.pool import SharedMemoryBudget, SlotPool

log = logging.getLogger("feedline")

_TOKEN_TIMEOUT_SECONDS = 5
_MAX_UNEXPECTED_CHANNELS = 8
_RATE_WINDOW_SECONDS = 5


class SampleCounter:
    def __init__(self) -> None:
        self.served = self.bad = 0
        self._readings = deque([(time.monotonic(), 0)])

    def record_reading(self) -> None:
        now = time.monotonic()
        self._readings.append((now, self.served))
        while now - self._readings[1][0] > _RATE_WINDOW_SECONDS:
            self._readings.popleft()

    def status(self) -> dict[str, float]:
        start, served_at_start = self._readings[0]
        rate = (self.served - served_at_start) / max(time.monotonic() - start, 1e-3)
        return {"samples_served": self.served, "samples_per_second": rate, "bad_samples": self.bad}


@dataclass(eq=False)
class Session:
    """The server's state for one client. The client tracks its own position in the epoch."""

    route: bytes
    """ZeroMQ's routing id for the client."""
    name: str
    connection: Connection
    token: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    last_heard: float = field(default_factory=time.monotonic)
    recipe: OpenRecipe | None = None
    is_opening: bool = False
    is_closed: bool = False
    open_requests: int = 0
    min_bytes: int = 0
    """A lower bound on the server memory that this client's batches need."""
    slots: SlotPool | None = None
    warned_of_shortage: bool = False
    warnings_sent: tuple[str, ...] = ()
    counter: SampleCounter = field(default_factory=SampleCounter)


@dataclass
class Sessions:
    options: ServerOptions
    endpoint: Endpoint
    listener: SlotListener | None
    budget: Budget
    loop: Loop
    on_close: Callable[[Session], None]

    def __post_init__(self) -> None:
        self.shared_memory = SharedMemoryBudget(self.options.shared_memory)
        self.counter = SampleCounter()
        self.has_lost_gpu = False
        self._connections = self.endpoint.connections
        self._by_route: dict[bytes, Session] = {}
        self._awaiting_token: dict[socket.socket, float] = {}
        self._connections.on_accepted = self._cut_surplus_connections
        self._connections.on_lost = self._on_connection_lost
        if self.listener is not None:
            self.loop.watch(self.listener.socket, partial(self._accept_channel, self.listener))

    def __iter__(self) -> Iterator[Session]:
        return iter(list(self._by_route.values()))

    def find(self, route: bytes) -> Session | None:
        return self._by_route.get(route)

    def start(self, route: bytes, hello: Hello, connection: Connection) -> Welcome:
        if earlier := self.find(route):
            self.close(earlier, "it started a new session")
        if len(self._by_route) >= self.options.max_clients:
            raise LimitError(
                f"The server has {len(self._by_route)} clients, which is its --max-clients. "
                "Close some loaders, or raise the limit."
            )
        self.budget.check_new_client(len(self._by_route))
        session = self._by_route[route] = Session(route, hello.name, connection)
        limits = int(self.options.max_message_bytes), self.options.max_open_requests
        slot_address = self.listener.address if self.listener else None
        return Welcome(hello.id, *limits, slot_address, session.token)

    def reply(self, session: Session, message: Message, arrays: Sequence[Any] = ()) -> None:
        if isinstance(message, Failure) and message.gpu_lost and not self.has_lost_gpu:
            self.has_lost_gpu = True
            log.error("%s", message.message)
        if not session.is_closed:
            self.send(session.route, message, arrays)

    def send(self, route: bytes, message: Message, arrays: Sequence[Any] = ()) -> None:
        try:
            frames = [route, *framing.encode(message), *arrays]
        except (TypeError, ValueError, OverflowError) as error:
            # A value that msgpack cannot encode must not end the event loop.
            frames = [route, *framing.encode(failure_reply(message.id, error))]
        try:
            self.endpoint.send(frames)
        except zmq.ZMQError as error:
            if session := self.find(route):
                if error.errno == zmq.EAGAIN:
                    self.close(session, "it stopped reading", disconnect=True)
                else:
                    self.close(session, "it disconnected")

    def close(self, session: Session, reason: str, disconnect: bool = False) -> None:
        if session.is_closed:
            return
        session.is_closed = True
        del self._by_route[session.route]
        if session.slots is not None:
            self._close_channel(session.slots.channel)
            session.slots.close()
        self.on_close(session)
        served = session.counter.served
        log.info("Closed client %r after %d samples: %s", session.name, served, reason)
        if disconnect:
            self._connections.cut(session.connection)

    def expire(self) -> None:
        now = time.monotonic()
        for session in self:
            if now - session.last_heard > self.options.client_timeout:
                self.close(session, "it timed out", disconnect=True)
            elif session.slots is not None:
                session.slots.retire_idle(self.options.client_timeout / 4)
        for channel, accepted_at in list(self._awaiting_token.items()):
            if now - accepted_at > _TOKEN_TIMEOUT_SECONDS:
                self._close_channel(channel)

    def _on_connection_lost(self, connection: Connection) -> None:
        for session in self:
            if session.connection is connection:
                self.close(session, "it disconnected")

    def _cut_surplus_connections(self) -> None:
        """Make room by cutting the oldest connections that have no session."""
        used = len(self._connections) + len(self._by_route)
        if (surplus := used - self.budget.max_client_descriptors) > 0:
            in_use = {session.connection for session in self}
            unused = (connection for connection in self._connections if connection not in in_use)
            for connection in itertools.islice(unused, surplus):
                self._connections.cut(connection)

    def _accept_channel(self, listener: SlotListener) -> None:
        if channel := listener.accept():
            self._awaiting_token[channel] = time.monotonic()
            self.loop.watch(channel, partial(self._attach_channel, channel))
            expected = sum(session.slots is None for session in self)
            if len(self._awaiting_token) > expected + _MAX_UNEXPECTED_CHANNELS:
                self._close_channel(next(iter(self._awaiting_token)))

    def _attach_channel(self, channel: socket.socket) -> None:
        """Give shared memory to the session whose token arrives on `channel`, a Unix socket."""
        try:
            token = channel.recv(64)
        except OSError:
            token = b""
        session = next((s for s in self if s.token == token and not s.slots), None)
        if session is None:
            self._close_channel(channel)
            return
        del self._awaiting_token[channel]
        session.slots = SlotPool(self.shared_memory, channel)
        # The client sends nothing after the token, so the next event means that it disconnected.
        self.loop.watch(channel, partial(self.close, session, "it disconnected"))

    def _close_channel(self, channel: socket.socket) -> None:
        self._awaiting_token.pop(channel, None)
        self.loop.unwatch(channel)
        channel.close()


def failure_reply(id: int, error: Exception) -> Failure:
    """The message that tells the client of `error`."""
    if is_out_of_files(error):
        error = out_of_files_error()
    if isinstance(error, GpuLost):
        # The request is not at fault, and DRAINING makes clients of every release send it again.
        return Failure(id, DRAINING, framing.sendable(str(error)), gpu_lost=True)
    if isinstance(error, FeedlineError):
        return Failure(id, type(error).__name__, framing.sendable(str(error)))
    log.error("A request failed", exc_info=error)
    message = f"The server failed with {error!r}. Its log has the details."
    return Failure(id, "ServerError", framing.sendable(message))
