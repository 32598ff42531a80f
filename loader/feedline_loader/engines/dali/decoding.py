"""Decoding with DALI. Only each image's window, the rectangle that the job reads, is decoded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from feedline_loader.engines.base import Engine, EngineFailure
from feedline_loader.engines.dali.pipelines import DeviceConfig, Inputs, Nodes, PipelinePool
from feedline_loader.engines.decode_memory import DecodeMemory, split_rows, window_bytes
from feedline_loader.planning.steps import Array, ImageJob, Rects
from feedline_protocol.ops import Decode


class DaliDecodingEngine(Engine):
    """Base class of the engines that decode with DALI, on the device that `config` describes."""

    config: DeviceConfig
    _memory: DecodeMemory

    def find_undecodable_rows(self, job: ImageJob) -> list[int]:
        if job.decode is None:
            return []
        # Uses a separate pool, because every failure destroys a pipeline and its warm buffers.
        pool, found = PipelinePool(self.config), []
        row_bytes = window_bytes(job.window_to_decode(), job.decode.channels)
        for rows, size in split_rows(row_bytes, self._memory.capacity, len(job)):
            with self._memory.reserve(size):
                found += [rows.start + row for row in _bisect_undecodable(pool, job.select(rows))]
        return found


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


def _bisect_undecodable(pool: PipelinePool, job: ImageJob) -> list[int]:
    """DALI's error names at most one image, so a failing job is split in half repeatedly."""
    assert job.decode is not None
    try:
        decode_windows(pool, job.decode, job.images, job.window_to_decode())
        return []
    except EngineFailure:
        if len(job) == 1:
            return [0]
    half = len(job) // 2
    second_half = [half + row for row in _bisect_undecodable(pool, job.select(slice(half, None)))]
    return _bisect_undecodable(pool, job.select(slice(half))) + second_half
