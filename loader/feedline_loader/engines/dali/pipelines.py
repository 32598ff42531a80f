"""Building, running and reusing DALI pipelines."""

import os
import re
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, backend, fn
from nvidia.dali.tensors import TensorCPU, TensorListCPU

from feedline_loader.engines.base import GPU_ADVICE, EngineFailure
from feedline_loader.engines.cuda_driver import raise_if_gpu_lost
from feedline_loader.planning.steps import Array, Output
from feedline_protocol.errors import ServerError

Inputs = Mapping[str, Array | list[Any]]
"""By name: an array with one row per sample, or a list of contiguous arrays or bytes."""
Nodes = dict[str, Any]
"""The DALI graph node of each input, by name."""
DefineGraph = Callable[[Nodes], Sequence[Any]]
"""Adds operators to the input nodes and returns the output nodes."""
_IdlePipelines = deque[tuple[Pipeline, float]]
"""Each pipeline with the time of its last use, oldest first. A deque's methods need no lock."""

_MAX_IDLE_SECONDS = 60
# DALI numbers the operators of all graphs from global counters, so builds must not overlap.
_build_lock = threading.Lock()
_pools: "weakref.WeakSet[PipelinePool]" = weakref.WeakSet()
_pools_lock = threading.Lock()
# DALI raises the same exception type for a resource failure as for a bad image, so only the message
# tells them apart. Statuses 5 and 15 are allocator failures in nvImageCodec and in its extensions.
_OUT_OF_MEMORY = re.compile(
    r".*(bad_alloc|Can't allocate|CUDA allocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation|nvImageCodec failure: '#1?5').*"
)
_CUDA_ERROR = re.compile(r"CUDA \w+ API error.*")
DALI_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError)


class OutOfMemory(ServerError):
    """DALI could not allocate memory on the host or on the GPU."""


@dataclass(frozen=True)
class DeviceConfig:
    """Where a pipeline runs: on the GPU with index `gpu`, or on the CPU if that is None."""

    threads: int
    gpu: int | None = None
    hw_decoder_load: float = 0.65
    decodes_crops: bool = True
    """Decode only the rectangle that a job reads. Otherwise decode the whole file, then crop."""
    splices: bool = True
    """Cut the rectangle out of a JPEG's compressed bytes before decoding it."""
    registers_slots: bool = True
    """Page-lock shared-memory slots, so that the GPU copies straight into them."""
    size_hint: tuple[int, int] = (0, 0)
    """The height and width that the hardware decoder allocates for in advance."""

    @property
    def keeps_output_on_gpu(self) -> bool:
        """Otherwise DALI copies the output to the host, and the engine copies it once more."""
        return self.gpu is not None and self.registers_slots


def define_pipeline(define: DefineGraph, inputs: Inputs, config: DeviceConfig) -> Pipeline:
    pipeline = Pipeline(
        batch_size=_batch_size(inputs),
        num_threads=config.threads,
        device_id=config.gpu,
        prefetch_queue_depth=1,
        # The dynamic executor frees each buffer after its last use. The static executor would keep
        # the buffers between calls, and cannot copy GPU results to the host.
        exec_dynamic=True,
    )
    with pipeline:
        nodes = {
            name: fn.external_source(
                name=name, no_copy=True, layout="HWC" if name == "pixels" else None
            )
            for name in inputs
        }
        pipeline.set_outputs(*define(nodes))
    return pipeline


def build_pipeline(define: DefineGraph, inputs: Inputs, config: DeviceConfig) -> Pipeline:
    with _build_lock:
        pipeline = define_pipeline(define, inputs, config)
        try:
            pipeline.build()
        except DALI_ERRORS as error:
            # The traceback must not keep the pipeline's threads and buffers alive.
            del pipeline
            error.__traceback__ = None
            raise_if_resource_error(error)
            if config.gpu is None:
                raise
            raise ServerError(f"DALI cannot build its pipeline: {error}. {GPU_ADVICE}") from None
        return pipeline


def run_pipeline(pipeline: Pipeline, inputs: Inputs) -> Sequence[Any]:
    """Returns once the outputs are complete, even if they are on a GPU."""
    return list(pipeline.run(**{name: _as_batch(data) for name, data in inputs.items()}))


def raise_if_resource_error(error: Exception) -> None:
    """Raise a ServerError if DALI's error is about memory or CUDA, and so not about an image."""
    message = str(error)
    raise_if_gpu_lost(message)
    if (found := _OUT_OF_MEMORY.search(message)) or isinstance(error, MemoryError):
        raise OutOfMemory(
            f"DALI ran out of memory: {found[0].strip() if found else message}. Lower batch_size "
            "or --decode-memory, or give the server more memory. If it shares a GPU with a "
            "trainer, leave more of that GPU's memory free, or start it with --device cpu."
        ) from None
    if found := _CUDA_ERROR.search(message):
        raise ServerError(f"DALI failed with {found[0].rstrip(':')}. {GPU_ADVICE}") from None


class PipelinePool:
    """Keeps built pipelines for reuse. Each concurrent call gets its own pipeline."""

    def __init__(self, config: DeviceConfig) -> None:
        self.config = config
        self._idle: dict[Hashable, _IdlePipelines] = {}
        # DALI would keep host buffers of over 32 MB in a pool that never shrinks. It reads this
        # variable at its first allocation. Set on import, it would slow the benchmark's plain DALI.
        os.environ.setdefault("DALI_MALLOC_POOL_THRESHOLD", "0")
        with _pools_lock:
            _pools.add(self)

    def run(self, define: DefineGraph, inputs: Inputs, key: Hashable = None) -> list[Output]:
        """Each output's images. They share one buffer, which any one of them keeps in memory.

        Calls with the same `key` share pipelines, so they must define the same graph.
        """
        return [_as_arrays(batch) for batch in self.run_on_device(define, inputs, key)]

    def run_on_device(self, define: DefineGraph, inputs: Inputs, key: Hashable) -> Sequence[Any]:
        """Like `run`, but returns DALI's own batches, which may be on a GPU."""
        idle = self._idle.setdefault(key, deque())
        pipeline = self._reuse_or_build(idle, define, inputs)
        try:
            outputs = run_pipeline(pipeline, inputs)
        except DALI_ERRORS as error:
            # DALI calls a failed pipeline invalid, so it is not reused. The traceback must not keep
            # its threads and buffers alive until the next garbage collection.
            del pipeline
            error.__traceback__ = None
            raise_if_resource_error(error)
            failed = re.search(r"Failed to decode sample #(\d+)", str(error))
            failed_file = (
                np.frombuffer(inputs["files"][int(failed[1])], np.uint8) if failed else None
            )
            raise EngineFailure(str(error), failed_file) from None
        idle.append((pipeline, time.monotonic()))
        return outputs

    def drop_unused_since(self, cutoff: float) -> int:
        dropped = 0
        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while idle[0][1] < cutoff:
                    idle.popleft()
                    dropped += 1
        return dropped

    def _reuse_or_build(
        self, idle: _IdlePipelines, define: DefineGraph, inputs: Inputs
    ) -> Pipeline:
        with suppress(IndexError):
            while True:
                pipeline, _ = idle.pop()
                if pipeline.max_batch_size >= _batch_size(inputs):
                    return pipeline
        return build_pipeline(define, inputs, self.config)


def drop_idle_pipelines(idle_seconds: float = _MAX_IDLE_SECONDS) -> bool:
    """Free the threads and buffers of every pool's unused pipelines. True if there were any."""
    with _pools_lock:
        pools = list(_pools)
    dropped = sum(pool.drop_unused_since(time.monotonic() - idle_seconds) for pool in pools)
    if dropped:
        backend.ReleaseUnusedMemory()  # DALI pools GPU memory and pinned memory.
    return dropped > 0


def _batch_size(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def _as_batch(data: Array | list[Any]) -> Any:
    """Wrap a list without copying. Given the list itself, DALI checks each sample in Python."""
    if isinstance(data, list):
        return TensorListCPU(list(map(TensorCPU, data)), contiguous=False)
    return data


def _as_arrays(batch: TensorListCPU) -> Output:
    if batch.is_dense_tensor():
        return np.asarray(batch.as_tensor())
    return list(map(np.asarray, batch))
