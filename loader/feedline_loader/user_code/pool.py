"""Loading users' code, and spreading a batch over workers that are replaced when they fail."""

import itertools
import logging
import math
import os
import signal
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import msgspec

from feedline_loader.user_code.commands import Combine, Load
from feedline_loader.user_code.names import check_allowed
from feedline_loader.user_code.processes import PEER_GONE, Parent, Root, Worker, WorkerLost
from feedline_protocol.code import OWNER_FILE, Code, Owner, name_of
from feedline_protocol.errors import RecipeError, ServerError
from feedline_protocol.keyed import Words

log = logging.getLogger("feedline")

# A worker can also be killed from outside, so one failure does not make a sample bad.
_MAX_CRASHES_PER_ITEM = 4
_MAX_HANGS_PER_ITEM = 2
_MAX_FAILURES_BETWEEN_ITEMS = 20
_LOAD_TIMEOUT_FACTOR = 10
_MAX_CHUNK_ITEMS = 64
# Each chunk costs the server's one process time, so cheap samples are not split any further.
_MIN_CHUNK_SECONDS = 0.02
_PROGRESS_SECONDS = 5


@dataclass(frozen=True)
class WorkerOptions:
    count: int = 1
    """The number of workers of each program."""
    timeout: float = 120.0
    """The seconds that one item may take."""
    max_growth: int = 2 << 30
    """The bytes of memory that a worker may gain before it is replaced."""
    allowed_modules: Collection[str] = ()
    private_folder: Path | None = None
    """Only a private server has one. Its owner writes pickles there, and may name any module."""


class Workers:
    """A server's worker processes. No process starts before the first `load`."""

    def __init__(self, options: WorkerOptions | None = None, cores: Executor | None = None) -> None:
        """While a worker computes, it keeps a thread of `cores`, the engine's pool, idle."""
        self.options = options or WorkerOptions()
        self.cores = cores
        self.root = Root()
        self.cpu_seconds = 0.0
        """The CPU time that workers have spent on finished chunks."""
        self._lock = threading.Lock()
        self._programs = weakref.WeakValueDictionary[Hashable, Program]()

    def load(
        self,
        code: Code,
        prepare: Callable[..., object] | None = None,
        *arguments: Any,
        progress: Callable[[str, int, None], None] = lambda *_: None,
    ) -> "Program":
        """Import or unpickle `code` outside the server's process, or raise a FeedlineError.

        `prepare(loaded, *arguments)` then runs there once, and its result takes the place of the
        loaded object. It must be a module-level function, and its arguments plain values.
        Equal calls share a program, whose processes end when the program is collected.
        """
        folder, owner, pickle_path = self.options.private_folder, None, None
        if folder is None:
            check_allowed(code, self.options.allowed_modules)
        else:
            owner = msgspec.msgpack.decode((folder / OWNER_FILE).read_bytes(), type=Owner)
            pickle_path = None if isinstance(code, str) else str(folder / code.file_name)
        load = Load(name_of(code), pickle_path, owner, prepare and _name(prepare), list(arguments))
        place = owner and (tuple(owner.path), owner.working_folder)
        key = (code, load.prepare, msgspec.msgpack.encode(arguments), place)
        with self._lock:
            program = self._programs.get(key)
            if program is None or not program.is_current():
                program = self._programs[key] = Program(self, load)
        program.await_start(progress)
        return program

    def close(self) -> None:
        """Kill every process."""
        self.root.close()


class Program:
    """A loaded object and its workers. Many threads may use it at once."""

    def __init__(self, workers: Workers, load: Load) -> None:
        self.name = load.name
        self._workers, self._options = workers, workers.options
        self._load = load
        self._lock = threading.Lock()
        self._parent: Parent | None = None
        self._file_times: dict[str, int | None] = {}
        self._idle: list[Worker] = []
        self._min_chunk_items = 1
        """For `map_and_combine`, measured on its last chunk."""
        self._threads = ThreadPoolExecutor(self._options.count, thread_name_prefix="user-code")

    def map(
        self, task: Callable[[Any, Any], Any], items: Sequence[Any], seeds: Words
    ) -> tuple[list[Any], dict[int, str]]:
        """Run `task(loaded, item)` on each item in the workers, after seeding with the item's seed.

        `task` must be a module-level function. Items and results are arrays, numbers, text, bytes
        or None, or tuples, lists and dicts of them. Tensors and Pillow images arrive as arrays.

        Returns the results, and by index the user's traceback for each item that failed. Such an
        item's result is None. The results' arrays lie in shared memory, which is reused once they
        have been collected, so copy an array to keep it beyond its batch.
        """
        return self._map(task, items, seeds, None)

    def map_and_combine(
        self,
        task: Callable[[Any, Any, Any], Any],
        combine: Callable[[list[Any], Any], Any],
        argument: Any,
        items: Sequence[Any],
        seeds: Words,
    ) -> tuple[list[Any], dict[int, str]]:
        """Like `map`, but with one result for each chunk of items, which costs far less per item.

        A worker runs `task(loaded, argument, item)` on each item of its chunk, and then
        `combine(values, allocate)` on the values of the items that did not fail. `allocate(size)`
        gives shared memory, which is sent with no copy. A value that `combine` fails on is an error
        of its item.
        """
        return self._map(task, items, seeds, Combine(_name(combine), argument))

    def _map(
        self, task: Callable[..., Any], items: Sequence[Any], seeds: Words, combine: Combine | None
    ) -> tuple[list[Any], dict[int, str]]:
        chunks = min(self._options.count, len(items) // (self._min_chunk_items if combine else 1))
        size = max(1, min(_MAX_CHUNK_ITEMS, math.ceil(len(items) / max(1, chunks))))
        run = partial(self._run_chunk, _name(task), combine)
        futures = {
            start: self._threads.submit(run, items[start:stop], seeds[start:stop].tolist())
            for start, stop in itertools.pairwise(range(0, len(items) + size, size))
        }
        results: list[Any] = []
        errors: dict[int, str] = {}
        for start, future in futures.items():
            chunk_results, chunk_errors = future.result()
            errors.update({start + row: reason for row, reason in chunk_errors.items()})
            results += chunk_results
        return results, errors

    def is_current(self) -> bool:
        """Whether the modules that the program imported are unchanged on disk."""
        return all(_modified_at(path) == known for path, known in self._file_times.items())

    def await_start(self, progress: Callable[[str, int, None], None]) -> None:
        """Load the code. Without reports of progress, a client would blame stalled storage."""
        starting, seconds = self._threads.submit(self._start), 0
        while wait([starting], _PROGRESS_SECONDS).not_done:
            seconds += _PROGRESS_SECONDS
            progress(f"Seconds spent loading {self.name}", seconds, None)
        starting.result()

    def _start(self, dead: Parent | None = None) -> Parent:
        """Load the code, unless a parent other than `dead` has done so."""
        with self._lock:
            if self._parent is None or self._parent is dead:
                if (path := self._load.pickle_path) and not os.path.exists(path):
                    raise RecipeError(
                        f"The recipe refers to the object {self.name}, but does not hold it. "
                        'Build the recipe in this process, or use "module:name".'
                    )
                timeout = _LOAD_TIMEOUT_FACTOR * self._options.timeout
                self._parent = Parent(self._workers.root, self._load, timeout)
                self._file_times = {path: _modified_at(path) for path in self._parent.files}
            return self._parent

    def _run_chunk(
        self, task: str, combine: Combine | None, items: Sequence[Any], seeds: list[int]
    ) -> tuple[list[Any], dict[int, str]]:
        rows, errors = list(range(len(items))), dict[int, str]()
        failures: Counter[int | None] = Counter()
        while True:
            worker = self._take_worker()
            try:
                with _core(self._workers.cores) as release_core:
                    chunk = [items[row] for row in rows], [seeds[row] for row in rows]
                    started_at = time.perf_counter()
                    results, done = worker.run(
                        task, *chunk, self._options.timeout, release_core, combine
                    )
                break
            except WorkerLost as lost:
                row = None if lost.item is None else rows[lost.item]
                failures[row] += 1
                if reason := self._handle_loss(worker, lost, failures[row]):
                    assert row is not None
                    errors[row] = reason
                    rows.remove(row)
            except BaseException:
                worker.kill()
                raise
        seconds = time.perf_counter() - started_at
        self._workers.cpu_seconds += done.cpu_seconds
        if done.memory_growth > self._options.max_growth or done.has_many_files:
            leak = "too many open files" if done.has_many_files else "more than --code-memory"
            log.warning("A worker that runs %s has gained %s, and is replaced.", self.name, leak)
            worker.kill()
        else:
            self._idle.append(worker)
        errors.update({rows[index]: reason for index, reason in done.errors.items()})
        if combine:
            self._min_chunk_items = math.ceil(len(items) * _MIN_CHUNK_SECONDS / seconds)
            return results, errors
        by_row = dict(zip(rows, results, strict=True))
        return [by_row.get(row) for row in range(len(items))], errors

    def _handle_loss(self, worker: Worker, lost: WorkerLost, failures: int) -> str | None:
        """Clean up after a worker. Returns a reason if the item that it ran is a bad sample."""
        code = worker.kill()
        if lost.has_hung:
            event = f"took more than {self._options.timeout:g} seconds (--code-timeout)"
        elif code < 0:
            event = f"crashed ({signal.strsignal(-code)})"
        else:
            event = f"exited with status {code}"
        log.warning("A worker that runs %s %s, and is replaced.", self.name, event)
        if lost.item is None:
            if failures >= _MAX_FAILURES_BETWEEN_ITEMS:
                raise ServerError(
                    f"The workers for {self.name} keep failing before they run it: the last one "
                    f"{event}. Check the server's output and its free memory."
                )
        elif failures >= (_MAX_HANGS_PER_ITEM if lost.has_hung else _MAX_CRASHES_PER_ITEM):
            return f"{self.name} {event} on it, in {failures} workers in a row"
        return None

    def _take_worker(self) -> Worker:
        try:
            return self._idle.pop()
        except IndexError:
            parent = self._start()
        for _ in range(_MAX_CRASHES_PER_ITEM):
            try:
                return Worker(parent)
            except PEER_GONE:
                parent = self._start(dead=parent)
        raise ServerError(
            f"The process that has loaded {self.name} keeps dying. Check the server's free memory."
        )


@contextmanager
def _core(cores: Executor | None) -> Iterator[Callable[[], None]]:
    """Keep one of the pool's threads idle. Yields a function that frees the thread early.

    A worker that may be stuck must free its thread, or it would stop the other clients' batches.
    """
    # These queues are written in C, and cost a fraction of what events do.
    granted, released = SimpleQueue[None](), SimpleQueue[None]()

    def hold() -> None:
        granted.put(None)
        released.get()

    try:
        if cores is not None:
            cores.submit(hold)
            granted.get()
        yield partial(released.put, None)
    finally:
        released.put(None)


def _name(function: Callable[..., object]) -> str:
    return f"{function.__module__}:{function.__qualname__}"


def _modified_at(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
