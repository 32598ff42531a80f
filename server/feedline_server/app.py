"""Running a server: set it up, serve until it is told to stop, drain, and clean up."""

import logging
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from feedline_loader.cores import available_cores
from feedline_loader.engines.select import choose_engine
from feedline_loader.images.pillow import configure_pillow
from feedline_loader.limits import DataLimits
from feedline_loader.sources.base import SourceContext
from feedline_loader.storage.entry_point_store import EntryPointStore
from feedline_loader.storage.object_store.client import ObjectStoreClient, driver_for
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import ServerError
from feedline_protocol.keyed import key_of
from feedline_protocol.recipe import Recipe
from feedline_server.monitoring.memory import limit_malloc_arenas
from feedline_server.monitoring.metrics import MetricsServer
from feedline_server.net.endpoint import Endpoint
from feedline_server.net.loop import Loop
from feedline_server.options import ServerOptions, default_cache_dir, host_and_port
from feedline_server.service.catalog import Catalog
from feedline_server.service.handlers import Service
from feedline_server.shared_memory.fd_passing import SlotListener
from feedline_server.shared_memory.memfd import probe_memfd

log = logging.getLogger("feedline")

_TICK_SECONDS = 0.2
_MIN_STOP_SECONDS = 0.5


def serve(
    options: ServerOptions,
    on_ready: Callable[[list[str]], None],
    should_stop: Callable[[], bool] = lambda: False,
    named_recipes: Mapping[str, Recipe] | None = None,
) -> None:
    """Serve until SIGINT, SIGTERM or `should_stop`, then drain. Call it on the main thread."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    # Raise the soft limit on open files: it is often only 1,024, and it caps the number of clients.
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))

    # Switch threads more often than Python's default of 5 ms. Otherwise, while one thread parses a
    # long list file, every other thread waits 5 ms for the GIL after each system call.
    sys.setswitchinterval(0.0005)

    configure_pillow(options.max_pixels)
    threads = options.threads or available_cores()
    limit_malloc_arenas(threads)
    context = source_context(options)
    engine, reason = choose_engine(
        options.device,
        options.engine,
        threads,
        options.hw_decoder_load,
        options.cache,
        EntryPointStore(context.cache_dir, options.entry_points),
        options.decode_memory,
    )
    log.info("Engine %s on %d threads, because %s", engine.name, engine.threads, reason)
    for warning in engine.warnings:
        log.warning(warning)
    with ExitStack() as stack:
        metrics = None
        if options.metrics:
            metrics = stack.enter_context(closing(MetricsServer(*host_and_port(options.metrics))))
            log.info("Metrics at %s/metrics", metrics.url)
        loop = stack.enter_context(closing(Loop()))
        endpoint = stack.enter_context(closing(Endpoint(options, loop)))
        listener = None
        if options.shared_memory and (error := probe_memfd()):
            log.warning("No shared memory (%s), so batches take the slower socket", error)
        elif options.shared_memory:
            listener = stack.enter_context(closing(_open_slot_listener(options, endpoint)))
        catalog = Catalog(context, engine, options.max_recipes)
        service = Service(options, engine, catalog, endpoint, listener, loop, named_recipes or {})

        def tick(seconds: float) -> None:
            if metrics is not None:
                metrics.update(service.status())
            loop.run_for(seconds)
            service.run_housekeeping()

        deadline = 0.0
        # Workers need a moment to return from DALI, even if the drain timeout has passed.
        stack.callback(lambda: service.stop(max(_MIN_STOP_SECONDS, deadline - time.monotonic())))
        tick(0)
        on_ready(endpoint.addresses)
        while not (signals or should_stop()):
            tick(_TICK_SECONDS)
        deadline = time.monotonic() + options.drain_timeout
        service.is_draining = True
        log.info("Draining %d open requests", service.open_requests)
        while service.open_requests and time.monotonic() < deadline:
            tick(_TICK_SECONDS)
            if len(signals) > 1:  # A second signal ends the drain at once.
                deadline = 0.0
        if service.open_requests:
            log.warning("Leaving %d requests unanswered", service.open_requests)
        tick(0)
        endpoint.flush_deadline = deadline
    log.info("Stopped")


def source_context(options: ServerOptions) -> SourceContext:
    for root in options.root or [""]:
        if is_url(root):
            driver_for(root.partition(":")[0])
        elif not os.path.isdir(root):
            raise ServerError(f"--root {root!r} is not a folder. Pass the folder with the data.")
    cache_dir = Path(options.cache_dir or default_cache_dir())
    roots = Roots(options.root, ObjectStoreClient(cache_dir, options.disk_cache))
    return SourceContext(
        roots=roots,
        base=roots.paths[0],
        cache_dir=cache_dir,
        limits=DataLimits(options.max_pixels, options.max_record_bytes, options.max_batch_bytes),
    )


def _open_slot_listener(options: ServerOptions, endpoint: Endpoint) -> SlotListener:
    path = None
    if options.socket_dir:
        # The name is stable across restarts, so a server replaces only its own stale socket file.
        name = key_of(os.uname().nodename, *endpoint.addresses)
        path = Path(options.socket_dir).absolute() / f"feedline-{name:016x}.slots"
    try:
        return SlotListener(path, options.permissions)
    except OSError as error:
        raise ServerError(
            f"Cannot make the shared-memory socket {path}: {error}. Choose another --socket-dir."
        ) from None
