"""TFRecord shards, made on the spot."""

from feedline_loader.sources.tfrecord.writer import encode_example, frame_record
from support.images import encoded, picture


def write_shard(path, examples):
    """`examples` are dicts of features, or payloads as bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    payloads = (each if isinstance(each, bytes) else encode_example(each) for each in examples)
    path.write_bytes(b"".join(map(frame_record, payloads)))
    return path


def write_shards(folder, examples, shards=3):
    """Returns the shards' paths. A sample's id is its position in `examples`."""
    examples = list(examples)
    bounds = [len(examples) * number // shards for number in range(shards + 1)]
    return [
        write_shard(folder / f"train-{at:05}-of-{shards:05}", examples[bounds[at] : bounds[at + 1]])
        for at in range(shards)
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
