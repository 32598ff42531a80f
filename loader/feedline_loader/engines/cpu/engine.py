"""The tuned CPU engine: the threads, memory and cache that all recipes share."""

import math

from feedline_loader.engines.base import Runner
from feedline_loader.engines.cpu import _kernel
from feedline_loader.engines.cpu.cache import ImageCache
from feedline_loader.engines.cpu.decode import CachedDecoder
from feedline_loader.engines.cpu.runner import ChunkRunner, min_chunks
from feedline_loader.engines.cpu.thread_pool import ThreadPool
from feedline_loader.engines.cpu.transform import normalize_affine
from feedline_loader.engines.dali.decoding import DaliDecodingEngine, ProbeDecoder
from feedline_loader.engines.dali.pipelines import DeviceConfig, PipelinePool
from feedline_loader.engines.decode_memory import DEFAULT_DECODE_MEMORY, DecodeMemory
from feedline_loader.engines.scanner import Scanner
from feedline_loader.planning.steps import Array
from feedline_loader.storage.entry_point_store import EntryPointStore
from feedline_protocol.finishing import Finishing


class TunedEngine(DaliDecodingEngine):
    config = DeviceConfig(threads=1)
    cache: ImageCache | None
    reduces_jpegs = True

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
        self._workers = ThreadPool(threads)
        self.thread_pool = self._workers
        self._scanner = Scanner(store, self._workers)
        self._memory = DecodeMemory(decode_memory)
        self._probe = ProbeDecoder(self.config.decodes_crops, self._memory)
        self._decoder_pool = PipelinePool(self.config)

    def new_runner(self) -> Runner:
        decoder = CachedDecoder(self._decoder_pool, self._scanner, self.cache)
        transform_pool = PipelinePool(self.config)
        return ChunkRunner(self._workers, self.threads, self._memory, decoder, transform_pool)

    def normalize(self, finishing: Finishing, pixels: Array, output: Array) -> None:
        if finishing.is_affine:
            normalize_affine(finishing, pixels, output)
        else:
            finishing.apply(pixels, output)

    def batches_in_flight(self, batch_size: int) -> int:
        return math.ceil(self.threads / min_chunks(batch_size, self.threads)) + 1
