"""A server's life: set up, serve until told to stop, and leave nothing behind."""

import logging
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import platformdirs

from feedline_loader.cores import available_cores
from feedline_loader.engines.choice import choose_engine
from feedline_loader.limits import DataLimits
from feedline_loader.roots import Roots
from feedline_loader.sources.base import SourceContext
from feedline_protocol.errors import ServerError
from feedline_protocol.keyed import key_of
from feedline_server.catalog import Catalog
from feedline_server.endpoint import Endpoint
from feedline_server.handoff import SlotListener
from feedline_server.loop import Loop
from feedline_server.options import ServerOptions
from feedline_server.service import Service

log = logging.getLogger("feedline")

_TICK_SECONDS = 0.2


def serve(
    options: ServerOptions,
    on_ready: Callable[[list[str]], None],
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Until SIGINT, SIGTERM or `should_stop`. Call it on the main thread."""
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    # Each client costs two sockets and a descriptor for each of its slots.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    # While one thread parses a long list, the others must not wait 5 ms after each system call.
    sys.setswitchinterval(0.0005)

    context = source_context(options)
    choice = choose_engine(
        options.device,
        options.engine,
        options.threads or available_cores(),
        options.hw_decoder_load,
        options.cache,
    )
    engine = choice.engine
    log.info("Engine %s on %d threads, because %s", engine.name, engine.threads, choice.reason)
    if options.cache and engine.cache is None:
        log.warning("--cache is not used: it belongs to the tuned CPU path")
    with ExitStack() as stack:
        loop = stack.enter_context(closing(Loop()))
        endpoint = stack.enter_context(closing(Endpoint(options, loop)))
        listener = None
        if options.shared_memory:
            listener = stack.enter_context(closing(_slot_listener(options, endpoint)))
        catalog = Catalog(context, engine, options.max_recipes)
        service = Service(options, engine, catalog, endpoint.socket, listener, loop)
        stack.callback(service.stop)
        on_ready(endpoint.addresses)
        while not (stopping.is_set() or should_stop()):
            next_tick = time.monotonic() + _TICK_SECONDS
            while (left := next_tick - time.monotonic()) > 0.001:
                loop.run_once(left)
            service.tidy()
    log.info("Stopped")


def source_context(options: ServerOptions) -> SourceContext:
    for root in options.root or [""]:
        if not os.path.isdir(root):
            raise ServerError(f"--root {root!r} is not a folder. Name the one that holds the data.")
    roots = Roots(options.root)
    return SourceContext(
        roots=roots,
        base=roots.paths[0],
        cache_dir=Path(options.cache_dir or platformdirs.user_cache_dir("feedline")),
        limits=DataLimits(options.max_pixels, options.max_record_bytes, options.max_batch_bytes),
    )


def _slot_listener(options: ServerOptions, endpoint: Endpoint) -> SlotListener:
    path = None
    if options.socket_dir:
        # A restarted server takes over its own file, and no other server's.
        name = key_of(os.uname().nodename, *endpoint.addresses)
        path = Path(options.socket_dir).absolute() / f"feedline-{name:016x}.slots"
    try:
        return SlotListener(path, options.permissions)
    except OSError as error:
        raise ServerError(
            f"Cannot make the shared-memory socket {path}: {error}. Choose another --socket-dir."
        ) from None
