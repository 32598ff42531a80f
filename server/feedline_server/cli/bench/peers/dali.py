"""Plain DALI in one process, with its own readers and random operators."""

import os
import tempfile
from collections.abc import Iterator
from typing import Any

from nvidia.dali import Pipeline, fn, tfrecord, types

from feedline_server.cli.bench.contestant import Contestant
from feedline_server.cli.bench.work import Files, Work

_TYPES = {"float32": types.FLOAT, "float16": types.FLOAT16, "uint8": types.UINT8}
_FRAMING_BYTES = 16


class Peer(Contestant):
    ahead = 2

    def __init__(self, work: Work) -> None:
        self._work = work
        self._pipeline = Pipeline(
            batch_size=work.batch_size,
            num_threads=work.threads,
            device_id=work.gpu,
            seed=0,
            prefetch_queue_depth=self.ahead,
            exec_dynamic=True,
        )
        with self._pipeline:
            encoded, labels = _read(work)
            images = _transform(encoded, work)
            # Inside the graph, the copy to the host overlaps the next batch.
            self._pipeline.set_outputs(images if work.gpu is None else images.cpu(), labels)
        self._pipeline.build()

    def next_batch(self) -> Any:
        return self._pipeline.run()[0]

    def facts(self) -> dict[str, Any]:
        device = "cpu" if self._work.gpu is None else f"gpu:{self._work.gpu}"
        return {"engine": device, "threads": self._work.threads}


def _read(work: Work) -> tuple[Any, Any]:
    data = work.data
    if isinstance(data, Files):
        encoded, labels = fn.readers.file(
            files=data.paths, labels=data.labels, random_shuffle=work.is_training
        )
        return encoded, labels
    features = fn.readers.tfrecord(
        path=data.paths,
        index_path=[_write_index(path, work) for path in data.paths],
        features={
            data.image_key: tfrecord.FixedLenFeature((), tfrecord.string, ""),
            data.label_key: tfrecord.FixedLenFeature([1], tfrecord.int64, -1),
        },
        random_shuffle=work.is_training,
    )
    return features[data.image_key], features[data.label_key]


def _transform(encoded: Any, work: Work) -> Any:
    decoder = {"device": "cpu" if work.gpu is None else "mixed", "output_type": types.RGB}
    if work.is_training:
        images = fn.decoders.image_random_crop(
            encoded, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3], **decoder
        )
        images = fn.resize(images, resize_x=work.size, resize_y=work.size)
    else:
        images = fn.resize(fn.decoders.image(encoded, **decoder), resize_shorter=work.resize)
    return fn.crop_mirror_normalize(
        images,
        crop=(work.size, work.size),
        mirror=fn.random.coin_flip() if work.is_training else 0,
        mean=list(work.mean),
        std=list(work.std),
        dtype=_TYPES[work.dtype],
        output_layout="CHW",
    )


def _write_index(shard: str, work: Work) -> str:
    """What DALI's tfrecord2idx writes: each record's offset and size."""
    with tempfile.NamedTemporaryFile("w", suffix=".idx", dir=work.scratch, delete=False) as index:
        index.writelines(f"{offset} {size}\n" for offset, size in _records(shard))
    return index.name


def _records(shard: str) -> Iterator[tuple[int, int]]:
    with open(shard, "rb", buffering=0) as file:
        offset = 0
        while length := os.pread(file.fileno(), 8, offset):
            size = int.from_bytes(length, "little") + _FRAMING_BYTES
            yield offset, size
            offset += size
