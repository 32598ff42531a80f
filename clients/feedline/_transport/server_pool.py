"""Spreads a loader's requests over its servers: load balancing, failover, hedging and timeouts.

This module decides when a server counts as lost and which server gets a request. The messages
exchanged with one server are in `session`.
"""

import math
import os
import re
import sys
import threading
import time
import warnings
from collections import deque
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import zmq
from msgspec.structs import replace

from feedline._checkpoint.state import data_differences
from feedline._distributed.ranks import Ranks, node_ranks
from feedline._transport.descriptors import (
    DESCRIPTORS_PER_POOL,
    DESCRIPTORS_PER_SERVER,
    require_descriptors,
)
from feedline._transport.discovery import ConnectionOptions, ServerDiscovery
from feedline._transport.gpu_processes import address_of, choose_processes
from feedline._transport.normalizer import Normalizer
from feedline._transport.private_server import PrivateServer
from feedline._transport.session import BatchRequest, ServerSession, resolve_future
from feedline._transport.socket import WakeupPipe, no_answer_error
from feedline._transport.unpacking import ReceivedBatch
from feedline_protocol import messages
from feedline_protocol.errors import (
    FeedlineError,
    FeedlineWarning,
    RecipeError,
    ServerError,
    ServerUnavailableError,
    StateError,
)
from feedline_protocol.framing import encode_rows
from feedline_protocol.keyed import Ids
from feedline_protocol.recipe import Recipe

Result = TypeVar("Result")

LOST_AFTER_SECONDS = 3.0
_OUTAGE_WARNING_SECONDS = 1.5
_SILENT_SERVER_GRACE_SECONDS = 1.0
_OPENING_SERVER_GRACE_SECONDS = 5.0
_MIN_HEDGE_SECONDS = 1.0
_HEDGE_SLOWDOWN_FACTOR = 4
_LATENCY_SMOOTHING = 0.2
_IDLE_LATENCY_DECAY_PER_SECOND = 0.8
_TICK_SECONDS = 0.25
_WAIT_POLL_SECONDS = 0.1
_PROGRESS_INTERVAL_SECONDS = 2.0
_OPENING_NOTICE_SECONDS = 10.0
# Extra file descriptors, for starting a private server and for receiving shared-memory slots.
_SPARE_DESCRIPTORS = 8

# So that a trainer with several loaders is told only once of each server's fallbacks.
_server_warnings_issued: set[str] = set()


@dataclass(eq=False)
class _Server:
    """A session, and the pool's estimate of that server's health and speed."""

    session: ServerSession
    listed_as: str | None = None
    """If this is one GPU's process: the address of the server that it belongs to."""
    latency: float = 0.0
    """A moving average of the seconds per batch while the server had work; 0 if unknown."""
    reported_error: str = ""
    """The last error that the user was warned of, so that retries do not repeat the warning."""
    _busy_since: float | None = None

    def reset_latency(self) -> None:
        self.latency, self._busy_since = 0.0, None

    @property
    def is_alive(self) -> bool:
        return self.session.has_answered and self.session.silent_seconds < LOST_AFTER_SECONDS

    @property
    def is_ready(self) -> bool:
        return self.is_alive and self.session.is_open

    @property
    def busy_seconds(self) -> float:
        """How long the server has been working on its next batch."""
        return 0.0 if self._busy_since is None else time.monotonic() - self._busy_since

    def expected_wait(self) -> tuple[float, int]:
        """A sort key: the seconds until a new request is answered, then the queue's length."""
        queued = len(self.session.requests)
        return (queued + 1) * max(self.latency, self.busy_seconds), queued

    def send(self, request: BatchRequest) -> None:
        self.session.send_request(request)
        self._busy_since = self._busy_since or time.monotonic()

    def record_batch(self) -> None:
        weight = _LATENCY_SMOOTHING if self.latency else 1
        self.latency += (self.busy_seconds - self.latency) * weight
        self._busy_since = time.monotonic()

    def withdraw_done_requests(self) -> None:
        for request in self.session.withdraw_done():
            if not request.future.cancelled():
                # Another server answered first, so this server's latency is at least the time it
                # has spent.
                self.latency = max(self.latency, self.busy_seconds)
        self._busy_since = (self._busy_since or time.monotonic()) if self.session.requests else None

    def tick(self, seconds: float) -> None:
        self.session.tick(seconds)
        if self._busy_since is None:
            # Decay an idle server's latency, so that a once-slow server is eventually tried again.
            self.latency *= _IDLE_LATENCY_DECAY_PER_SECOND**seconds


class ServerPool:
    """A loader's connection to all of its servers.

    The public methods run on the trainer's threads. One background thread, `_run`, owns the
    sockets. A request stays pending until it is done, and is sent again whenever no live
    server is working on it. That rule alone implements failover.

    If a server has a process for each GPU, the pool also connects to this rank's processes, and
    sends its requests there. The server's own address, at which any live process answers, is then
    used only while none of those is ready.
    """

    def __init__(
        self,
        options: ConnectionOptions,
        recipe: Recipe,
        ranks: Ranks,
        expected: messages.DatasetInfo | None,
        preferred_gpu: str | None = None,
    ) -> None:
        """If `expected` is given, every server must have that data set.

        `preferred_gpu` is the UUID of the trainer's GPU.
        """
        self._ranks, self._preferred_gpu = ranks, preferred_gpu
        self._options = options
        self._expected = expected
        self._pid = os.getpid()
        self._private: PrivateServer | None = None
        addresses, base = options.addresses, None
        for_servers = DESCRIPTORS_PER_SERVER * max(1, len(addresses))
        require_descriptors(DESCRIPTORS_PER_POOL + for_servers + _SPARE_DESCRIPTORS)
        if options.is_private:
            self._private = PrivateServer.acquire(options.server_options, self._node, preferred_gpu)
            self._attached_files = self._private.hand_over(recipe)
            addresses, base = (self._private.address,), options.working_folder
        self._discovery = ServerDiscovery(addresses, options.lookup)
        self._open_request = messages.Open(
            0, recipe.to_dict(), base, expected.data_id if expected else ""
        )
        self.dataset: Future[messages.DatasetInfo] = Future()
        """The data set's description, once the servers have opened the recipe."""
        self._submitted: deque[BatchRequest] = deque()
        self._pending: list[BatchRequest] = []
        self._warnings: deque[str] = deque(maxlen=100)
        self._progress: messages.Progress | None = None
        self._fatal_error: FeedlineError | None = None
        self._is_closing = self._lookup_was_failing = False
        self._seconds_since_first_open = 0.0
        self._seconds_polled = 0.0
        """How long the background thread has run. A slow finalizer may block it for seconds."""
        self._wakeup = WakeupPipe()
        self._normalizer = Normalizer()
        # Each pool has its own context, because ZeroMQ's process-wide context is unusable after a
        # fork.
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._servers = [self._connect(address) for address in self._discovery.addresses]
        """Replaced, never changed in place, because the trainer's threads read the list."""
        self._thread = threading.Thread(target=self._run, name="feedline", daemon=True)
        self._thread.start()

    @property
    def has_failed(self) -> bool:
        return self._fatal_error is not None

    def prefetch_depth(self) -> int:
        """How many open requests keep all the ready servers busy."""
        replies = [server.session.opened for server in self._servers_in_use()]
        return max(2, sum(opened.window for opened in replies if opened))

    def fetch(self, rows: Ids) -> Future[ReceivedBatch]:
        """Request a batch."""
        request = BatchRequest(encode_rows(rows), Future())
        self._submitted.append(request)
        self._wakeup.wake()
        if self._fatal_error is not None:
            resolve_future(request.future, self._fatal_error)
        return request.future

    def cancel(self, future: Future[ReceivedBatch]) -> None:
        """Withdraw a request. Does nothing in a forked child, since the request is the parent's."""
        if os.getpid() == self._pid:
            future.cancel()

    def wait_or_cancel(self, future: Future[ReceivedBatch]) -> ReceivedBatch:
        """Wait for a batch. If that fails, withdraw the request, or it would delay later ones."""
        try:
            return self.wait(future)
        except BaseException:
            self.cancel(future)
            raise

    def wait(self, future: Future[Result]) -> Result:
        """Return the future's result, or raise once no server has answered for the timeout.

        The timeout runs only during this call, so a trainer that is busy elsewhere never trips it.
        """
        if os.getpid() != self._pid:
            raise ServerUnavailableError(
                "This iterator was started before a fork. Start a new `for` loop in this process."
            )
        timeout = self._options.timeout
        outage_seconds, has_warned_of_outage = 0.0, False
        seconds_to_stall_warning, progress = timeout, self._progress
        started_at = time.monotonic()
        next_progress_at = started_at + 1
        while True:
            with suppress(FutureTimeoutError):
                future.exception(_WAIT_POLL_SECONDS)
            is_done = future.done()
            self._issue_warnings()
            if is_done:
                return future.result()
            silent_seconds = self._silent_seconds()
            # The part of the servers' silence that falls within this call.
            outage_seconds = min(outage_seconds + _WAIT_POLL_SECONDS, silent_seconds)
            if silent_seconds >= LOST_AFTER_SECONDS:
                if outage_seconds >= timeout:
                    raise self._outage_cause() or no_answer_error(str(self._discovery), timeout)
                is_long = min(outage_seconds, self._seconds_polled) >= _OUTAGE_WARNING_SECONDS
                if is_long and not has_warned_of_outage:
                    has_warned_of_outage = True
                    cause = self._outage_cause() or f"No server answers at {self._discovery}."
                    self.queue_warning(f"{cause} Waiting up to {timeout:g} seconds.")
                continue
            if progress != self._progress:
                seconds_to_stall_warning, progress = timeout, self._progress
            seconds_to_stall_warning -= _WAIT_POLL_SECONDS
            if seconds_to_stall_warning < 0:
                seconds_to_stall_warning = math.inf
                self.queue_warning(self._describe_stall())
            if time.monotonic() > next_progress_at and (opening := self._awaited_opens()):
                if progress:
                    _print_progress(progress)
                    next_progress_at = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
                elif time.monotonic() - started_at > _OPENING_NOTICE_SECONDS:
                    print(f"feedline: waiting for {opening} to open the data", file=sys.stderr)
                    next_progress_at = time.monotonic() + _OPENING_NOTICE_SECONDS

    def queue_warning(self, message: str) -> None:
        """Queue a warning for `wait` to issue on the trainer's thread, where it can be filtered."""
        if message not in self._warnings.copy():
            self._warnings.append(message)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._is_closing = True
        self._wakeup.wake()
        # Garbage collection can call this method on the background thread itself.
        if threading.current_thread() is not self._thread:
            self._thread.join(10)

    @cached_property
    def _node(self) -> Ranks:
        return node_ranks(self._ranks)

    def _servers_in_use(self) -> list[_Server]:
        """The ready servers, except those for which one of this rank's own processes is ready."""
        ready = [server for server in self._servers if server.is_ready]
        if len(ready) > 1:
            bypassed = {server.listed_as for server in ready}
            return [server for server in ready if server.session.address not in bypassed]
        return ready

    def _silent_seconds(self) -> float:
        """The time since any usable server last answered; infinite if there is none."""
        sessions = [server.session for server in self._servers]
        usable = [session for session in sessions if session.has_answered and not session.error]
        return min((session.silent_seconds for session in usable), default=math.inf)

    def _outage_cause(self) -> FeedlineError | None:
        for server in self._servers:
            if error := server.session.error or server.session.socket.suspected_auth_error:
                return error
        return self._discovery.lookup_error

    def _issue_warnings(self) -> None:
        if self._private is not None:
            self._warnings.extend(self._private.take_warnings())
        with suppress(IndexError):
            while self._warnings:
                warnings.warn(self._warnings.popleft(), FeedlineWarning, stacklevel=1)

    def _awaited_opens(self) -> str:
        """The addresses of the servers that are opening the recipe; "" if any server is ready."""
        if any(server.is_ready for server in self._servers):
            return ""
        sessions = [server.session for server in self._servers if server.is_alive]
        return ", ".join(session.address for session in sessions if session.is_opening)

    def _describe_stall(self) -> str:
        seconds = f"{self._options.timeout:g} seconds"
        if opening := self._awaited_opens():
            return (
                f"The server at {opening} answers, but has made no progress in opening the data "
                f"for {seconds}. Its storage may be stalled. Still waiting."
            )
        return (
            f"A server answers at {self._discovery}, but has given no batch for {seconds}. Its "
            "storage may be stalled, your own code in it may hang, it may be overloaded, or the "
            "link may be slow. Still waiting."
        )

    def _run(self) -> None:
        """The background thread's loop. The methods below run on that thread."""
        error: FeedlineError = ServerError("The loader was closed before this batch arrived.")
        try:
            self._discovery.start(self._wakeup.wake)
            last_tick, is_starting = time.monotonic(), True
            self._watch_sockets()
            while not self._is_closing:
                self._poll()
                elapsed = time.monotonic() - last_tick
                # This loop runs twice per batch, so after startup the upkeep waits for a tick.
                if is_starting or elapsed >= _TICK_SECONDS:
                    self._update_servers()
                    if elapsed >= _TICK_SECONDS:
                        # Capped, so that a pause of this process is not a server's silence.
                        self._tick(min(elapsed, 2 * _TICK_SECONDS))
                        last_tick = time.monotonic()
                    self._check_sessions()
                    self._watch_sockets()
                    is_starting = not self.dataset.done()
                self._assign_requests()
                if len(self._servers) > 1:
                    self._hedge_slow_requests()
        except FeedlineError as raised:
            error = raised
        except Exception as raised:
            error = ServerError(f"The connection to the servers failed with {raised!r}.")
            error.__cause__ = raised
        finally:
            self._shut_down(error)

    def _connect(self, address: str, listed_as: str | None = None) -> _Server:
        request, warn = self._open_request, self.queue_warning
        owner = None
        if listed_as is not None:
            sessions = (server.session for server in self._servers)
            owner = next(session for session in sessions if session.address == listed_as)
        session = ServerSession(
            self._context, address, request, self._options, warn, self._normalizer, owner
        )
        return _Server(session, listed_as)

    def _watch_sockets(self) -> None:
        """Call after anything that may add, drop or reconnect a server."""
        self._by_socket = {server.session.socket.raw: server for server in self._servers}
        self._poller = zmq.Poller()
        for source in (self._wakeup.reader.fileno(), *self._by_socket):
            self._poller.register(source, zmq.POLLIN)

    def _poll(self) -> None:
        for source, _ in self._poller.poll(int(1000 * _TICK_SECONDS)):
            if server := self._by_socket.get(source):
                self._receive(server)
            else:
                self._wakeup.drain()

    def _receive(self, server: _Server) -> None:
        if not server.is_alive:
            # The length of an outage says nothing about the server's speed.
            server.reset_latency()
        reply = server.session.receive()
        match reply:
            case messages.Progress():
                self._progress = reply
            case messages.Opened():
                self._progress = None
                server.reset_latency()
                self._check_data_and_engine(server.session, reply.dataset)
                self._relay_warnings(server.listed_as or server.session.address, reply.warnings)
            case messages.BatchReply():
                server.record_batch()
        if self._private is not None and isinstance(reply, messages.BatchReply | messages.Failure):
            self._private.reset_restart_count()

    def _relay_warnings(self, address: str, texts: tuple[str, ...]) -> None:
        # A private server's warnings arrive through its file.
        for text in () if self._private else texts:
            if (message := f"Server at {address}: {text}") not in _server_warnings_issued:
                _server_warnings_issued.add(message)
                self.queue_warning(message)

    def _check_data_and_engine(self, session: ServerSession, dataset: messages.DatasetInfo) -> None:
        if self._expected is None:
            # From now on, ask every server for this version of the data, even if files are added
            # later.
            self._expected = dataset
            self._open_request = replace(self._open_request, data_id=dataset.data_id)
            for server in self._servers:
                server.session.open_request = self._open_request
        if differences := data_differences(self._expected, dataset, "where the run began", "there"):
            message = f"The server at {session.address} has other data: {differences[0]}."
            session.disable(
                StateError(f"{message} Restore the data, or give all servers the same copy.")
            )
            self.queue_warning(f"{message} It is not used.")
        replies = [server.session.opened for server in self._servers]
        # The number in a name such as "dali-gpu:1" only says which GPU the engine is on.
        if len(engines := {re.sub(r":\d+", "", each.engine) for each in replies if each}) > 1:
            self.queue_warning(
                f"The servers run different engines ({', '.join(sorted(engines))}), so pixels "
                "depend slightly on which server made a batch. Give them all the same --device "
                "and --engine."
            )

    def _update_servers(self) -> None:
        """Connect to newly discovered servers, and drop the servers that are no longer listed."""
        listed, error = self._wanted_addresses(), self._discovery.lookup_error
        if isinstance(error, RecipeError) and not self._servers and not self.dataset.done():
            raise error
        if error and self._servers and not self._lookup_was_failing:
            self.queue_warning(f"{error} The servers that are already known stay in use.")
        self._lookup_was_failing = error is not None
        known = {server.session.address: server for server in self._servers}
        for address, listed_as in listed.items():
            if address not in known:
                self._servers = [*self._servers, self._connect(address, listed_as)]
        # Keep using a removed server until a listed one is ready.
        is_replaced = not listed or any(known[name].is_ready for name in known.keys() & listed)
        for address, server in known.items():
            if address not in listed and (is_replaced or not server.is_ready):
                self._servers = [other for other in self._servers if other is not server]
                server.session.close(notify=server.is_alive)

    def _wanted_addresses(self) -> dict[str, str | None]:
        """The listed addresses and those of this rank's processes, each with its `listed_as`."""
        listed = self._discovery.addresses
        wanted: dict[str, str | None] = dict.fromkeys(listed)
        for session in [server.session for server in self._servers]:
            if session.processes and session.address in listed:
                for process in choose_processes(session.processes, self._preferred_gpu, self._node):
                    wanted.setdefault(address_of(process, session.address), session.address)
        return wanted

    def _tick(self, seconds: float) -> None:
        self._seconds_polled += seconds
        if self._private is not None:
            self._private.restart_if_dead()
        for server in self._servers:
            was_alive, address = server.is_alive, server.session.address
            server.tick(seconds)
            if was_alive and not server.is_alive:
                self.queue_warning(f"The server at {address} has stopped answering.")
            error = server.session.error
            # A StateError means that the server's data differs, which `_check_data_and_engine` has
            # already warned about.
            is_new = str(error) != server.reported_error and not isinstance(error, StateError)
            if error and is_new and self.dataset.done():
                server.reported_error = str(error)
                self.queue_warning(f"The server at {address} is not used for now. {error}")
        if any(server.session.opened for server in self._servers):
            self._seconds_since_first_open += seconds

    def _check_sessions(self) -> None:
        """Finish starting up once every server has opened the recipe, or soon after the first has.

        During startup, any server's error is fatal. Afterwards that server is only left out, unless
        no server with the right data remains. One GPU's process is always only left out.
        """
        listed = [server for server in self._servers if server.listed_as is None]
        errors = [server.session.error for server in listed if server.session.error]
        if self.dataset.done():
            have_all_failed = len(errors) == len(listed) and not self._servers_in_use()
            if errors and have_all_failed and isinstance(errors[0], StateError):
                raise errors[0]
        elif errors:
            raise errors[0]
        elif opened := [server.session.opened for server in self._servers if server.session.opened]:
            bypassed = {server.listed_as for server in self._servers if server.session.opened}
            late = [
                server
                for server in self._servers
                if not (server.session.opened or server.session.error)
                and server.session.address not in bypassed
            ]
            is_opening = any(server.is_alive for server in late)
            grace = _OPENING_SERVER_GRACE_SECONDS if is_opening else _SILENT_SERVER_GRACE_SECONDS
            if not late or self._seconds_since_first_open >= grace:
                for server in late:
                    self.queue_warning(_describe_late(server))
                self.dataset.set_result(opened[0].dataset)

    def _assign_requests(self) -> None:
        """Send each request that no live server holds to the server expected to answer first."""
        while self._submitted:
            self._pending.append(self._submitted.popleft())
        for server in self._servers:
            server.withdraw_done_requests()
        self._pending = [request for request in self._pending if not request.is_done]
        # A lost server keeps its requests, because it may reconnect and still answer them.
        in_flight = _requests_of([server for server in self._servers if server.is_alive])
        for request in self._pending:
            if request not in in_flight:
                free = [each for each in self._servers_in_use() if each.session.has_capacity]
                if not free:
                    return
                min(free, key=_Server.expected_wait).send(request)

    def _hedge_slow_requests(self) -> None:
        """Also send a stalled server's requests to an idle server. The first reply is used."""
        ready = self._servers_in_use()
        for idle in [server for server in ready if not server.session.requests]:
            limit = max(_MIN_HEDGE_SECONDS, _HEDGE_SLOWDOWN_FACTOR * idle.latency)
            stalled = [server for server in ready if server.busy_seconds > limit]
            healthy = [server for server in ready if server not in stalled]
            overdue = _requests_of(stalled) - _requests_of(healthy)
            for request in self._pending:
                if request in overdue and idle.session.has_capacity:
                    idle.send(request)

    def _shut_down(self, error: FeedlineError) -> None:
        self._fatal_error = error
        self._discovery.stop()
        self._normalizer.stop()
        for server in self._servers:
            server.session.close(notify=server.is_alive)
        resolve_future(self.dataset, error)
        for request in [*self._pending, *self._submitted.copy()]:
            resolve_future(request.future, error)
        self._context.term()
        self._wakeup.close()
        if self._private is not None:
            self._private.release(self._attached_files)


def _describe_late(server: _Server) -> str:
    address = server.session.address
    state = "is still opening the data" if server.is_alive else "does not answer"
    if server.listed_as is None:
        return f"The server at {address} {state}. Starting without it."
    message = (
        f"This rank's GPU process at {address} {state}. Until it is ready, whichever process "
        f"answers at {server.listed_as} is used."
    )
    advice = " If ports are mapped or filtered, set the server's --first-gpu-port and open those."
    return message if server.is_alive else message + advice


def _print_progress(progress: messages.Progress) -> None:
    total = f" of {progress.total:,}" if progress.total else ""
    print(f"feedline: {progress.activity}: {progress.done:,}{total}", file=sys.stderr)


def _requests_of(servers: list[_Server]) -> set[BatchRequest]:
    return {request for server in servers for request in server.session.requests.values()}
