"""The interface that every engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from feedline_loader.planning.steps import Array, ImageJob, Output, Resample, View
from feedline_protocol.errors import ServerError
from feedline_protocol.finishing import Finishing

Runner = Callable[[ImageJob, dict[str, Output]], dict[str, float]]
"""Fills one output per view (a view is one field's image steps), and returns the seconds spent in
each stage that it can time. Must be thread-safe."""

GPU_ADVICE = "Run `feedline doctor --gpu`, or start the server with --device cpu."


class EngineFailure(Exception):
    """DALI failed on a batch, most likely because of a single image."""

    def __init__(self, message: str, failed_file: Array | None = None) -> None:
        super().__init__(message)
        self._failed_file = failed_file

    def failed_rows(self, job: ImageJob) -> list[int]:
        """The rows that hold the file that DALI's error named. Empty if it named no file."""
        if self._failed_file is None:
            return []
        matches = (np.may_share_memory(memoryview(file), self._failed_file) for file in job.images)
        return [row for row, is_match in enumerate(matches) if is_match]


class GpuLost(ServerError):
    """CUDA has failed in a way that only a new process recovers from."""


@dataclass
class CacheStats:
    """What the server reports about an engine's image cache. Sizes are in bytes."""

    capacity: int
    used: int = 0
    hits: int = 0
    misses: int = 0


class Engine(ABC):
    name: str
    threads: int
    thread_pool: Executor | None = None
    """The pool of `threads` threads that does the engine's work, if the engine has one."""
    cache: CacheStats | None = None
    reduces_jpegs = False
    """Whether `Decode(reduced=True)` has any effect."""
    warnings: tuple[str, ...] = ()
    """What every trainer should be told: each fallback, and each option that has no effect."""
    late_warning: str | None = None
    """A fallback that began after the start. Each trainer is told with its next batch."""
    gpu_uuid: str | None = None
    """The UUID of the engine's GPU, in the form of `cuda_driver.Gpu.uuid`."""

    @abstractmethod
    def new_runner(self) -> Runner:
        """Create a runner for jobs that all have the same steps. It reuses its DALI pipelines."""

    @abstractmethod
    def find_undecodable_rows(self, job: ImageJob) -> list[int]:
        """Find the rows whose images DALI cannot decode on the CPU."""

    @abstractmethod
    def batches_in_flight(self, batch_size: int) -> int:
        """How many concurrent batches keep the engine busy."""

    def measure_normalization(self, view: View) -> Finishing | None:
        """How to turn the view's uint8 pixels into its final floats later, outside the job.

        Returns None if the output is uint8 anyway, or if a resize gives unrounded floats, which
        uint8 cannot hold.
        """
        output, channels = view.output_format, len(view.output_format.scale)
        is_unrounded = any(isinstance(step, Resample) and step.gives_floats for step in view.steps)
        if is_unrounded or output.dtype == "uint8":
            return None
        # Engines round differently, so record this engine's result for each of the 256 levels.
        size = np.array([[1, 256]])
        ramp = np.repeat(np.arange(256, dtype=np.uint8), channels).reshape(1, 256, channels)
        probe = View((Resample.whole(size),), output, size)
        levels = probe.allocate(np.empty)
        self.new_runner()(ImageJob([ramp], None, {"": probe}, size), {"": levels})
        table = levels[0][:, 0] if output.planar else levels[0][0].T
        dtype = cast(Literal["float16", "float32"], output.dtype)
        return Finishing(dtype, output.planar, output.scale, output.shift, table.tobytes())

    def normalize(self, finishing: Finishing, pixels: Array, output: Array) -> None:
        """Turn the pixels of a field that was built as uint8 into its final floats, in `output`."""
        finishing.apply(pixels, output)
