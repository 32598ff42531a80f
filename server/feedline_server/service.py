"""What the server does with each request. It runs on the loop's thread; work runs on others."""

import logging
import threading
import time
from functools import partial
from typing import Any

import msgspec
import zmq

from feedline_loader.engines.base import Engine
from feedline_loader.engines.steps import Array
from feedline_protocol import framing, messages
from feedline_protocol.errors import FeedlineError, LimitError, ProtocolError
from feedline_protocol.keyed import Ids
from feedline_protocol.recipe import Recipe
from feedline_server.catalog import Catalog, OpenRecipe
from feedline_server.handoff import SlotListener, send_new_slots
from feedline_server.loop import Loop
from feedline_server.options import ServerOptions
from feedline_server.packing import pack
from feedline_server.scheduler import Scheduler, Task
from feedline_server.session import Session
from feedline_server.sessions import Sessions
from feedline_server.slots import Lease

log = logging.getLogger("feedline")

_SECONDS_BETWEEN_PROGRESS = 0.25


class Service:
    def __init__(
        self,
        options: ServerOptions,
        engine: Engine,
        catalog: Catalog,
        router: zmq.Socket[bytes],
        listener: SlotListener | None,
        loop: Loop,
    ) -> None:
        self._options = options
        self._engine = engine
        self._catalog = catalog
        self._router = router
        self._slot_address = listener.address if listener else None
        self._loop = loop
        self._sessions = Sessions(options, router, listener, loop, self._forget)
        # One worker more than the engine can use, to read while the others compute.
        self._scheduler = Scheduler(engine.batches_in_flight(1) + 1)
        self._started = time.monotonic()
        self._samples_served = 0
        loop.watch(router, self._receive)

    def tidy(self) -> None:
        self._sessions.expire()
        self._catalog.evict_idle()

    def stop(self) -> None:
        for session in self._sessions:
            self._sessions.close(session, "the server is stopping")
        self._scheduler.stop(patience=10)

    def _receive(self) -> None:
        route, *frames = self._router.recv_multipart(copy=False)
        id = 0
        try:
            if (size := sum(map(len, frames))) > self._options.max_message_bytes:
                raise LimitError(
                    f"A request has {size:,} bytes, and the server's --max-message-bytes is "
                    f"{self._options.max_message_bytes:,}. Send less, or raise the limit."
                )
            request = framing.decode_request([frame.buffer for frame in frames])
            id = request.id
            self._handle(route.bytes, request)
        except Exception as error:
            self._sessions.send(route.bytes, failure(id, error))

    def _handle(self, route: bytes, request: messages.Request) -> None:
        send = partial(self._sessions.send, route)
        session = self._sessions.find(route)
        if session is not None:
            session.last_heard = time.monotonic()
            if isinstance(request, messages.Fetch | messages.Ping) and session.slots:
                session.slots.release(request.release)
        match request:
            case messages.Status():
                send(messages.StatusReply(request.id, self._status()))
            case messages.Hello():
                send(self._welcome(request.id, self._sessions.start(route, request.name)))
            case _ if session is None:
                send(messages.Failure(request.id, messages.SESSION_LOST, "Send a hello first."))
            case messages.Ping():
                send(messages.Pong(request.id))
            case messages.Open():
                self._start_opening(session, request)
            case messages.Fetch():
                self._queue_fetch(session, request)
            case messages.Cancel():
                session.open_requests -= self._scheduler.cancel(session, request.id)
            case messages.Close():
                self._sessions.close(session, "it said goodbye")

    def _welcome(self, id: int, session: Session) -> messages.Welcome:
        return messages.Welcome(
            id,
            max_message_bytes=int(self._options.max_message_bytes),
            max_open_requests=self._options.max_open_requests,
            slot_socket=self._slot_address,
            slot_token=session.token,
        )

    def _start_opening(self, session: Session, request: messages.Open) -> None:
        if session.is_opening or session.recipe:
            raise ProtocolError("A session opens one recipe. Send a new hello for another.")
        session.is_opening = True
        threading.Thread(target=self._open, args=(session, request), daemon=True).start()

    def _open(self, session: Session, request: messages.Open) -> None:
        last_report = time.monotonic()

        def report(activity: str, done: int, total: int | None) -> None:
            nonlocal last_report
            if time.monotonic() - last_report > _SECONDS_BETWEEN_PROGRESS:
                last_report = time.monotonic()
                progress = messages.Progress(request.id, framing.sendable(activity), done, total)
                self._loop.call_soon(partial(self._answer, session, progress))

        entry = None
        reply: messages.Message
        try:
            recipe = Recipe.from_dict(request.recipe)
            entry = self._catalog.acquire(recipe, request.base, report)
            window = self._engine.batches_in_flight(recipe.batch_size or 1) + 1
            reply = messages.Opened(request.id, entry.maker.info, self._engine.name, window)
        except Exception as error:
            reply = failure(request.id, error)
        self._loop.call_soon(partial(self._finish_opening, session, entry, reply))

    def _finish_opening(
        self, session: Session, entry: OpenRecipe | None, reply: messages.Message
    ) -> None:
        session.is_opening, session.recipe = False, entry
        if session.is_closed:
            self._forget(session)
        self._answer(session, reply)

    def _queue_fetch(self, session: Session, request: messages.Fetch) -> None:
        if session.recipe is None:
            raise ProtocolError("Open a recipe before fetching batches.")
        if session.open_requests >= self._options.max_open_requests:
            raise LimitError(
                f"This client is waiting for {session.open_requests} batches, which is the "
                "server's --max-open-requests. Prefetch less, or raise the limit."
            )
        rows = framing.decode_rows(request.rows)
        session.recipe.maker.check_rows(rows)
        session.open_requests += 1
        make = partial(self._make_batch, session, session.recipe, request.id, rows)
        self._scheduler.submit(session, Task(request.id, len(rows), make))

    def _make_batch(self, session: Session, entry: OpenRecipe, id: int, rows: Ids) -> None:
        lease = Lease(session.slots)
        reply: messages.Message
        try:
            reply, frames = pack(id, entry.maker.make(rows, lease.allocate), lease)
        except Exception as error:
            lease.keep_only(set())
            reply, frames = failure(id, error), []
        self._loop.call_soon(partial(self._deliver, session, reply, frames, lease))

    def _deliver(
        self, session: Session, reply: messages.Message, frames: list[Array], lease: Lease
    ) -> None:
        session.open_requests -= 1
        if isinstance(reply, messages.BatchReply) and not session.is_closed:
            session.samples_served += len(reply.names)
            session.bad_samples += len(reply.bad)
            self._samples_served += len(reply.names)
            reply = self._with_slots(session, reply, lease)
        self._answer(session, reply, frames)

    def _with_slots(
        self, session: Session, reply: messages.BatchReply, lease: Lease
    ) -> messages.BatchReply:
        if session.slots is None or session.slot_channel is None:
            return reply
        try:
            send_new_slots(session.slot_channel, lease.slots)
        except OSError:
            self._sessions.close(session, "it takes no more shared memory")
        session.slots.hand_over(lease.slots)
        warnings = []
        if lease.shortage and not session.warned_of_shortage:
            session.warned_of_shortage = True
            warnings.append(
                f"Shared memory is short ({lease.shortage}), so some batches travel as ZeroMQ "
                "frames, which is slower. Keep fewer batches, or give the server more."
            )
            log.warning(warnings[0])
        return msgspec.structs.replace(
            reply, retired=session.slots.take_retired(), warnings=tuple(warnings)
        )

    def _answer(self, session: Session, reply: messages.Message, frames: Any = ()) -> None:
        if not session.is_closed:
            self._sessions.send(session.route, reply, frames)

    def _forget(self, session: Session) -> None:
        self._scheduler.forget(session)
        entry, session.recipe = session.recipe, None
        if entry is not None:
            self._catalog.release(entry)

    def _status(self) -> dict[str, Any]:
        return {
            "engine": self._engine.name,
            "threads": self._engine.threads,
            "uptime_seconds": time.monotonic() - self._started,
            "samples_served": self._samples_served,
            "cpu_seconds": time.process_time(),
            "open_recipes": len(self._catalog),
            "shared_memory_bytes": self._sessions.budget.used,
            "clients": [
                {
                    "name": session.name,
                    "samples_served": session.samples_served,
                    "bad_samples": session.bad_samples,
                    "open_requests": session.open_requests,
                    "transport": "shared memory" if session.slots else "frames",
                }
                for session in self._sessions
            ],
        }


def failure(id: int, error: Exception) -> messages.Failure:
    if isinstance(error, FeedlineError):
        return messages.Failure(id, type(error).__name__, framing.sendable(str(error)))
    log.error("A request failed", exc_info=error)
    message = f"The server failed with {error!r}. Its log has the details."
    return messages.Failure(id, "ServerError", framing.sendable(message))
