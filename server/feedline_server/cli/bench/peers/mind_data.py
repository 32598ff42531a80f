"""MindSpore's dataset pipeline, with its fused decode and crop."""

from typing import Any

import mindspore
import numpy as np
from mindspore import dataset as ds
from mindspore.dataset import transforms, vision

from feedline_server.cli.bench.contestant import Contestant
from feedline_server.cli.bench.work import Files, Shards, Work

# Its default of 16 holds so many batches in each queue that a round would be mostly waiting.
_QUEUE_LENGTH = 4


class Peer(Contestant):
    ahead = 2 * _QUEUE_LENGTH

    def __init__(self, work: Work) -> None:
        self._threads = work.threads
        ds.config.set_prefetch_size(_QUEUE_LENGTH)
        ds.config.set_num_parallel_workers(work.threads)
        column = work.data.image_key if isinstance(work.data, Shards) else "image"
        dataset = _read(work).repeat().map(_steps(work), input_columns=column)
        dataset = dataset.batch(work.batch_size, drop_remainder=True, num_parallel_workers=1)
        self._column = dataset.get_col_names().index(column)
        self._batches = dataset.create_tuple_iterator(
            num_epochs=1, output_numpy=True, do_copy=False
        )

    def next_batch(self) -> Any:
        return next(self._batches)[self._column]

    def facts(self) -> dict[str, Any]:
        return {"engine": "cpu", "threads": self._threads}

    def close(self) -> None:
        self._batches.stop()


class _Listed:
    def __init__(self, files: Files) -> None:
        self._files = files

    def __len__(self) -> int:
        return len(self._files.paths)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        encoded = np.fromfile(self._files.paths[index], np.uint8)
        return encoded, np.array(self._files.labels[index])


def _read(work: Work) -> Any:
    data, shuffle = work.data, work.is_training
    if isinstance(data, Shards):
        schema = ds.Schema()
        schema.add_column(data.image_key, mindspore.uint8, [-1])
        schema.add_column(data.label_key, mindspore.int64, [1])
        return ds.TFRecordDataset(data.paths, schema, shuffle=shuffle)
    if data.class_folders is not None:
        return ds.ImageFolderDataset(data.class_folders, shuffle=shuffle)
    return ds.GeneratorDataset(
        _Listed(data), ["image", "label"], shuffle=shuffle, num_parallel_workers=1
    )


def _steps(work: Work) -> list[Any]:
    if work.is_training:
        steps = [vision.RandomCropDecodeResize(work.size), vision.RandomHorizontalFlip()]
    else:
        steps = [vision.Decode(), vision.Resize(work.resize), vision.CenterCrop(work.size)]
    if work.dtype != "uint8":
        steps.append(vision.Normalize(list(work.mean), list(work.std)))
    steps.append(vision.HWC2CHW())
    if work.dtype == "float16":
        steps.append(transforms.TypeCast(mindspore.float16))
    return steps
