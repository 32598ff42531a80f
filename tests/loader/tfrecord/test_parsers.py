import platform

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_loader.sources.tfrecord._native import plain_values, read_sound
from feedline_loader.sources.tfrecord.example import feature_values, protobuf_values
from feedline_loader.sources.tfrecord.framing import walk
from feedline_loader.sources.tfrecord.writer import encode_example, frame_record
from support.tfrecords import plain

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="read_sound uses SSE4.2")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
values = st.one_of(
    st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5),
    st.lists(st.floats(width=32, allow_nan=False), max_size=5),
    st.lists(st.binary(max_size=9), min_size=2, max_size=4),
    st.binary(max_size=9).map(lambda data: data * 300),
)
examples = st.dictionaries(st.text("ab/", max_size=3), values, min_size=1, max_size=4)
edits = st.lists(
    st.tuples(st.integers(0, 99), st.integers(0, 2), st.binary(max_size=2)), max_size=3
)


def edited(data, edits):
    data = bytearray(data)
    for at, removed, added in edits:
        at %= len(data) + 1
        data[at : at + removed] = added
    return bytes(data)


def outcome(parse, payload, keys):
    try:
        return repr(plain(parse(memoryview(payload), keys)))
    except DecodeError:
        return "refused"


@seeded
@given(examples)
def test_both_parsers_give_back_what_was_written(example):
    payload = memoryview(encode_example(example))
    for parse in (plain_values, protobuf_values):
        assert plain(parse(payload, (*example, "absent"))) == [*example.values(), None]


@seeded
@given(examples, edits)
def test_the_shortcut_agrees_with_protobuf_on_edited_payloads(example, edits):
    payload, keys = edited(encode_example(example), edits), tuple(example)
    assert outcome(feature_values, payload, keys) == outcome(protobuf_values, payload, keys)


@needs_x86
@seeded
@given(st.lists(st.binary(max_size=20), max_size=5), edits)
def test_an_edited_shard_gives_only_records_that_were_written(tmp_path_factory, payloads, edits):
    path = tmp_path_factory.getbasetemp() / "edited"
    size = path.write_bytes(edited(b"".join(map(frame_record, payloads)), edits))
    sound = []
    with path.open("rb") as file:
        for offset, length, checksum in walk(file.fileno(), size):
            record = memoryview(bytearray(length + 16))
            if read_sound(record, file.fileno(), offset, checksum):
                sound.append(bytes(record[12:-4]))
    assert set(sound) <= set(payloads)
    assert edits or sound == payloads


@needs_x86
def test_the_native_checksum_is_right_at_every_size(tmp_path):
    noise = np.random.default_rng(0).bytes(10_000)
    sizes = [*range(40), *range(3050, 3100), *range(6130, 6160), 10_000]
    size = (tmp_path / "s").write_bytes(b"".join(frame_record(noise[:n]) for n in sizes))
    with (tmp_path / "s").open("rb") as file:
        sound = [
            length
            for offset, length, checksum in walk(file.fileno(), size)
            if read_sound(memoryview(bytearray(length + 16)), file.fileno(), offset, checksum)
        ]
    assert sound == sizes


def test_unpacked_lists_and_keys_in_any_script_are_read():
    def field(number, body):
        return bytes([number << 3 | 2, len(body)]) + body

    def entry(key, kind, body):
        return field(1, field(2, field(kind, body)) + field(1, key.encode()))

    numbers = entry("数", 3, b"\x08\x05\x08\xac\x02")
    floats = entry("f", 2, b"\x0d\x00\x00\xc0\x3f" * 2)
    found = feature_values(memoryview(field(1, numbers + floats)), ("数", "f"))
    assert plain(found) == [[5, 300], [1.5, 1.5]]
    assert [array.dtype for array in found] == [np.int64, np.float32]
