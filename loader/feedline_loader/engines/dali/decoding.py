"""Decoding with DALI. Only each image's window, the rectangle that the job reads, is decoded."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, types

from feedline_loader.engines.base import Engine
from feedline_loader.engines.dali.pipelines import (
    DALI_ERRORS,
    DeviceConfig,
    Inputs,
    Nodes,
    PipelinePool,
    build_pipeline,
    raise_if_resource_error,
    run_pipeline,
)
from feedline_loader.engines.decode_memory import DecodeMemory, window_bytes
from feedline_loader.planning.steps import Array, ImageJob, Rects, areas
from feedline_protocol.ops import Decode


class ProbeDecoder:
    """Tells which images DALI's CPU decoder rejects. DALI's own error names at most one image.

    Building a pipeline holds the GIL, so the probe keeps its pipeline even after a failure. DALI
    does not promise that this works, so the pipeline must then decode a known good image.
    """

    def __init__(self, decodes_crops: bool, memory: DecodeMemory) -> None:
        self._config = DeviceConfig(threads=1, decodes_crops=decodes_crops)
        self._memory = memory
        self._lock = threading.Lock()
        self._pipelines: dict[Decode, Pipeline] = {}

    def prepare(self, op: Decode) -> None:
        """Build the pipeline before it is needed."""
        if op not in self._pipelines:
            with self._lock:
                self._pipeline_for(op)

    def undecodable_rows(self, job: ImageJob) -> list[int]:
        if (op := job.decode) is None:
            return []
        windows, found = job.window_to_decode(), []
        for row, size in enumerate(decoded_bytes(job, windows, self._config).tolist()):
            # Copied, because the pipeline keeps its last input, and a view would keep its batch.
            inputs = decoder_inputs([bytes(job.images[row])], windows[[row]])
            with self._memory.reserve(size), self._lock:
                if not self._decodes(op, inputs):
                    found.append(row)
                    if not self._decodes(op, _one_good_pixel()):
                        del self._pipelines[op]
        return found

    def _decodes(self, op: Decode, inputs: Inputs) -> bool:
        pipeline = self._pipeline_for(op)
        try:
            run_pipeline(pipeline, inputs)
        except DALI_ERRORS as error:
            raise_if_resource_error(error)
            return False
        return True

    def _pipeline_for(self, op: Decode) -> Pipeline:
        if op not in self._pipelines:
            self._pipelines[op] = build_pipeline(
                lambda nodes: [decoder_node(nodes, op, self._config)],
                _one_good_pixel(),
                self._config,
            )
        return self._pipelines[op]


class DaliDecodingEngine(Engine):
    """Base class of the engines that decode with DALI, on the device that `config` describes."""

    config: DeviceConfig
    _probe: ProbeDecoder

    def find_undecodable_rows(self, job: ImageJob) -> list[int]:
        return self._probe.undecodable_rows(job)


def decoded_bytes(job: ImageJob, windows: Rects, config: DeviceConfig) -> Array:
    """The memory that the decoder needs for each of the job's windows."""
    channels = job.decode.channels if job.decode else 0
    return window_bytes(windows, channels) if config.decodes_crops else areas(job.sizes) * channels


def decoder_inputs(files: Sequence[Any], windows: Rects) -> Inputs:
    return {
        "files": list(files),
        "origin": windows[:, :2].astype(np.int32),
        "extent": (windows[:, 2:] - windows[:, :2]).astype(np.int32),
    }


def decoder_node(nodes: Nodes, op: Decode, config: DeviceConfig) -> Any:
    options: dict[str, Any] = {"device": "cpu"}
    if config.gpu is not None:
        options = {
            "device": "mixed",
            "hw_decoder_load": config.hw_decoder_load,
            # Makes nvJPEG's colours match libjpeg's.
            "jpeg_fancy_upsampling": True,
            "preallocate_height_hint": config.size_hint[0],
            "preallocate_width_hint": config.size_hint[1],
        }
    options["output_type"] = types.RGB if op.channels == 3 else types.GRAY
    options["adjust_orientation"] = op.exif
    if not config.decodes_crops:
        whole = fn.decoders.image(nodes["files"], **options)
        return fn.slice(whole, start=nodes["origin"], shape=nodes["extent"], axes=[0, 1])
    return fn.decoders.image_slice(
        nodes["files"],
        nodes["origin"],
        nodes["extent"],
        axes=[0, 1],
        normalized_anchor=False,
        normalized_shape=False,
        **options,
    )


def decode_windows(
    pool: PipelinePool, op: Decode, files: Sequence[Any], windows: Rects
) -> list[Array]:
    """The decoded windows, which share one buffer in host memory."""
    inputs = decoder_inputs(files, windows)
    (images,) = pool.run(lambda nodes: [decoder_node(nodes, op, pool.config).cpu()], inputs, key=op)
    return list(images)


def _one_good_pixel() -> Inputs:
    return decoder_inputs([b"P5\n1 1\n255\n\x80"], np.array([[0, 0, 1, 1]]))
