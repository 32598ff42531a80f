import numpy as np
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.tfrecord.example import encode_example, feature_values, protobuf_values
from feedline_loader.sources.tfrecord.framing import frame_record
from feedline_loader.sources.tfrecord.source import TFRecordSource
from feedline_loader.storage._read import fast_feature_values
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import TFRecord
from support.tfrecords import plain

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
    for parse in (fast_feature_values, protobuf_values):
        assert plain(parse(payload, (*example, "absent"))) == [*example.values(), None]


@seeded
@given(examples, edits)
def test_the_c_parser_agrees_with_protobuf_on_edited_payloads(example, edits):
    payload, keys = edited(encode_example(example), edits), tuple(example)
    assert outcome(feature_values, payload, keys) == outcome(protobuf_values, payload, keys)


@seeded
@given(st.lists(st.binary(max_size=20), max_size=5), edits)
def test_an_edited_shard_gives_only_records_that_were_written(tmp_path_factory, images, edits):
    folder = tmp_path_factory.mktemp("edited")
    records = b"".join(frame_record(encode_example({"image": image})) for image in images)
    (folder / "s").write_bytes(edited(records, edits))
    context = SourceContext(Roots([folder]), folder, folder / "cache", keep_damaged=True)
    try:
        source = TFRecordSource(TFRecord("s"), context)
    except SourceError:
        assert edits or not images
        return
    rows = source.read(np.arange(source.count), ["image"])
    found = [image for row, image in enumerate(rows.columns["image"]) if row not in rows.errors]
    assert set(found) <= set(images)
    assert edits or found == images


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
