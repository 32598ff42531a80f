"""The DALI engine, which runs every step in a DALI graph, on a GPU or on the CPU."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import msgspec
import numpy as np

from feedline_loader.engines.base import EngineFailure, Runner
from feedline_loader.engines.cuda_driver import Gpu
from feedline_loader.engines.dali.decoding import DaliDecodingEngine, ProbeDecoder, decoded_bytes
from feedline_loader.engines.dali.download import Downloader
from feedline_loader.engines.dali.graph import graph_results_on_gpu, run_graph
from feedline_loader.engines.dali.nvjpeg import old_nvjpeg_warning
from feedline_loader.engines.dali.pipelines import (
    DeviceConfig,
    OutOfMemory,
    PipelinePool,
    drop_idle_pipelines,
)
from feedline_loader.engines.decode_memory import DEFAULT_DECODE_MEMORY, DecodeMemory, split_rows
from feedline_loader.engines.scanner import Scanner
from feedline_loader.images.splicing import Spliced, splice
from feedline_loader.planning.steps import ImageJob, Output, Sizes
from feedline_loader.storage.entry_point_store import EntryPointStore
from feedline_protocol.errors import ServerError

# malloc maps larger buffers anew each time, and their page faults cost a sixth of the CPU time.
_MAX_HEAP_BYTES = 24 << 20
# Each thread of a GPU's decoder takes 16 MiB of GPU memory and 16 MiB of pinned memory.
_MAX_THREADS_PER_GPU_PIPELINE = 8
# One panorama and one tall scan must not make the decoder allocate for a huge square.
MAX_SIZE_HINT = 4096


class DaliEngine(DaliDecodingEngine):
    def __init__(
        self,
        config: DeviceConfig,
        store: EntryPointStore | None = None,
        decode_memory: int = DEFAULT_DECODE_MEMORY,
    ) -> None:
        self._gpu = gpu = None if config.gpu is None else Gpu(config.gpu)
        if gpu and config.decodes_crops and (warning := old_nvjpeg_warning()):
            config, self.warnings = replace(config, decodes_crops=False), (warning,)
        self.name = f"dali-gpu:{config.gpu}" if gpu else "dali-cpu"
        self.threads = config.threads
        self.config = config
        self.gpu_uuid = gpu.uuid if gpu else None
        # Each running batch has its own pipeline. On a GPU, one batch is parsed on the host while
        # a second is decoded and a third is resized.
        self._max_running = 3 if gpu else 2
        self._running = threading.Semaphore(self._max_running)
        self._scanner = Scanner(store, ThreadPoolExecutor(self.threads, thread_name_prefix="scan"))
        self._memory = DecodeMemory(decode_memory)
        self._probe = ProbeDecoder(config.decodes_crops, self._memory)
        self._gives_size_hints = gpu is not None
        self._downloader = Downloader(gpu, self._warn) if gpu and config.registers_slots else None

    def new_runner(self) -> Runner:
        pool = PipelinePool(replace(self.config, threads=self._threads_per_pipeline()))

        def run(job: ImageJob, outputs: dict[str, Output]) -> dict[str, float]:
            if job.decode:
                if self._gpu:
                    self._probe.prepare(job.decode)
                if self._gives_size_hints:
                    pool.config = _with_size_hint(pool.config, job.sizes)
                job = self._scan_and_splice(job, job.decode.exif)
            row_bytes = decoded_bytes(job, job.window_to_decode(), self.config)
            max_bytes = self._memory.capacity // self._max_running
            try:
                for rows, size in split_rows(row_bytes, max_bytes, self._max_rows(job)):
                    chunk_outputs = {name: outputs[name][rows] for name in job.views}
                    self._run_chunk(pool, job.select(rows), chunk_outputs, size)
            except (EngineFailure, ServerError):
                # nvImageCodec reports a CUDA error as its own failure, or as an image's.
                if self._gpu:
                    self._gpu.raise_if_lost()
                raise
            return {}

        return run

    def batches_in_flight(self, batch_size: int) -> int:
        # A batch that is being copied from the GPU needs no pipeline.
        return self._max_running + bool(self._downloader)

    def _scan_and_splice(self, job: ImageJob, exif: bool) -> ImageJob:
        files = list(job.images)
        points = self._scanner.entry_points(files)
        if not self.config.splices:
            return job
        return _job_on_spliced(job, splice(files, points, job.sizes, job.window_to_decode(), exif))

    def _run_chunk(
        self, pool: PipelinePool, job: ImageJob, outputs: dict[str, Output], size: int
    ) -> None:
        try:
            return self._run_once(pool, job, outputs, size)
        except OutOfMemory:
            if self._gpu is None:
                raise
        # Another recipe's pipelines may hold the memory, as when validation follows training. Or
        # the size hint may be too large, because one large image sets it for all later pipelines.
        drop_idle_pipelines(0)
        self._gives_size_hints = False
        pool.config = replace(pool.config, size_hint=(0, 0))
        return self._run_once(pool, job, outputs, size)

    def _run_once(
        self, pool: PipelinePool, job: ImageJob, outputs: dict[str, Output], size: int
    ) -> None:
        with self._running, self._memory.reserve(size):
            if self._downloader is None:
                run_graph(pool, job, outputs)
                return
            batches = graph_results_on_gpu(pool, job)
        self._downloader.copy(batches, list(outputs.values()))

    def _threads_per_pipeline(self) -> int:
        if self._gpu is None:
            return self.threads
        return min(math.ceil(self.threads / self._max_running), _MAX_THREADS_PER_GPU_PIPELINE)

    def _max_rows(self, job: ImageJob) -> int:
        if self._gpu:
            return len(job)
        parts = math.ceil(max(view.nbytes() for view in job.views.values()) / _MAX_HEAP_BYTES)
        return max(math.ceil(len(job) / parts), 4 * self.threads)

    def _warn(self, warning: str) -> None:
        self.late_warning = warning


def _with_size_hint(config: DeviceConfig, sizes: Sizes) -> DeviceConfig:
    """The config for later pipelines, with the largest height and width that were seen so far."""
    height, width = np.clip(sizes.max(axis=0), config.size_hint, MAX_SIZE_HINT).tolist()
    return replace(config, size_hint=(height, width))


def _job_on_spliced(job: ImageJob, spliced: Spliced) -> ImageJob:
    origins = spliced.kept[:, :2]
    views = {
        name: msgspec.structs.replace(
            view, steps=(view.first_resample.relative_to(origins), *view.steps[1:])
        )
        for name, view in job.views.items()
    }
    return ImageJob(spliced.files, job.decode, views, spliced.kept[:, 2:] - origins)
