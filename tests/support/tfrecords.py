"""Writes TFRecord shards for tests."""

import numpy as np

from feedline_loader.blobs import Blobs
from feedline_loader.sources.tfrecord.example import encode_example
from feedline_loader.sources.tfrecord.framing import frame_record
from support.images import encoded, picture


def write_shard(path, examples):
    """`examples` are dicts of features, or payloads as bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    payloads = (item if isinstance(item, bytes) else encode_example(item) for item in examples)
    path.write_bytes(b"".join(map(frame_record, payloads)))
    return path


def write_shards(folder, examples, shards=3):
    """Returns the shards' paths. A sample's id is its position in `examples`."""
    examples = list(examples)
    bounds = [len(examples) * number // shards for number in range(shards + 1)]
    return [
        write_shard(folder / f"train-{i:05}-of-{shards:05}", examples[bounds[i] : bounds[i + 1]])
        for i in range(shards)
    ]


def write_image_shards(folder, count=24, classes=3, shards=3):
    """JPEGs of unequal sizes under the ImageNet keys. Returns the shards' paths."""
    examples = (
        {
            "image/encoded": encoded(
                picture(index, 70 + index * 7 % 60, 64 + index * 13 % 90), quality=90
            ),
            "image/class/label": [index * classes // count],
        }
        for index in range(count)
    )
    return write_shards(folder, examples, shards)


def numbered(count, start=0):
    """Examples of equal size, whose image bytes spell out their label."""
    return [
        {"image": b"%08d" % number * 200, "label": [number]}
        for number in range(start, start + count)
    ]


def plain(value):
    """A column's value as built-in types, for comparing."""
    if isinstance(value, list | Blobs):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.tolist()
    return None if value is None else bytes(value)


def column(source, name):
    rows = source.read(np.arange(source.count), [name])
    assert rows.errors == {}
    return plain(rows.columns[name])


def labels(source):
    return [label for (label,) in column(source, "label")]
