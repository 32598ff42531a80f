"""Fuzz the C reader and the TFRecord parsers, under the address and undefined-behaviour sanitizers.

Payloads: if the C parser accepts a payload, protobuf must read the same values from it.
Shards: a damaged shard is refused with a FeedlineError, or gives only records that were written.
Spans: whatever the offsets and the buffer's size, a span is unread or holds the file's bytes.
Long records: the C reader reads an intact record, and leaves one with a changed bit unread.

    python benchmarks/fuzz/tfrecord.py --seconds 60 --seed 0
"""

import gzip
import io
import random
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import sanitizers
from google.protobuf.message import DecodeError
from PIL import Image

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.tfrecord.example import encode_example, protobuf_values
from feedline_loader.sources.tfrecord.framing import frame_record
from feedline_loader.sources.tfrecord.source import TFRecordSource
from feedline_loader.storage import spans
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import FeedlineError
from feedline_protocol.sources import TFRecord

KEYS = ("a", "b", "image", "")
INTERESTING_BYTES = b"\x00\x01\x02\x08\x0a\x0d\x12\x1a\x7f\x80\xff"
PAYLOADS_PER_SHARD = 100
# As in record.c: where the checksum changes its method, and the pieces that a record is read in.
MIN_XOR_BYTES, PIECE_BYTES = 5307, 256 << 10


def mutate(data: bytes, rng: random.Random) -> bytes:
    result = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at, other = rng.randint(0, len(result)), rng.randint(0, len(result))
        byte = bytes([rng.choice((rng.choice(INTERESTING_BYTES), rng.randrange(256)))])
        removed, added = rng.choice(
            [(1, byte)] * 5 + [(0, byte), (1, b""), (len(result), b""), (0, result[other:][:40])]
        )
        result[at : at + removed] = added
    return bytes(result)


def random_value(rng: random.Random) -> Any:
    items = range(rng.randrange(4))
    return rng.choice(
        [
            [rng.randrange(-(2**63), 2**63) >> rng.randrange(64) for _ in items],
            [rng.random() for _ in items],
            [rng.randbytes(rng.choice((0, 1, 5, 5, 130, 1100))) for _ in items],
        ]
    )


def comparable(value: Any) -> Any:
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.dtype, repr(value.tolist())
    return None if value is None else bytes(value)


def fuzz_payload(rng: random.Random, native: Any) -> str:
    example = {key: random_value(rng) for key in rng.sample(KEYS, rng.randint(1, 3))}
    data = mutate(encode_example(example), rng)
    # Memory of the exact size, so that AddressSanitizer sees a read of one byte too many.
    payload = np.frombuffer(data, np.uint8).copy().data
    quick = native.fast_feature_values(payload, KEYS)
    try:
        expected = protobuf_values(payload, KEYS)
    except DecodeError:
        assert quick is None, data
        return "payloads refused"
    if quick is None:
        return "payloads left to protobuf"
    assert comparable(quick) == comparable(expected), data
    return "payloads read alike"


def fuzz_shard(rng: random.Random) -> str:
    images = [rng.randbytes(rng.choice((1, 9, 40, rng.randrange(40_000)))) for _ in range(4)]
    records = b"".join(frame_record(encode_example({"image": image})) for image in images)
    compress = rng.choice((bytes, bytes, gzip.compress, zlib.compress))
    data = rng.choice((mutate(compress(records), rng), compress(mutate(records, rng))))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "shard").write_bytes(data)
        context = SourceContext(Roots([folder]), folder, folder / "cache", keep_damaged=True)
        try:
            source = TFRecordSource(TFRecord("shard"), context)
        except FeedlineError:
            return "shards refused"
        rows = source.read(np.arange(source.count), ["image"])
    for row, image in enumerate(rows.columns["image"]):
        assert row in rows.errors or image in images, data
    return "shards read"


def random_image(rng: random.Random) -> bytes:
    file, exif = io.BytesIO(), Image.Exif()
    exif[274] = rng.randrange(10)
    metadata: Any = rng.choice(({}, {"exif": exif}, {"xmp": b'tiff:Orientation="1"'}))
    Image.new("RGB", (3, 2)).save(file, rng.choice(("JPEG", "PNG")), **metadata)
    return file.getvalue()


def fuzz_spans(rng: random.Random, native: Any, path: Path) -> str:
    keys, image = rng.choice((None, KEYS)), mutate(random_image(rng), rng)
    parts = [image, image]
    if keys:  # Mutate before framing, so that the checksums hold and the parser is reached.
        first = random_value(rng)
        # Numbers of one count and type are stacked, so often give the second record such values.
        second = rng.choice((first[::-1], random_value(rng)))
        examples = [encode_example({"image": image, "a": each}) for each in (first, second)]
        parts = [frame_record(rng.choice((each, mutate(each, rng)))) for each in examples]
    path.write_bytes(data := b"".join(parts))
    odd = (-(2**63), -1, 0, 1, 15, rng.randrange(len(data) + 2), 2**63 - 1)
    extents = [(0, len(parts[0])), (len(parts[0]), len(parts[1]))]
    files = [bytes(path), bytes(path)]
    if rng.random() < 0.5:
        extents[rng.randrange(2)] = (rng.choice(odd), rng.choice(odd))
    if rng.random() < 0.3:
        files[rng.randrange(2)] = rng.choice((bytes(path) + b"\0", b"", bytes(path.parent)))
    checksums = [int.from_bytes(part[-4:], "little") for part in parts]
    capacity = rng.choice((0, len(data) + rng.randrange(64), *[3 * len(data)] * 2))
    columns, unread, _ = native.read_into(
        buffer := np.empty(capacity, np.uint8).data,
        np.zeros((len(keys or [None]), 2, 2), np.int64),
        tuple(files),
        np.column_stack([extents, checksums]),
        keys,
        (bytes(path.parent) + b"/",),
        *(sys.maxsize, sys.maxsize),
    )
    is_stacked = not all(isinstance(each, list) for each in columns)
    columns = [spans.as_rows(each, buffer, 2) for each in columns]
    for row in {0, 1} - set(unread):
        values, (offset, length) = [column[row] for column in columns], extents[row]
        if keys:
            expected = protobuf_values(memoryview(parts[row])[12:-4], keys)
        else:
            expected = [data[offset:][: len(data) if length < 0 else length]]
        assert comparable(values) == comparable(expected), data
    return f"batches of spans with {len(unread)} of 2 unread{', stacked' if is_stacked else ''}"


def fuzz_long_record(rng: random.Random, native: Any, path: Path) -> str:
    rest = rng.choice((0, MIN_XOR_BYTES, rng.randrange(PIECE_BYTES))) + rng.randint(-64, 32)
    image = rng.randbytes(max(0, rng.randrange(3) * PIECE_BYTES + rest))
    record = bytearray(frame_record(encode_example({"image": image})))
    offset, checksum = rng.randrange(64), int.from_bytes(record[-4:], "little")
    if is_damaged := rng.random() < 0.5:
        at = rng.choice((rng.randrange(len(record)), rng.randint(-20, 20)))
        record[at] ^= 1 << rng.randrange(8)
    path.write_bytes(bytes(offset) + record)
    (images,), unread, _ = native.read_into(
        np.empty(len(record) + 64, np.uint8).data,
        np.zeros((1, 1, 2), np.int64),
        (bytes(path),),
        np.array([[offset, len(record), checksum]]),
        ("image",),
        (bytes(path.parent) + b"/",),
        *(sys.maxsize, sys.maxsize),
    )
    assert list(unread) == [0] * is_damaged, len(record)
    assert is_damaged or comparable(images) == [image], len(record)
    return f"long records {'unread' if is_damaged else 'read'}"


def fuzz(native: Any, seed: int, seconds: float) -> None:
    vars(spans).update(read_into=native.read_into, HAS_EXTENSION=True)
    rng, path = random.Random(seed), Path(native.__file__).resolve().with_name("file")
    outcomes: Counter[str] = Counter()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        outcomes.update(fuzz_payload(rng, native) for _ in range(PAYLOADS_PER_SHARD))
        outcomes.update(fuzz_spans(rng, native, path) for _ in range(PAYLOADS_PER_SHARD))
        outcomes.update(fuzz_long_record(rng, native, path) for _ in range(PAYLOADS_PER_SHARD))
        outcomes[fuzz_shard(rng)] += 1
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:>10,} {outcome}")


if __name__ == "__main__":
    sanitizers.run(fuzz, "_read", "read/*.c", "headers/jpeg.c", "headers/png.c")
