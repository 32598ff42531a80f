"""Running one recipe's jobs on the tuned CPU engine: in chunks, on the engine's threads."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from feedline_loader.engines.cpu.decode import CachedDecoder, DecodePlan
from feedline_loader.engines.cpu.libjpeg import decode_and_resample
from feedline_loader.engines.cpu.thread_pool import ThreadPool
from feedline_loader.engines.cpu.transform import (
    KernelPass,
    Seconds,
    run_kernel,
    sole_kernel_pass,
    transform_view,
)
from feedline_loader.engines.dali.pipelines import PipelinePool
from feedline_loader.engines.decode_memory import (
    DecodeMemory,
    rows_at_once,
    split_rows,
    window_bytes,
)
from feedline_loader.images.splicing import EntryPoints
from feedline_loader.planning.steps import ImageJob, Output
from feedline_protocol.ops import Decode

Result = TypeVar("Result")

# Each chunk costs some time in Python, so chunks are as large as these limits allow.
_MIN_CHUNK_ROWS = 16
# A chunk's pixels should still be in the processor's cache when they are resized.
_MAX_CHUNK_BYTES = 12 << 20


def min_chunks(rows: int, threads: int) -> int:
    return max(1, min(threads, rows // _MIN_CHUNK_ROWS))


@dataclass
class ChunkRunner:
    """A `Runner`. It fuses decoding and transforming into one call of the kernel where it can."""

    workers: ThreadPool
    threads: int
    memory: DecodeMemory
    decoder: CachedDecoder
    transform_pool: PipelinePool

    def __call__(self, job: ImageJob, outputs: dict[str, Output]) -> dict[str, float]:
        op = job.decode
        if op and not (op.reduced or self.decoder.cache) and (kernel_pass := _sole_pass(job)):
            seconds = self._run_fused(job, op, outputs, kernel_pass)
        else:
            seconds = self._run_in_stages(job, outputs)
        decode, transform = map(sum, zip(*seconds, strict=True))
        return {"decode": decode, "transform": transform}

    def _run_fused(
        self, job: ImageJob, op: Decode, outputs: dict[str, Output], kernel_pass: KernelPass
    ) -> list[Seconds]:
        """One call of the kernel, in which each thread holds one decoded image at a time."""
        ((name, view),) = job.views.items()
        output, output_format, scanner = outputs[name], view.output_format, self.decoder.scanner
        row_bytes = window_bytes(kernel_pass.step.window, op.channels)
        count, size = rows_at_once(row_bytes, self.memory.capacity, self._min_chunks(job))

        def run(points: EntryPoints | None) -> tuple[list[int], Seconds]:
            threads, store = (self.workers.queue, count), scanner.store_handle
            with self.memory.reserve(size):
                return decode_and_resample(
                    job.images, points, op.exif, kernel_pass, output_format, output, threads, store
                )

        rows, seconds = run(None)
        if len(rows) == len(job):  # Some files are new or damaged, or none is a baseline JPEG.
            points = scanner.entry_points(job.images)
            if any(each is not None for each in points):
                rows, seconds = run(points)
            if len(rows) == len(job):
                return self._run_in_stages(job, outputs, points)
        if not rows:
            return [seconds]
        rest = [output[row] for row in rows]
        return [seconds, *self._run_in_stages(job.select(rows), {name: rest})]

    def _run_in_stages(
        self, job: ImageJob, outputs: dict[str, Output], points: EntryPoints | None = None
    ) -> list[Seconds]:
        """Decode all of a chunk's images, or take them from the cache, and then transform them."""
        if job.decode is None:
            return self._transform(job, outputs)
        plan = self.decoder.plan(job, job.decode, points)
        if cached := plan.job_if_all_cached():
            return self._transform(cached, outputs)
        max_bytes = min(_MAX_CHUNK_BYTES, self.memory.capacity // self.threads)
        chunks = split_rows(plan.decoded_bytes(), max_bytes, self._max_rows(job))
        decode = partial(self._decode_then_transform, plan, outputs)
        return _results(
            [self.memory.submit(self.workers, size, partial(decode, rows)) for rows, size in chunks]
        )

    def _decode_then_transform(
        self, plan: DecodePlan, outputs: dict[str, Output], rows: slice
    ) -> Seconds:
        started_at = time.perf_counter()
        chunk = self.decoder.decode(plan, rows)
        decode = time.perf_counter() - started_at
        return decode, _time(self._transform_chunk, chunk, outputs, rows)

    def _transform(self, job: ImageJob, outputs: dict[str, Output]) -> list[Seconds]:
        if kernel_pass := _sole_pass(job):
            ((name, view),) = job.views.items()
            threads = self.workers.queue, self._min_chunks(job)
            _, seconds = run_kernel(
                job.images, kernel_pass, view.output_format, outputs[name], threads=threads
            )
            return [seconds]
        step = self._max_rows(job)
        futures = [
            self.workers.submit(_time, self._transform_chunk, job.select(rows), outputs, rows)
            for rows in (slice(start, start + step) for start in range(0, len(job), step))
        ]
        return [(0.0, seconds) for seconds in _results(futures)]

    def _transform_chunk(self, chunk: ImageJob, outputs: dict[str, Output], rows: slice) -> None:
        for name, view in chunk.views.items():
            transform_view(self.transform_pool, name, chunk.images, view, outputs[name][rows])

    def _min_chunks(self, job: ImageJob) -> int:
        return min_chunks(len(job), self.threads)

    def _max_rows(self, job: ImageJob) -> int:
        return math.ceil(len(job) / self._min_chunks(job))


def _results(futures: list[Future[Result]]) -> list[Result]:
    # Even after a failure, no thread may still be writing when the outputs are reused. Waiting
    # for the last chunk first wakes this thread least often.
    for future in reversed(futures):
        future.exception()
    return [future.result() for future in futures]


def _sole_pass(job: ImageJob) -> KernelPass | None:
    view, *other_views = job.views.values()
    return None if other_views else sole_kernel_pass(view)


def _time(function: Callable[..., object], *arguments: object) -> float:
    started_at = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started_at
