"""Plain DALI in one process, with its own readers and random operators."""

import os
import tempfile
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, tfrecord, types

from feedline_loader.engines.dali.engine import MAX_SIZE_HINT
from feedline_server.cli.bench.rounds import TimedLoader
from feedline_server.cli.bench.workload import ImageFiles, Workload

_TYPES = {"float32": types.FLOAT, "float16": types.FLOAT16, "uint8": types.UINT8}
_FRAMING_BYTES = 16  # Around each TFRecord record: its length and two checksums.


class Baseline(TimedLoader):
    prefetched = 2

    def __init__(self, workload: Workload) -> None:
        self.engine = "cpu" if workload.gpu is None else f"gpu:{workload.gpu}"
        self.threads = workload.threads
        self._decoder = _decoder_options(workload)
        self._pipeline = Pipeline(
            batch_size=workload.batch_size,
            num_threads=workload.threads,
            device_id=workload.gpu,
            seed=0,
            prefetch_queue_depth=self.prefetched,
            exec_dynamic=True,
        )
        with self._pipeline:
            encoded, labels = _read(workload)
            # On a GPU the images stay there, as they do when a trainer uses DALI itself.
            self._pipeline.set_outputs(self.transform(encoded, workload), labels)
        self._pipeline.build()

    def transform(self, encoded: Any, workload: Workload) -> Any:
        return _transform(encoded, workload, self._decoder)

    def next_batch(self) -> Any:
        return self._pipeline.run()[0]


def _read(workload: Workload) -> Any:
    data = workload.data
    if isinstance(data, ImageFiles):
        return fn.readers.file(
            files=data.paths, labels=data.labels, random_shuffle=workload.is_training
        )
    features = fn.readers.tfrecord(
        path=data.paths,
        index_path=[_write_index(path, workload) for path in data.paths],
        features={
            data.image_key: tfrecord.FixedLenFeature((), tfrecord.string, ""),
            data.label_key: tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
        },
        random_shuffle=workload.is_training,
    )
    return features[data.image_key], features[data.label_key]


def _decoder_options(workload: Workload) -> dict[str, Any]:
    """On a GPU, the decoder gets the server's load, and size hints by the server's rule."""
    if workload.gpu is None:
        return {"device": "cpu", "output_type": types.RGB}
    with Pipeline(workload.batch_size, num_threads=1, device_id=None, seed=0) as pipeline:
        pipeline.set_outputs(fn.peek_image_shape(_read(workload)[0]))
    shapes = np.array(pipeline.run()[0].as_tensor())
    height, width, _ = shapes.max(axis=0).clip(max=MAX_SIZE_HINT).tolist()
    return {
        "device": "mixed",
        "output_type": types.RGB,
        "hw_decoder_load": workload.hw_decoder_load,
        "preallocate_height_hint": height,
        "preallocate_width_hint": width,
    }


def _transform(encoded: Any, workload: Workload, decoder: dict[str, Any]) -> Any:
    if workload.is_training:
        images = fn.decoders.image_random_crop(
            encoded, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3], **decoder
        )
        images = fn.resize(images, resize_x=workload.size, resize_y=workload.size)
    else:
        images = fn.resize(fn.decoders.image(encoded, **decoder), resize_shorter=workload.resize)
    return fn.crop_mirror_normalize(
        images,
        crop=(workload.size, workload.size),
        mirror=fn.random.coin_flip() if workload.is_training else 0,
        mean=list(workload.mean),
        std=list(workload.std),
        dtype=_TYPES[workload.dtype],
        output_layout="CHW",
    )


def _write_index(shard: str, workload: Workload) -> str:
    """Write each record's offset and size, as DALI's tfrecord2idx does. Returns the file's path."""
    descriptor, index_path = tempfile.mkstemp(".idx", dir=workload.scratch)
    with open(shard, "rb", buffering=0) as file, open(descriptor, "w") as index:
        offset = 0
        while length := os.pread(file.fileno(), 8, offset):
            size = int.from_bytes(length, "little") + _FRAMING_BYTES
            index.write(f"{offset} {size}\n")
            offset += size
    return index_path
