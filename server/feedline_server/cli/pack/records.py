"""Encoding a data set's samples as tf.train.Example records with ImageNet's feature names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from feedline_loader.images.inspection import read_image_info
from feedline_loader.limits import DataLimits
from feedline_loader.sources import Source
from feedline_loader.sources.tfrecord.example import encode_example
from feedline_loader.sources.tfrecord.framing import frame_record
from feedline_loader.sources.tfrecord.source import TFRecordSource
from feedline_protocol.errors import SampleError
from feedline_protocol.keyed import Ids
from feedline_server.cli.common.dataset import Dataset, SampleProblem


def write_records(
    data: Dataset, write: Callable[[bytes], None], shuffle_seed: int | None, skip_bad: bool
) -> list[SampleProblem]:
    """Pass each sample's record to `write`. Returns the bad samples that were skipped."""
    skipped = []
    encode = partial(_encode_records, data.source)
    for id, record in data.map_samples("Packing", encode, shuffle_seed):
        if isinstance(record, bytes):
            write(record)
        elif skip_bad:
            skipped.append(SampleProblem(id, data.name(id), record))
        else:
            raise SampleError(
                f"Sample {id}, {data.name(id)!r}, is bad: {record}. Nothing was written. "
                "`feedline check` lists all bad samples, and --skip-bad leaves them out."
            )
    if len(skipped) == data.selection.count:
        raise SampleError(f"Every sample is bad, so nothing was written. The first: {skipped[0]}.")
    return skipped


def _encode_records(source: Source, ids: Ids) -> list[bytes | str]:
    """For each sample, its framed record, or a string that says why the sample is bad."""
    if isinstance(source, TFRecordSource):
        stored = source.records(ids)
        return [item if isinstance(item, str) else frame_record(bytes(item)) for item in stored]
    wanted = ("image", "label", "class_name", "mask")
    columns = [column for column in wanted if source.require(column, optional=True)]
    rows = source.read(ids, columns)
    records: list[bytes | str] = []
    for row, name in enumerate(source.names(ids)):
        values = {column: rows.columns[column][row] for column in columns}
        try:
            records.append(rows.errors.get(row) or frame_record(_encode_sample(name, values)))
        except SampleError as error:
            records.append(str(error))
    return records


def _encode_sample(name: bytes, values: dict[str, Any]) -> bytes:
    image = bytes(values["image"])
    header, _ = read_image_info(image, DataLimits().max_pixels)
    features: dict[str, Any] = {
        "image/encoded": image,
        "image/filename": name,
        "image/format": header.format.upper().encode(),
        "image/height": [header.height],
        "image/width": [header.width],
    }
    if (label := values.get("label")) is not None:
        features["image/class/label"] = np.ravel(label)
    if (class_name := values.get("class_name")) is not None:
        features["image/class/text"] = class_name.encode(errors="surrogateescape")
    if (mask := values.get("mask")) is not None:
        features["image/segmentation/class/encoded"] = bytes(mask)
    return encode_example(features)
