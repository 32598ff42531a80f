"""The tuned CPU path: DALI decodes the crop, and one SIMD pass writes the outgoing buffer."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from feedline_loader.engines import _kernel
from feedline_loader.engines.base import Engine, Runner
from feedline_loader.engines.decoding import Decoder
from feedline_loader.engines.graph import Graph
from feedline_loader.engines.pipelines import Placement
from feedline_loader.engines.steps import (
    Array,
    Finish,
    ImageJob,
    Output,
    Resample,
    View,
    cropped,
    first_resample,
)

# A call into DALI costs about as much as one image, so each thread takes many at a time.
_SMALLEST_CHUNK = 16
_LARGEST_CHUNK = 32
_ONE_THREAD = Placement(threads=1)


class TunedEngine(Engine):
    def __init__(self, threads: int) -> None:
        self.name = f"tuned-{_kernel.simd}"
        self.threads = threads
        self._workers = ThreadPoolExecutor(threads, thread_name_prefix="engine")
        self._decoder = Decoder(_ONE_THREAD)

    def runner(self) -> Runner:
        graphs: dict[str, Graph] = {}

        def run(job: ImageJob, outputs: dict[str, Output]) -> None:
            size = math.ceil(len(job) / self._chunk_count(len(job)))
            chunks = [
                self._workers.submit(self._run_chunk, job, outputs, slice(at, at + size), graphs)
                for at in range(0, len(job), size)
            ]
            # After a failure too: no thread may still be writing when the outputs are reused.
            wait(chunks)
            for chunk in chunks:
                chunk.result()

        return run

    def undecodable(self, job: ImageJob) -> list[int]:
        return self._decoder.undecodable(job)

    def batches_in_flight(self, batch_size: int) -> int:
        return math.ceil(self.threads / self._chunk_count(batch_size)) + 1

    def _chunk_count(self, rows: int) -> int:
        return max(math.ceil(rows / _LARGEST_CHUNK), min(self.threads, rows // _SMALLEST_CHUNK))

    def _run_chunk(
        self, whole: ImageJob, outputs: dict[str, Output], rows: slice, graphs: dict[str, Graph]
    ) -> None:
        job = whole.rows(rows)
        window = job.window()

        def make_views(images: Sequence[Array]) -> None:
            for name, view in job.views.items():
                first = first_resample(view).seen_from(window[:, :2])
                graph = graphs.get(name) or graphs.setdefault(name, Graph(_ONE_THREAD))
                shifted = replace(view, steps=(first, *view.steps[1:]))
                _make_view(images, shifted, outputs[name][rows], graph)

        if job.decode is None:
            make_views(cropped(job.images, window))
        else:
            with self._decoder.decode(job.decode, job.images, window) as images:
                make_views(images)


def _make_view(images: Sequence[Array], view: View, output: Output, graph: Graph) -> None:
    """The kernel takes the leading resamples, and the graph whatever is left."""
    steps = list(view.steps)
    channels = len(view.finish.scale)
    while steps and isinstance(step := steps[0], Resample) and step.filter != "bilinear_tf1":
        del steps[0]
        if not steps:
            resample(images, step, view.finish, output)
            return
        between = [np.empty((*size, channels), np.uint8) for size in step.size.tolist()]
        resample(images, step, Finish((1.0,) * channels, (0.0,) * channels), between)
        images = between
    graph.run(ImageJob(images, None, {"": replace(view, steps=tuple(steps))}), {"": output})


def resample(images: Sequence[Array], step: Resample, finish: Finish, output: Output) -> None:
    flips = np.zeros(len(images), np.uint8)
    if step.flips is not None:
        flips = (step.flips @ (2, 1)).astype(np.uint8)
    _kernel.resample(
        cropped(images, step.window),
        step.box - np.tile(step.window[:, :2], 2),
        flips,
        output,
        step.filter or "nearest",
        finish.scale,
        finish.shift,
        finish.planar,
    )
