"""The DALI engine, which runs every step in a DALI graph, on a GPU or on the CPU."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from feedline_loader.engines.base import Runner
from feedline_loader.engines.cuda_driver import Gpu
from feedline_loader.engines.dali.decoding import DaliDecodingEngine
from feedline_loader.engines.dali.graph import run_graph
from feedline_loader.engines.dali.pipelines import DeviceConfig, PipelinePool
from feedline_loader.engines.decode_memory import (
    DEFAULT_DECODE_MEMORY,
    DecodeMemory,
    split_rows,
    window_bytes,
)
from feedline_loader.engines.scanner import Scanner
from feedline_loader.images.splicing import Spliced, splice
from feedline_loader.planning.steps import ImageJob, Output
from feedline_loader.storage.entry_point_store import EntryPointStore

# malloc maps larger buffers anew each time, and their page faults cost a sixth of the CPU time.
_MAX_HEAP_BYTES = 24 << 20


class DaliEngine(DaliDecodingEngine):
    def __init__(
        self,
        config: DeviceConfig,
        store: EntryPointStore | None = None,
        decode_memory: int = DEFAULT_DECODE_MEMORY,
    ) -> None:
        on_gpu = config.gpu is not None
        self.name = f"dali-gpu:{config.gpu}" if on_gpu else "dali-cpu"
        self.threads = config.threads
        self.config = config
        self._gpu = None if config.gpu is None else Gpu(config.gpu)
        self.gpu_uuid = self._gpu.uuid if self._gpu else None
        # Each batch in flight has its own pipeline. On a GPU, one batch is decoded while a second
        # is resized and a third is copied to the host.
        self._max_in_flight = 3 if on_gpu else 2
        self._in_flight = threading.Semaphore(self._max_in_flight)
        self._scanner = Scanner(store, ThreadPoolExecutor(self.threads, thread_name_prefix="scan"))
        self._memory = DecodeMemory(decode_memory)

    def new_runner(self) -> Runner:
        pool = PipelinePool(self.config)

        def run(job: ImageJob, outputs: dict[str, Output]) -> dict[str, float]:
            windows, channels = job.window_to_decode(), job.decode.channels if job.decode else 0
            if job.decode:
                files, exif = list(job.images), job.decode.exif
                points = self._scanner.entry_points(files)
                if self.config.splices:
                    job = _job_on_spliced(job, splice(files, points, job.sizes, windows, exif))
            row_bytes = window_bytes(windows, channels)
            max_bytes = self._memory.capacity // self._max_in_flight
            with self._in_flight:
                for rows, size in split_rows(row_bytes, max_bytes, self._max_rows(job)):
                    with self._memory.reserve(size):
                        run_graph(pool, job.select(rows), {n: o[rows] for n, o in outputs.items()})
            return {}

        return run

    def _max_rows(self, job: ImageJob) -> int:
        if self.config.gpu is not None:
            return len(job)
        parts = math.ceil(max(view.nbytes() for view in job.views.values()) / _MAX_HEAP_BYTES)
        return max(math.ceil(len(job) / parts), 4 * self.threads)

    def batches_in_flight(self, batch_size: int) -> int:
        return self._max_in_flight


def _job_on_spliced(job: ImageJob, spliced: Spliced) -> ImageJob:
    origins = spliced.kept[:, :2]
    views = {
        name: replace(view, steps=(view.first_resample.relative_to(origins), *view.steps[1:]))
        for name, view in job.views.items()
    }
    return ImageJob(spliced.files, job.decode, views, spliced.kept[:, 2:] - origins)
