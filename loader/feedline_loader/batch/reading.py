"""Reading a batch's samples: on one thread while storage is fast, on many when it is slow."""

import math
import time
from collections.abc import Sequence

import numpy as np

from feedline_loader.blobs import StoredColumn
from feedline_loader.planning.draws import Draws
from feedline_loader.sources.base import Rows, Source
from feedline_loader.storage_time import StorageTimer
from feedline_loader.threads import StoragePool
from feedline_protocol.keyed import Ids, Words

_MAX_PARALLEL_READS = 64
# Reads that wait for less than this stay on one thread, to avoid contention.
_SLOW_SECONDS_PER_SAMPLE = 0.0005
# A slow batch is split into chunks that are read in parallel and each take about this long.
# Prefetching hides such a wait, and smaller chunks would cost more CPU.
_TARGET_SECONDS_PER_CHUNK = 0.04

_read_pool = StoragePool("read-chunk", _MAX_PARALLEL_READS)


class AdaptiveReader:
    """Chooses how many threads read a batch, from a moving average of the wait per sample."""

    def __init__(self, source: Source, columns: Sequence[str]) -> None:
        self._source = source
        self._columns = columns
        self._seconds_per_sample = 0.0

    def read(self, ids: Ids, draws: Draws, seconds: dict[str, float]) -> Rows:
        """Adds the time that it takes to the stages "storage" and "read" in `seconds`."""
        if not self._columns:
            return Rows({})
        if self._source.runs_code:
            return self._run_code(ids, _seeds(draws), seconds)
        rows, per_sample = self._read(ids, seconds)
        self._seconds_per_sample += (per_sample - self._seconds_per_sample) / 2
        return rows

    def reread(self, stored: Rows, ids: Ids, draws: Draws, seconds: dict[str, float]) -> Rows:
        """`stored`, with each row that has an error replaced by the sample that `ids` now names."""
        rows = sorted(stored.errors)
        if self._source.runs_code:
            new = self._run_code(ids[rows], _seeds(draws)[rows], seconds)
        else:
            # The time is not averaged in: for so few samples, it is mostly a read's fixed cost.
            new, _ = self._read(ids[rows], seconds)
        order = np.arange(len(ids))
        order[rows] = len(ids) + np.arange(len(rows))
        columns: dict[str, StoredColumn] = {}
        for name, column in stored.columns.items():
            both = _concatenate([column, new.columns[name]])
            columns[name] = (
                both[order] if isinstance(both, np.ndarray) else [both[i] for i in order]
            )
        return Rows(columns, {rows[row]: reason for row, reason in new.errors.items()})

    def _run_code(self, ids: Ids, seeds: Words, seconds: dict[str, float]) -> Rows:
        """The source spreads the batch over its worker processes, so threads would not help."""
        started_at = time.perf_counter()
        rows = self._source.read_seeded(ids, self._columns, seeds)
        seconds["code"] += time.perf_counter() - started_at
        return rows

    def _read(self, ids: Ids, seconds: dict[str, float]) -> tuple[Rows, float]:
        timer = StorageTimer()
        if self._seconds_per_sample > _SLOW_SECONDS_PER_SAMPLE:
            with timer:
                result = self._read_in_parallel(ids)
        else:
            result = self._timed_read(ids, timer)
        seconds["storage"] += timer.storage
        seconds["read"] += timer.elapsed - timer.storage
        return result

    def _read_in_parallel(self, ids: Ids) -> tuple[Rows, float]:
        count = math.ceil(len(ids) * self._seconds_per_sample / _TARGET_SECONDS_PER_CHUNK)
        chunks = np.array_split(ids, min(count, len(ids), _MAX_PARALLEL_READS))
        results, seconds = zip(*_read_pool.map(self._timed_read, chunks), strict=True)
        errors, first_row = {}, 0
        for rows, chunk in zip(results, chunks, strict=True):
            errors.update({first_row + row: reason for row, reason in rows.errors.items()})
            first_row += len(chunk)
        names = results[0].columns
        columns = {name: _concatenate([rows.columns[name] for rows in results]) for name in names}
        return Rows(columns, errors), float(np.median(seconds))

    def _timed_read(self, ids: Ids, timer: StorageTimer | None = None) -> tuple[Rows, float]:
        """The rows, and the seconds per sample that the thread slept while reading them.

        Large files in the page cache take long too, but more threads would only use more memory.
        Nor would they help with a bucket, whose requests already run on a pool of threads. A mix
        is the exception: it waits for that pool once for each of its sources.
        """
        with timer or StorageTimer() as timer:
            rows = self._source.read(ids, self._columns)
        for_pool = timer.for_pool if self._source.part_counts else 0.0
        return rows, (timer.asleep + for_pool) / len(ids)


def _seeds(draws: Draws) -> Words:
    return draws.substream("source").seeds()


def _concatenate(chunks: list[StoredColumn]) -> StoredColumn:
    arrays = [chunk for chunk in chunks if isinstance(chunk, np.ndarray)]
    if len(arrays) == len(chunks) and len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays)
    return [value for chunk in chunks for value in chunk]
