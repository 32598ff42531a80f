"""The tuned CPU engine, which splits each batch into chunks and runs them on a thread pool."""

import math
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from feedline_loader.engines.base import Runner
from feedline_loader.engines.cpu import _kernel
from feedline_loader.engines.cpu.cache import ImageCache
from feedline_loader.engines.cpu.decode import CachedDecoder, DecodePlan
from feedline_loader.engines.cpu.transform import normalize_affine, transform_view
from feedline_loader.engines.dali.decoding import DaliDecodingEngine
from feedline_loader.engines.dali.pipelines import DeviceConfig, PipelinePool
from feedline_loader.engines.decode_memory import DEFAULT_DECODE_MEMORY, DecodeMemory, split_rows
from feedline_loader.engines.scanner import Scanner
from feedline_loader.planning.steps import Array, ImageJob, Output
from feedline_loader.storage.entry_point_store import EntryPointStore
from feedline_protocol.finishing import Finishing

# Each chunk costs some time in Python, so chunks are as large as these limits allow.
_MIN_CHUNK_ROWS = 16
# A chunk's pixels should still be in the processor's cache when they are resized.
_MAX_CHUNK_BYTES = 12 << 20


class TunedEngine(DaliDecodingEngine):
    config = DeviceConfig(threads=1)
    cache: ImageCache | None

    def __init__(
        self,
        threads: int,
        cache_bytes: int = 0,
        store: EntryPointStore | None = None,
        decode_memory: int = DEFAULT_DECODE_MEMORY,
    ) -> None:
        self.name = f"tuned-{_kernel.simd}"
        self.threads = threads
        self.cache = ImageCache(cache_bytes) if cache_bytes else None
        self._workers = ThreadPoolExecutor(threads, thread_name_prefix="engine")
        self._scanner = Scanner(store, self._workers)
        self._memory = DecodeMemory(decode_memory)
        self._decoder_pool = PipelinePool(self.config)

    def new_runner(self) -> Runner:
        decoder = CachedDecoder(self._decoder_pool, self._scanner, self.cache)
        transform_pool = PipelinePool(self.config)

        def run_chunk(
            source: DecodePlan | ImageJob, outputs: dict[str, Output], rows: slice, size: int
        ) -> tuple[float, float]:
            with self._memory.reserve(size):
                started_at = time.perf_counter()
                if isinstance(source, DecodePlan):
                    chunk = decoder.decode(source, rows)
                else:
                    chunk = source.select(rows)
                decoded_at = time.perf_counter()
                for name, view in chunk.views.items():
                    transform_view(transform_pool, name, chunk.images, view, outputs[name][rows])
            return decoded_at - started_at, time.perf_counter() - decoded_at

        def run(job: ImageJob, outputs: dict[str, Output]) -> dict[str, float]:
            plan = decoder.plan(job, job.decode) if job.decode else None
            row_bytes = plan.decoded_bytes() if plan else np.zeros(len(job), np.int64)
            max_bytes = min(_MAX_CHUNK_BYTES, self._memory.capacity // self.threads)
            max_rows = math.ceil(len(job) / self._min_chunks(len(job)))
            chunks = [
                self._workers.submit(run_chunk, plan or job, outputs, rows, size)
                for rows, size in split_rows(row_bytes, max_bytes, max_rows)
            ]
            # Even after a failure, no thread may still be writing when the outputs are reused.
            wait(chunks)
            decode, transform = zip(*(chunk.result() for chunk in chunks), strict=True)
            return {"decode": sum(decode), "transform": sum(transform)}

        return run

    def normalize(self, finishing: Finishing, pixels: Array, output: Array) -> None:
        if finishing.is_affine:
            normalize_affine(finishing, pixels, output)
        else:
            finishing.apply(pixels, output)

    def batches_in_flight(self, batch_size: int) -> int:
        return math.ceil(self.threads / self._min_chunks(batch_size)) + 1

    def _min_chunks(self, rows: int) -> int:
        return max(1, min(self.threads, rows // _MIN_CHUNK_ROWS))
