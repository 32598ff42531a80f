"""Running one recipe's jobs on the tuned CPU engine: in chunks, on the engine's threads."""

import math
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from feedline_loader.engines.cpu.decode import CachedDecoder, DecodePlan
from feedline_loader.engines.cpu.libjpeg import decode_and_resample
from feedline_loader.engines.cpu.transform import (
    KernelPass,
    run_kernel,
    sole_kernel_pass,
    transform_view,
)
from feedline_loader.engines.dali.pipelines import PipelinePool
from feedline_loader.engines.decode_memory import DecodeMemory, split_rows, window_bytes
from feedline_loader.images.splicing import EntryPoints
from feedline_loader.planning.steps import ImageJob, Output
from feedline_protocol.ops import Decode

Result = TypeVar("Result")

# Each chunk costs some time in Python, so chunks are as large as these limits allow.
_MIN_CHUNK_ROWS = 16
# A chunk's pixels should still be in the processor's cache when they are resized.
_MAX_CHUNK_BYTES = 12 << 20

_Seconds = tuple[float, float]
"""The time that a chunk took to decode, and to transform."""


def min_chunks(rows: int, threads: int) -> int:
    return max(1, min(threads, rows // _MIN_CHUNK_ROWS))


@dataclass
class ChunkRunner:
    """A `Runner`. It fuses decoding and transforming into one call of the kernel where it can."""

    workers: Executor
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
    ) -> list[_Seconds]:
        """Each thread holds only one decoded image at a time, so a chunk can be of any length."""
        files, ((name, view),) = list(job.images), job.views.items()
        # All NumPy calls come before the scan, which evicts NumPy's code from the CPU's cache.
        output, slices = outputs[name], self._slices(job)
        row_bytes = window_bytes(kernel_pass.step.window, op.channels)
        largest = np.maximum.reduceat(row_bytes, [rows.start for rows in slices]).tolist()
        chunks = [
            (rows, size, kernel_pass.select(rows), output[rows])
            for rows, size in zip(slices, largest, strict=True)
        ]
        points = self.decoder.scanner.entry_points(files)
        if points.count(None) == len(points):
            return self._run_in_stages(job, outputs, points)
        skipped: list[int] = []

        def run_chunk(rows: slice, size: int, chunk_pass: KernelPass, target: Output) -> _Seconds:
            with self.memory.reserve(size):
                started_at = time.perf_counter()
                left, decode = decode_and_resample(
                    files[rows], points[rows], op.exif, chunk_pass, view.output_format, target
                )
            skipped.extend(rows.start + row for row in left)
            return decode, time.perf_counter() - started_at - decode

        seconds = self._run_all(partial(run_chunk, *chunk) for chunk in chunks)
        if rows := sorted(skipped):
            rest, rest_points = [output[row] for row in rows], [points[row] for row in rows]
            seconds += self._run_in_stages(job.select(rows), {name: rest}, rest_points)
        return seconds

    def _run_in_stages(
        self, job: ImageJob, outputs: dict[str, Output], points: EntryPoints | None = None
    ) -> list[_Seconds]:
        """Decode all of a chunk's images, or take them from the cache, and then transform them."""
        if job.decode is None:
            return self._transform(job, outputs)
        plan = self.decoder.plan(job, job.decode, points)
        if cached := plan.job_if_all_cached():
            return self._transform(cached, outputs)
        max_bytes = min(_MAX_CHUNK_BYTES, self.memory.capacity // self.threads)
        chunks = split_rows(plan.decoded_bytes(), max_bytes, self._max_rows(job))
        return self._run_all(
            partial(self._decode_then_transform, plan, outputs, *chunk) for chunk in chunks
        )

    def _decode_then_transform(
        self, plan: DecodePlan, outputs: dict[str, Output], rows: slice, size: int
    ) -> _Seconds:
        with self.memory.reserve(size):
            started_at = time.perf_counter()
            chunk = self.decoder.decode(plan, rows)
            decode = time.perf_counter() - started_at
            return decode, _time(self._transform_chunk, chunk, outputs, rows)

    def _transform(self, job: ImageJob, outputs: dict[str, Output]) -> list[_Seconds]:
        tasks: list[Callable[[], object]]
        if kernel_pass := _sole_pass(job):
            ((name, view),) = job.views.items()
            images, output, output_format = job.images, outputs[name], view.output_format
            tasks = [
                partial(
                    run_kernel, images[rows], kernel_pass.select(rows), output_format, output[rows]
                )
                for rows in self._slices(job)
            ]
        else:
            tasks = [
                partial(self._transform_chunk, job.select(rows), outputs, rows)
                for rows in self._slices(job)
            ]
        return [(0.0, seconds) for seconds in self._run_all(partial(_time, t) for t in tasks)]

    def _transform_chunk(self, chunk: ImageJob, outputs: dict[str, Output], rows: slice) -> None:
        for name, view in chunk.views.items():
            transform_view(self.transform_pool, name, chunk.images, view, outputs[name][rows])

    def _run_all(self, tasks: Iterable[Callable[[], Result]]) -> list[Result]:
        futures = list(map(self.workers.submit, tasks))
        # Even after a failure, no thread may still be writing when the outputs are reused. Waiting
        # for the last chunk first wakes this thread least often.
        for future in reversed(futures):
            future.exception()
        return [future.result() for future in futures]

    def _slices(self, job: ImageJob) -> list[slice]:
        step = self._max_rows(job)
        return [slice(start, start + step) for start in range(0, len(job), step)]

    def _max_rows(self, job: ImageJob) -> int:
        return math.ceil(len(job) / min_chunks(len(job), self.threads))


def _sole_pass(job: ImageJob) -> KernelPass | None:
    view, *other_views = job.views.values()
    return None if other_views else sole_kernel_pass(view)


def _time(function: Callable[..., object], *arguments: object) -> float:
    started_at = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started_at
