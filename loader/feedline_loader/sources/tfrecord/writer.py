"""Records that TensorFlow reads. A shard is its framed records, one after another."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from feedline_loader.sources.tfrecord.framing import FOOTER, header_for, mask
from feedline_loader.sources.tfrecord.schema import SequenceExample


def encode_example(
    features: Mapping[
        str, bytes | Sequence[int] | Sequence[float] | Sequence[bytes] | NDArray[Any]
    ],
) -> bytes:
    """A tf.train.Example. Numbers are int64 if all are integers (or none), and else float32."""
    example = SequenceExample()
    for key, values in features.items():
        feature = example.features.by_key[key]
        items = [values] if isinstance(values, bytes) else values
        if isinstance(items, np.ndarray):
            kind = feature.float_list if items.dtype.kind == "f" else feature.int64_list
            kind.value.extend(items.ravel().tolist())
        elif all(isinstance(item, Integral) for item in items):
            feature.int64_list.value.extend(items)
        elif isinstance(items[0], bytes):
            feature.bytes_list.value.extend(items)
        else:
            feature.float_list.value.extend(items)
    payload: bytes = example.SerializeToString(deterministic=True)
    return payload


def frame_record(payload: bytes) -> bytes:
    return b"".join((header_for(len(payload)), payload, FOOTER.pack(mask(crc32c(payload)))))
