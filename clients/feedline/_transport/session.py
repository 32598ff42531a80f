"""The message exchange with one server: hello, open the recipe, fetch batches, ping, reconnect."""

import itertools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from socket import gethostname
from typing import Any

import zmq
from msgspec.structs import replace

from feedline._transport.discovery import ConnectionOptions
from feedline._transport.normalizer import Normalizer
from feedline._transport.shared_memory import SlotTable
from feedline._transport.socket import DealerSocket
from feedline._transport.unpacking import ReceivedBatch, unpack
from feedline_protocol import framing, messages
from feedline_protocol.errors import (
    FeedlineError,
    LimitError,
    ProtocolError,
    ServerError,
    error_named,
)

_PING_INTERVAL_SECONDS = 0.5
_MIN_RECONNECT_SECONDS = 15.0
_MAX_RECONNECT_SECONDS = 60.0
_RETRY_AFTER_ERROR_SECONDS = 5.0
_MAX_GPU_LOSSES = 3


@dataclass(eq=False)
class BatchRequest:
    """A batch that the loader wants. Several servers may hold it, and the first reply wins."""

    rows: bytes
    future: Future[ReceivedBatch]
    sent_at: float = 0.0
    has_arrived: bool = False
    """The future is resolved later than this if the batch must first be normalized."""
    gpu_losses: int = 0
    """How often a GPU was lost during this request."""

    @property
    def is_done(self) -> bool:
        """Whether no server needs to work on the request any more."""
        return self.has_arrived or self.future.done()


def resolve_future(future: Future[Any], outcome: ReceivedBatch | FeedlineError) -> None:
    """Set the result or the exception, unless the future is already done or cancelled."""
    with suppress(InvalidStateError):
        if isinstance(outcome, FeedlineError):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)


def _is_backpressure(reply: messages.Failure) -> bool:
    # Servers of release 0.1.0 have no `busy` field. Their message always starts with these words.
    return reply.busy or (
        reply.kind == "LimitError" and reply.message.startswith("This client is waiting for ")
    )


class ServerSession:
    """A session with one server, restarted whenever the server replies SESSION_LOST.

    To abandon a request, the session removes it from `requests`. `ServerPool` then resends it.
    """

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        address: str,
        open_request: messages.Open,
        options: ConnectionOptions,
        warn: Callable[[str], None],
        normalizer: Normalizer,
        owner: "ServerSession | None" = None,
    ) -> None:
        """If `address` is one GPU's process, `owner` is the session at its server's address."""
        self.address, self._owner = address, owner
        self.requests: dict[int, BatchRequest] = {}
        """The unanswered requests, by message id."""
        self.opened: messages.Opened | None = None
        self.error: FeedlineError | None = None
        """Why this server cannot be used. Cleared when the server opens the recipe again."""
        self.processes: tuple[messages.GpuProcess, ...] = ()
        """The server's processes, if it has one for each GPU. Kept while the server is down."""
        self.has_answered = False
        self.silent_seconds = 0.0
        """The time since a message, or part of one, last arrived."""
        self.open_request, self._options, self._warn = open_request, options, warn
        self._normalizer = normalizer
        self._use_shared_memory = options.shared_memory
        self._is_full = False
        self._ids = itertools.count(1)
        self._slots: SlotTable | None = None
        self._reconnect_after = self._allowed_silence = _MIN_RECONNECT_SECONDS
        self._unanswered_ping: int | None = None
        self._seconds_since_ping = self._seconds_since_error = 0.0
        self.socket = DealerSocket(context, address, options.key)
        self._send_hello()

    @property
    def is_open(self) -> bool:
        return self.opened is not None and self.error is None and not self._is_draining

    @property
    def has_capacity(self) -> bool:
        # Use only half the server's limit, because cancelled requests count against that limit
        # until the server has finished them.
        limit = max(1, self._welcome.max_open_requests // 2)
        return len(self.requests) < limit and not self._is_full

    def send_request(self, request: BatchRequest) -> None:
        compact = self._options.compact
        if compact is None:
            compact = self._slots is None or self._options.normalizes_on_device
        edits, released = compact and self._options.edits_on_device, self._released_slots()
        message = messages.Fetch(next(self._ids), request.rows, released, compact, edits)
        request.sent_at = time.perf_counter()
        try:
            self._send(message)
            self.requests[message.id] = request
        except LimitError as error:
            resolve_future(request.future, error)

    def withdraw_done(self) -> list[BatchRequest]:
        """Withdraw and return the requests that were cancelled, or answered by another server."""
        done = [id for id, request in self.requests.items() if request.is_done]
        for id in done:
            self._send(messages.Cancel(id))
        return [self.requests.pop(id) for id in done]

    def tick(self, seconds: float) -> None:
        """Advance the timers, and ping or reconnect when it is time."""
        self.silent_seconds += seconds
        self._seconds_since_ping += seconds
        self._is_full = False
        if auth_error := self.socket.poll_events():
            self.disable(auth_error)
        elif self.error is not None and not self.is_opening:
            self._seconds_since_error += seconds
            if self._seconds_since_error > _RETRY_AFTER_ERROR_SECONDS:
                self._reconnect()
        if self.socket.poll_transfer() and self.has_answered:
            # Moving bytes show that the server is alive: on a slow link, its replies to pings wait
            # behind a batch that is still arriving.
            self.silent_seconds, self._reconnect_after = 0.0, self._allowed_silence
        if self.silent_seconds > self._reconnect_after:
            may_be_receiving = self.requests and self.socket.lacks_byte_counts
            if may_be_receiving and self._allowed_silence <= self._options.timeout:
                # The reconnect below may interrupt a batch that is arriving over a slow link, so
                # allow a longer silence next time.
                self._allowed_silence *= 2
            # TCP's retry delay grows during an outage, so a new connection recovers sooner.
            backoff = min(max(self.silent_seconds, _MIN_RECONNECT_SECONDS), _MAX_RECONNECT_SECONDS)
            self._reconnect_after = self.silent_seconds + backoff
            self._reconnect()
        elif self._seconds_since_ping >= _PING_INTERVAL_SECONDS:
            self._keep_alive()

    def receive(self) -> messages.Reply | None:
        """Handle one reply. Return it if it is a Progress or Opened, or has resolved a request."""
        frames = self.socket.receive()
        self.has_answered, self.silent_seconds = True, 0.0
        self._reconnect_after = self._allowed_silence
        try:
            reply = framing.decode_reply(frames)
            if reply.id == self._unanswered_ping:
                self._unanswered_ping = None
            # A reply with id 0 means that the server could not decode a request, so it is never
            # ignored as belonging to an earlier session.
            if 0 < reply.id < self._hello_id:
                return None  # It belongs to an earlier session.
            match reply:
                case messages.Welcome():
                    self._open_recipe(reply)
                case messages.Progress():
                    return reply
                case messages.Opened():
                    self.opened, self.error, self.is_opening = reply, None, False
                    return reply
                case messages.BatchReply():
                    return self._receive_batch(reply, frames[2:])
                case messages.Failure():
                    return self._receive_failure(reply)
        except (ProtocolError, LimitError) as error:
            self.disable(error)
        return None

    def disable(self, error: FeedlineError) -> None:
        """Stop using this server. `tick` tries a new session after a pause."""
        self.error, self._seconds_since_error, self.is_opening = error, 0.0, False
        self.requests.clear()

    def close(self, notify: bool) -> None:
        """With `notify`, tell the server, so that it frees the session at once."""
        if notify:
            self._send(messages.Close(next(self._ids)))
        self.socket.close(linger_ms=200 if notify else 0)
        self._close_slots()

    def _keep_alive(self) -> None:
        self._seconds_since_ping = 0.0
        if self._unanswered_ping is None:
            self._unanswered_ping = next(self._ids)
            self._send(messages.Ping(self._unanswered_ping, self._released_slots()))
        else:
            # The last ping is unanswered. Replies to more pings would pile up behind slow batches,
            # until the server dropped this client for not reading. A Cancel of an unused id also
            # keeps the session alive, and gets no reply.
            self._send(messages.Cancel(next(self._ids)))

    def _send_hello(self) -> None:
        """Start a new session, and forget everything that belonged to the previous session."""
        self.requests.clear()
        self._close_slots()
        self.opened, self.is_opening, self._is_draining = None, False, False
        self._seconds_since_ping = self._seconds_since_error = 0.0
        self._unanswered_ping = None
        self._hello_id: int = next(self._ids)
        self._welcome = messages.Welcome(0, max_message_bytes=1024, max_open_requests=1)
        self._send(messages.Hello(self._hello_id, f"{gethostname()}:{os.getpid()}"))

    def _open_recipe(self, welcome: messages.Welcome) -> None:
        self._welcome, self.is_opening = welcome, True
        self.processes = welcome.processes
        # Through a port mapping or a tunnel, a process's port can lead to a server with other data.
        if self._owner is not None and self._gpus() != self._owner._gpus():
            message = (
                f"It is not a process of the server at {self._owner.address}. Give each server its "
                "own --first-gpu-port, and map those ports under the same numbers."
            )
            self.disable(ServerError(message))
            return
        if self._use_shared_memory and welcome.slot_socket:
            self._slots = SlotTable.attach(welcome.slot_socket, welcome.slot_token)
            if self._slots is None and self._options.is_private:
                self._warn(
                    "Cannot reach the private server's shared memory, so batches travel more "
                    "slowly, by socket. A sandbox may be blocking abstract Unix sockets: pass "
                    "server_options={'socket_dir': FOLDER}."
                )
        self._send(replace(self.open_request, id=next(self._ids)))

    def _gpus(self) -> list[str]:
        return [process.gpu_uuid for process in self.processes]

    def _receive_batch(
        self, reply: messages.BatchReply, frames: list[memoryview]
    ) -> messages.BatchReply | None:
        if self.opened is None:
            return None
        arrived_at = time.perf_counter()
        try:
            # Unpack a withdrawn batch too, because dropping its arrays is what releases its slots.
            batch = unpack(reply, frames, self._slots, self.address, self.opened)
        except OSError as error:
            self._warn(f"Shared memory failed ({error}); batches now take the slower socket.")
            self._use_shared_memory = False
            self._send_hello()
            return None
        except (LookupError, TypeError, ValueError) as error:
            # Fail the request, because retrying it on the only server might never end.
            if request := self.requests.pop(reply.id, None):
                message = (
                    f"The server at {self.address} sent a malformed batch: {error!r}. Check that "
                    "it is an unmodified Feedline server, and restart it."
                )
                resolve_future(request.future, ProtocolError(message))
            return None
        if not (request := self.requests.pop(reply.id, None)):
            return None
        server_seconds = batch.seconds.pop("server", 0.0)
        batch.seconds["network"] = max(0.0, arrived_at - request.sent_at - server_seconds)
        request.has_arrived = True
        if batch.compact and not self._options.normalizes_on_device:
            self._normalizer.submit(batch, request.future)
        else:
            resolve_future(request.future, batch)
        return reply

    def _receive_failure(self, reply: messages.Failure) -> messages.Failure | None:
        request = self.requests.pop(reply.id, None)
        if reply.kind == messages.SESSION_LOST:
            if self.error is None or self.is_opening:
                self._send_hello()
        elif reply.kind == messages.DRAINING:
            # The server still answers the requests that it had accepted. The process that
            # replaces it will reply SESSION_LOST.
            self._is_draining = True
            if reply.gpu_lost:
                self._on_gpu_lost(request, reply.message)
        elif _is_backpressure(reply):
            # The server is at its request limit, which happens only while it finishes cancelled
            # requests. Send it nothing more until the next tick.
            self._is_full = True
        elif request:
            if not request.has_arrived:
                resolve_future(request.future, error_named(reply.kind, reply.message))
            return reply
        elif self.opened is None or reply.id == 0:
            self.disable(error_named(reply.kind, reply.message))
        return None

    def _on_gpu_lost(self, request: BatchRequest | None, message: str) -> None:
        self._warn(f"At {self.address}: {message} Its batches are requested again.")
        if request is not None and not request.is_done:
            request.gpu_losses += 1
            # If the batch itself makes CUDA fail, resending it would end server after server.
            if request.gpu_losses >= _MAX_GPU_LOSSES:
                cause = f"A GPU was lost {request.gpu_losses} times during the same batch."
                resolve_future(request.future, ServerError(f"{cause} {message}"))

    def _reconnect(self) -> None:
        # If no descriptors are free, keep the old socket, which ZeroMQ reconnects by itself.
        with suppress(LimitError):
            new = DealerSocket(self.socket.raw.context, self.address, self._options.key)
            self.socket.close()
            self.socket = new
        self._send_hello()

    def _close_slots(self) -> None:
        if self._slots is not None:
            self._slots.close()
            self._slots = None

    def _released_slots(self) -> tuple[int, ...]:
        return self._slots.take_released() if self._slots else ()

    def _send(self, message: messages.Message) -> None:
        frames = framing.encode(message)
        if (size := sum(map(len, frames))) > (limit := self._welcome.max_message_bytes):
            raise LimitError(
                f"A request has {size:,} bytes, and --max-message-bytes of the server at "
                f"{self.address} is {limit:,}. Send less, or raise the limit."
            )
        try:
            self.socket.send(*frames)
        except zmq.Again:
            # A full send queue means a long outage, so reconnect at the next tick.
            self._reconnect_after = 0.0
