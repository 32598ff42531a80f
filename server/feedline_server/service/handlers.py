"""What the server does with each message. Handlers run on the event loop and must not block."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import zmq

from feedline_loader.engines.base import Engine
from feedline_loader.engines.dali.pipelines import drop_idle_pipelines
from feedline_loader.threads import thread_limit_error
from feedline_protocol import framing, messages
from feedline_protocol.errors import LimitError, ProtocolError, RecipeError
from feedline_protocol.recipe import Recipe
from feedline_server.monitoring.memory import HeapTrimmer
from feedline_server.net.endpoint import Endpoint
from feedline_server.net.loop import Loop
from feedline_server.net.supervisor_link import SupervisorLink
from feedline_server.options import ServerOptions
from feedline_server.service.budget import Budget
from feedline_server.service.catalog import Catalog, OpenRecipe
from feedline_server.service.fetch import BatchRequest, RequestRunner
from feedline_server.service.scheduler import Scheduler
from feedline_server.service.sessions import Session, Sessions, failure_reply
from feedline_server.service.sharing import BatchSharing
from feedline_server.shared_memory.fd_passing import SlotListener

_PROGRESS_INTERVAL_SECONDS = 0.25
_HOUSEKEEPING_INTERVAL_SECONDS = 0.5
_READ_BYTES_PER_THREAD = 256 << 20


@dataclass
class Service:
    options: ServerOptions
    engine: Engine
    catalog: Catalog
    endpoint: Endpoint
    listener: SlotListener | None
    loop: Loop
    named_recipes: Mapping[str, Recipe]
    warnings: tuple[str, ...]
    """What every client is told about this server, besides the engine's warnings."""
    link: SupervisorLink | None
    is_draining: bool = False

    def __post_init__(self) -> None:
        self._budget = Budget(self.engine.threads)
        self._sessions = Sessions(
            self.options, self.endpoint, self.listener, self._budget, self.loop, self._free
        )
        # One extra worker plans or packs a batch while the other workers keep the engine busy.
        workers = self.engine.batches_in_flight(1) + 1
        read_memory = self.options.read_memory or _READ_BYTES_PER_THREAD * self.engine.threads
        self._scheduler = Scheduler(workers, self._budget.readers, read_memory)
        self._started_at = self._next_housekeeping = time.monotonic()
        self._heap = HeapTrimmer()
        self._served = 0
        self._sharing = BatchSharing(self.options.share_window)
        self._runner = RequestRunner(
            self._sessions, self._scheduler, self._sharing, self.loop, self.engine
        )
        self._opens_in_progress = 0
        self.loop.watch(self.endpoint.socket, self._receive)

    def run_housekeeping_if_due(self) -> None:
        if (now := time.monotonic()) < self._next_housekeeping:
            return
        self._next_housekeeping = now + _HOUSEKEEPING_INTERVAL_SECONDS
        self._sessions.expire()
        self.catalog.evict_idle()
        self._sharing.expire()
        if drop_idle_pipelines():
            self._heap.schedule_trim()
        served, self._served = self._served, self._sessions.counter.served
        self._heap.trim_if_needed(
            is_busy=bool(self._served - served or self._opens_in_progress or self.open_requests)
        )
        self._sessions.counter.record_reading()
        for session in self._sessions:
            session.counter.record_reading()

    @property
    def open_requests(self) -> int:
        return sum(session.open_requests for session in self._sessions)

    @property
    def has_lost_gpu(self) -> bool:
        return self._sessions.has_lost_gpu

    def stop(self, timeout: float) -> None:
        for session in self._sessions:
            self._sessions.close(session, "the server is stopping")
        self._scheduler.stop(timeout)

    def _receive(self) -> None:
        route, frames = self.endpoint.receive()
        parts = [frame.buffer for frame in frames]
        try:
            if (size := sum(map(len, frames))) > self.options.max_message_bytes:
                raise LimitError(
                    f"A request has {size:,} bytes, and the server's --max-message-bytes is "
                    f"{self.options.max_message_bytes:,}. Send less, or raise the limit."
                )
            self._handle(route, framing.decode_request(parts), frames[0])
        except Exception as error:
            self._sessions.send(route, failure_reply(framing.id_of(parts), error))

    def _handle(self, route: bytes, message: messages.Request, frame: zmq.Frame) -> None:
        session = self._sessions.find(route)
        if session is not None:
            session.last_heard = time.monotonic()
            if isinstance(message, (messages.Fetch, messages.Ping)) and session.slots:
                session.slots.release(message.release)
        send = partial(self._sessions.send, route)
        is_stopping = self.is_draining or self.has_lost_gpu
        may_run_while_draining = session and isinstance(message, (messages.Cancel, messages.Close))
        match message:
            case messages.Fetch() if session and not is_stopping:
                self._handle_fetch(session, message)
            case messages.Status():
                of_all_processes = self.link.reply.status if self.link else None
                send(messages.StatusReply(message.id, of_all_processes or self.status()))
            case messages.Lookup():
                send(messages.Found(message.id, self._named_recipe(message.name).to_dict()))
            case _ if is_stopping and not may_run_while_draining:
                send(messages.Failure(message.id, messages.DRAINING, "The server is stopping."))
            case messages.Hello():
                # A peer whose connection has ended gets no session, which would only time out.
                if connection := self.endpoint.connections.of_frame(frame):
                    welcome = self._sessions.start(route, message, connection)
                    processes = self.link.assignment.processes if self.link else ()
                    send(msgspec.structs.replace(welcome, processes=processes))
            case _ if session is None:
                send(messages.Failure(message.id, messages.SESSION_LOST, "Send a hello first."))
            case messages.Ping():
                send(messages.Pong(message.id))
            case messages.Open():
                self._handle_open(session, message)
            case messages.Cancel():
                session.open_requests -= self._scheduler.cancel(session, message.id)
            case messages.Close():
                self._sessions.close(session, "it closed its session")

    def _named_recipe(self, name: str) -> Recipe:
        if name not in self.named_recipes:
            raise RecipeError(
                f"The server has no recipe named {name[:200]!r}; its --config defines "
                f"{', '.join(map(repr, self.named_recipes)) or 'none'}. To load a path, make a "
                "Recipe, for example with presets.imagenet_train(path, batch_size=64)."
            )
        return self.named_recipes[name]

    def _handle_open(self, session: Session, message: messages.Open) -> None:
        if session.is_opening or session.recipe:
            raise ProtocolError("A session opens one recipe. Send a new hello to open another.")
        # A scan continues after its session closes, so scans are counted separately from sessions.
        if self._opens_in_progress >= self.options.max_clients:
            raise LimitError(
                f"{self._opens_in_progress} recipes are being opened, which is the server's "
                "--max-clients. Try again later, or raise the limit."
            )
        self._budget.check_new_recipe()
        try:
            threading.Thread(target=self._open_recipe, args=(session, message), daemon=True).start()
        except RuntimeError:
            raise thread_limit_error() from None
        self._opens_in_progress += 1
        session.is_opening = True

    def _open_recipe(self, session: Session, message: messages.Open) -> None:
        last_report = time.monotonic()

        def report(activity: str, done: int, total: int | None) -> None:
            nonlocal last_report
            if time.monotonic() - last_report > _PROGRESS_INTERVAL_SECONDS:
                last_report = time.monotonic()
                progress = messages.Progress(message.id, framing.sendable(activity), done, total)
                self.loop.call_soon(partial(self._sessions.reply, session, progress))

        entry = None
        reply: messages.Message
        try:
            recipe = Recipe.from_dict(message.recipe)
            source = msgspec.json.encode(recipe.source), message.base
            waiting = "waiting for other data sets to be opened"
            with self._budget.scanning(source, lambda count: report(waiting, count, None)):
                entry = self.catalog.acquire(recipe, message.base, report, message.data_id)
            rows = min(recipe.batch_size or 1, entry.builder.info.source_count)
            # A client needs memory for two batches: one being built, and one that it holds.
            session.min_bytes = 2 * entry.builder.min_batch_bytes(rows)
            window = self.engine.batches_in_flight(recipe.batch_size or 1) + 1
            builder = entry.builder
            warnings = tuple(map(framing.sendable, self.engine.warnings + self.warnings))
            reply = messages.Opened(
                message.id, builder.info, self.engine.name, window, builder.finishings, warnings
            )
        except Exception as error:
            reply = failure_reply(message.id, error)
        self.loop.call_soon(partial(self._on_open_done, session, entry, reply))

    def _on_open_done(
        self, session: Session, entry: OpenRecipe | None, reply: messages.Message
    ) -> None:
        self._opens_in_progress -= 1
        if entry is not None:
            try:
                self._check_memory(session)
            except (LimitError, OSError) as error:
                self.catalog.release(entry)
                entry, reply = None, failure_reply(reply.id, error)
        session.is_opening, session.recipe = False, entry
        if session.is_closed:
            self._free(session)
        self._sessions.reply(session, reply)

    def _check_memory(self, newcomer: Session) -> None:
        """A lone client is always admitted, since refusing it would protect nobody."""
        if others := [session for session in self._sessions if session.recipe]:
            promised = sum(other.min_bytes for other in others if not other.counter.served)
            self._budget.check_memory(newcomer.min_bytes, promised)

    def _handle_fetch(self, session: Session, message: messages.Fetch) -> None:
        if (recipe := session.recipe) is None:
            raise ProtocolError("Open a recipe before fetching batches.")
        if session.open_requests >= self.options.max_open_requests:
            # Keep "--max-open-requests" in the text: older clients detect this error by it.
            text = (
                f"This client is waiting for {session.open_requests} batches, which is the "
                "server's --max-open-requests. Prefetch less, or raise the limit."
            )
            refusal = messages.Failure(message.id, LimitError.__name__, text, busy=True)
            self._sessions.reply(session, refusal)
            return
        rows = framing.decode_rows(message.rows)
        recipe.builder.check_rows(rows)
        session.open_requests += 1
        shared = self._sharing.find(recipe.id, rows, session.token)
        request = BatchRequest(
            session, recipe, message.id, rows, message.compact, message.edits, shared
        )
        self._runner.submit(request)

    def _free(self, session: Session) -> None:
        """Release everything that a closed session still holds."""
        self._scheduler.remove_client(session)
        self._sharing.remove_client(session.token)
        self._heap.schedule_trim()
        if session.recipe is not None:
            self.catalog.release(session.recipe)
            session.recipe = None

    def status(self) -> dict[str, Any]:
        return {
            "engine": self.engine.name,
            "draining": self.is_draining,
            "failure": "gpu lost" if self.has_lost_gpu else None,
            "named_recipes": list(self.named_recipes),
            "threads": self.engine.threads,
            "hw_decoder_load": self.options.hw_decoder_load,
            "uptime_seconds": time.monotonic() - self._started_at,
            **self._sessions.counter.status(),
            "batches_shared": self._sharing.batches_shared,
            "cache": {
                name: int(getattr(self.engine.cache, name, 0))
                for name in ("capacity", "used", "hits", "misses")
            },
            "cpu_seconds": time.process_time() + self.catalog.worker_cpu_seconds,
            "open_recipes": len(self.catalog),
            "shared_memory_bytes": self._sessions.shared_memory.used,
            "clients": [
                {
                    "name": session.name,
                    **session.counter.status(),
                    "open_requests": session.open_requests,
                    "transport": "shared memory" if session.slots else "frames",
                }
                for session in self._sessions
            ],
        }
