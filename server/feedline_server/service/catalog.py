"""The recipes that are open. Clients with equal recipes or sources share them."""

import contextlib
import hashlib
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

import msgspec

from feedline_loader.batch.aspect_buckets import assign_buckets
from feedline_loader.batch.builder import BatchBuilder
from feedline_loader.engines.base import Engine
from feedline_loader.ops.call import load_calls
from feedline_loader.sources import open_source
from feedline_loader.sources.base import Source, SourceContext
from feedline_loader.sources.mix import parts_of
from feedline_loader.sources.sampling.info import read_sampling_info
from feedline_loader.sources.sampling.values import ValueReader
from feedline_loader.sources.shards.unpacked import evict_copies
from feedline_loader.storage.cache_files import ReportProgress
from feedline_loader.user_code.pool import Program
from feedline_protocol import sources as specs
from feedline_protocol.attachments import attachments
from feedline_protocol.errors import FeedlineError, LimitError
from feedline_protocol.framing import sendable
from feedline_protocol.ops import Call
from feedline_protocol.recipe import Recipe
from feedline_protocol.selection import select

_IDLE_TIMEOUT_SECONDS = 120
_WAIT_REPORT_SECONDS = 1.0
_EVICTION_INTERVAL_SECONDS = 600

log = logging.getLogger("feedline")


@dataclass(eq=False)
class _SharedSource:
    """A source that recipes share. It is closed once no open recipe or request refers to it."""

    source: Source
    context: SourceContext
    cache_warnings: list[str]

    def __post_init__(self) -> None:
        source = self.source
        identity = [source.listing_digest, source.content_digest, ascii(source.classes)]
        identity += [column.digest for column in source.table_columns.values()]
        self.data_id = _digest(identity).hex()[:32]
        weakref.finalize(self, source.close)


@dataclass(eq=False)
class OpenRecipe:
    key: Hashable
    builder: BatchBuilder
    shared_source: _SharedSource
    has_calls: bool
    has_attachments: bool
    users: int = 1
    id: int = field(default_factory=itertools.count().__next__)
    idle_since: float = field(default_factory=time.monotonic)


class _ScanLock:
    """Lets one client scan a source while other clients wait and receive the scan's progress."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: list[ReportProgress] = []
        self._reported_at = 0.0

    @contextlib.contextmanager
    def hold(self, progress: ReportProgress) -> Iterator[None]:
        self._listeners.append(progress)
        started_at = time.monotonic()
        while not self._lock.acquire(timeout=_WAIT_REPORT_SECONDS):
            if (now := time.monotonic()) - self._reported_at > _WAIT_REPORT_SECONDS:
                activity = "Seconds waited for another client to open the same data"
                progress(activity, int(now - started_at), None)
        try:
            yield
        finally:
            self._listeners.remove(progress)
            self._lock.release()

    def report(self, activity: str, done: int, total: int | None) -> None:
        self._reported_at = time.monotonic()
        for listener in list(self._listeners):
            listener(activity, done, total)


class Catalog:
    def __init__(self, context: SourceContext, engine: Engine, max_recipes: int) -> None:
        self._context = context
        self._engine = engine
        self._max_recipes = max_recipes
        self._lock = threading.Lock()
        self._recipes: list[OpenRecipe] = []
        self._sources = weakref.WeakValueDictionary[Hashable, _SharedSource]()
        """Maps a source key to its newest version, and (key, data id) to each open version."""
        self._next_eviction = 0.0
        self._scan_locks = weakref.WeakValueDictionary[Hashable, _ScanLock]()

    @property
    def worker_cpu_seconds(self) -> float:
        return self._context.workers.cpu_seconds

    def __len__(self) -> int:
        return len(self._recipes)

    def acquire(
        self, recipe: Recipe, base: str | None, progress: ReportProgress, data_id: str = ""
    ) -> OpenRecipe:
        """May scan the source for minutes, so it must not run on the event loop.

        With a `data_id`, prefers that version of the data to the current version.
        """
        programs = load_calls(recipe, self._context.workers, progress)
        spec = msgspec.structs.replace(recipe.source, split=None)
        folder, keep_damaged = self._context.base / (base or "."), recipe.on_error != "raise"
        source_key = (_digest(spec), folder, keep_damaged)
        with self._lock:
            scan = self._scan_locks.setdefault(source_key, _ScanLock())
        context = replace(
            self._context, base=folder, keep_damaged=keep_damaged, progress=scan.report
        )
        with scan.hold(progress):
            shared = self._find_source(source_key, spec, context, data_id)
            entry = self._find_or_create(recipe, shared, programs, scan.report)
        if time.monotonic() >= self._next_eviction:
            # Evict unpacked copies of compressed shards only now that the source is open, so that
            # the copies that this recipe needs count as in use.
            self._next_eviction = time.monotonic() + _EVICTION_INTERVAL_SECONDS
            evict_copies(context.cache_dir)
        return entry

    def release(self, entry: OpenRecipe) -> None:
        with self._lock:
            entry.users -= 1
            entry.idle_since = time.monotonic()
            if entry.has_attachments and not entry.users:
                # Each holds a copy of the trainer's data, and a data set that changes in every
                # epoch leaves one behind each time. Keep only the newest.
                self._recipes = [
                    e for e in self._recipes if e.users or e is entry or not e.has_attachments
                ]

    def evict_idle(self) -> None:
        cutoff = time.monotonic() - _IDLE_TIMEOUT_SECONDS
        with self._lock:
            self._recipes = [e for e in self._recipes if e.users or e.idle_since > cutoff]

    def _find_source(
        self, key: Hashable, spec: specs.Source, context: SourceContext, data_id: str
    ) -> _SharedSource:
        """The version of the source that `data_id` names if available, or else the newest version.

        This lets a job that reconnects keep its list of samples after the data has changed. The
        older version comes from memory, or else from the index on disk.
        """
        wanted = self._sources.get((key, data_id))
        if wanted and wanted.source.is_intact():
            return wanted
        if data_id and not wanted:
            with contextlib.suppress(FeedlineError):
                stored = self._open_source(spec, replace(context, keep_stale=True))
                if stored.data_id == data_id:
                    self._sources[key, data_id] = stored
                    self._sources.setdefault(key, stored)
                    return stored
        newest = self._sources.get(key)
        if newest is None or not newest.source.is_current():
            try:
                newest = self._open_source(spec, context)
            except FeedlineError:
                if wanted:
                    return wanted
                raise
            self._sources[key] = self._sources[key, newest.data_id] = newest
        return wanted if wanted and newest.data_id != data_id else newest

    def _open_source(self, spec: specs.Source, context: SourceContext) -> _SharedSource:
        with self._lock:
            # Check --max-recipes before the scan, which can take minutes.
            self._evict_if_full()
        warnings: list[str] = []

        def warn(message: str) -> None:
            if (message := sendable(message)) not in warnings:
                warnings.append(message)
                log.warning(message, extra={"is_in_reply": True})

        context = replace(context, warn=warn)
        return _SharedSource(open_source(spec, context), context, warnings)

    def _find_or_create(
        self,
        recipe: Recipe,
        shared: _SharedSource,
        programs: dict[Call, Program],
        progress: ReportProgress,
    ) -> OpenRecipe:
        # The key omits settings such as `batch_size` and `shuffle`, which only decide which rows a
        # client asks for. Recipes that differ only in such settings share one builder.
        # It has the programs, because a name means another function once its module has changed.
        fields = _digest([recipe.fields, recipe.sampling]), *programs.values()
        key = (shared, recipe.source.split, fields, recipe.seed, recipe.on_error == "raise")
        with self._lock:
            for entry in self._recipes:
                if entry.key == key:
                    entry.users += 1
                    return entry
            self._evict_if_full()
        source = shared.source
        reader = ValueReader(source, recipe.source, replace(shared.context, progress=progress))
        sampling = read_sampling_info(reader, recipe.sampling)
        selection = select(
            recipe, source.count, source.part_counts, sampling.members, sampling.weights
        )
        limits, buckets = self._context.limits, assign_buckets(reader, recipe)
        builder = BatchBuilder(recipe, source, self._engine, limits, selection, programs, buckets)
        info = sampling.added_to(builder.info, b"" if buckets is None else buckets.tobytes())
        builder.info = msgspec.structs.replace(
            info,
            warnings=(*info.warnings, *shared.cache_warnings),
            data_id=shared.data_id,
            folders=tuple(part.folder for part in parts_of(source)),
        )
        with self._lock:
            self._evict_if_full()
            has_attachments = any(attachments(recipe))
            self._recipes.append(OpenRecipe(key, builder, shared, bool(programs), has_attachments))
            return self._recipes[-1]

    def _evict_if_full(self) -> None:
        if len(self._recipes) < self._max_recipes:
            return
        idle = [entry for entry in self._recipes if not entry.users]
        if not idle:
            raise LimitError(
                f"{len(self._recipes)} recipes are in use, which is the server's --max-recipes. "
                "Close some loaders, or raise the limit."
            )
        self._recipes.remove(min(idle, key=lambda entry: entry.idle_since))


def _digest(part: object) -> bytes:
    """A key that distinguishes 1 from 1.0, which are equal in Python but give different dtypes."""
    return hashlib.sha256(msgspec.json.encode(part)).digest()
