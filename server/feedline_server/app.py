"""Running a server: set it up, serve until it is told to stop, drain, and clean up."""

import logging
import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from feedline_loader.cores import available_cores, cgroup_folders
from feedline_loader.engines.base import Engine
from feedline_loader.engines.select import choose_engine
from feedline_loader.images.pillow import configure_pillow
from feedline_loader.limits import DataLimits
from feedline_loader.sources.base import SourceContext
from feedline_loader.storage.entry_point_store import EntryPointStore
from feedline_loader.storage.object_store.client import ObjectStoreClient, driver_for
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.roots import Roots
from feedline_loader.user_code.pool import WorkerOptions, Workers
from feedline_protocol.errors import ServerError
from feedline_protocol.keyed import key_of
from feedline_protocol.recipe import Recipe
from feedline_server.lifecycle import catch_stop_signals, raise_open_file_limit
from feedline_server.monitoring.memory import limit_malloc_arenas, spare_bytes
from feedline_server.monitoring.metrics import MetricsServer
from feedline_server.monitoring.status import GPU_LOST_EXIT_STATUS
from feedline_server.net.endpoint import Endpoint
from feedline_server.net.loop import Loop
from feedline_server.net.supervisor_link import SupervisorLink
from feedline_server.options import ServerOptions, default_cache_dir, host_and_port
from feedline_server.service.catalog import Catalog
from feedline_server.service.handlers import Service
from feedline_server.shared_memory.fd_passing import SlotListener
from feedline_server.shared_memory.memfd import probe_memfd

log = logging.getLogger("feedline")

_TICK_SECONDS = 0.2
_MIN_STOP_SECONDS = 0.5
# Only long enough to refuse the open requests, since a lost GPU cannot answer them.
_GPU_LOST_DRAIN_SECONDS = 1.0


def serve(
    options: ServerOptions,
    on_ready: Callable[[list[str]], None],
    should_stop: Callable[[], bool] = lambda: False,
    named_recipes: Mapping[str, Recipe] | None = None,
    link: SupervisorLink | None = None,
    private_folder: str | None = None,
) -> int:
    """Serve until SIGINT, SIGTERM, `should_stop` or a lost GPU, drain, and return the exit status.

    Call it on the main thread. `link` is given if this is one GPU's process under a supervisor.
    With `private_folder`, the server runs any code that its clients ask for.
    """
    signals = catch_stop_signals()
    raise_open_file_limit()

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
        endpoint = stack.enter_context(
            closing(Endpoint(options, loop, link.assignment if link else None))
        )
        listener, warnings = None, tuple[str, ...]()
        spare = max(0, spare_bytes(cgroup_folders("memory")))
        if engine.cache is not None and options.cache > spare:
            warnings += (
                f"--cache is {options.cache:,} bytes, but this machine or container has only "
                f"{spare:,} to spare, so the server may be killed as the cache fills. "
                "Lower --cache, or give the server more memory",
            )
            log.warning(warnings[-1])
        if options.shared_memory and (error := probe_memfd()):
            warnings += (f"No shared memory ({error}), so batches take the slower socket",)
            log.warning(warnings[-1])
        elif options.shared_memory:
            names = [link.assignment.socket_name] if link else endpoint.addresses
            listener = stack.enter_context(closing(_open_slot_listener(options, names)))
        workers = stack.enter_context(closing(_code_workers(options, engine, private_folder)))
        catalog = Catalog(replace(context, workers=workers), engine, options.max_recipes)
        service = Service(
            options, engine, catalog, endpoint, listener, loop, named_recipes or {}, warnings, link
        )

        def tick(seconds: float) -> None:
            if metrics is not None:
                metrics.update(service.status())
            if link is not None:
                link.own_status = service.status()
            loop.run_for(seconds)
            service.run_housekeeping_if_due()

        deadline = 0.0
        # Workers need a moment to return from DALI, even if the drain timeout has passed.
        stack.callback(lambda: service.stop(max(_MIN_STOP_SECONDS, deadline - time.monotonic())))
        tick(0)
        on_ready(endpoint.addresses)
        while not (signals or should_stop() or service.has_lost_gpu):
            tick(_TICK_SECONDS)
        seconds = _GPU_LOST_DRAIN_SECONDS if service.has_lost_gpu else options.drain_timeout
        deadline = time.monotonic() + seconds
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
    return GPU_LOST_EXIT_STATUS if service.has_lost_gpu else 0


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
        limits=DataLimits(
            options.max_pixels,
            options.max_record_bytes,
            options.max_batch_bytes,
            options.window_memory,
        ),
    )


def _code_workers(options: ServerOptions, engine: Engine, private_folder: str | None) -> Workers:
    count = options.code_workers or engine.threads
    folder = Path(private_folder) if private_folder else None
    settings = WorkerOptions(
        count, options.code_timeout, options.code_memory, options.allow_code, folder
    )
    # More workers than threads are for code that waits, so they do not take the engine's turns.
    if count > engine.threads:
        return Workers(settings)
    return Workers(settings, engine.thread_pool or ThreadPoolExecutor(engine.threads))


def _open_slot_listener(options: ServerOptions, names: list[str]) -> SlotListener:
    path = None
    if options.socket_dir:
        # The name is stable across restarts, so a server replaces only its own stale socket file.
        name = key_of(os.uname().nodename, *names)
        path = Path(options.socket_dir).absolute() / f"feedline-{name:016x}.slots"
    try:
        return SlotListener(path, options.permissions)
    except OSError as error:
        raise ServerError(
            f"Cannot make the shared-memory socket {path}: {error}. Choose another --socket-dir."
        ) from None
