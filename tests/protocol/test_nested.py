"""Samples come back from their packed form as they were."""

import collections
import enum
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image

from feedline._batch.nested import stack_samples, to_samples
from feedline_protocol import nested
from feedline_protocol.columns import aligned_empty
from feedline_protocol.errors import BatchError, ProtocolError, SampleError
from support.nested import assert_same

Pair = collections.namedtuple("Pair", "left right")


def sent(node):
    return nested.unpack(*nested.pack(node, lambda size: aligned_empty([size], np.uint8)))


def column_of(samples):
    return nested.rows_of(sent(nested.take_apart(samples)), len(samples), 0)


def received(column):
    return to_samples(sent(nested.gather(column)), len(column), lambda array, details: array)


def palette_image(n):
    image = Image.new("P", (3, 2), n)
    image.putpalette([n, 1, 2] * 8)
    return image


SAMPLES = {
    "tuple": lambda n: (np.full((2, 3), n, np.float16), n),
    "named tuple": lambda n: Pair([np.int8(n), n / 2], Pair(None, n > 1)),
    "dict": lambda n: {"a": {1: b"\0", (2, "x"): np.array(n)}, "é": "\udcff" * n},
    "ordered dict": lambda n: collections.OrderedDict(b=Path(f"{n}.jpg"), a="1"),
    "varying shapes": lambda n: (np.ones((n, 4)), list(range(n)), ["word"] * n),
    "varying types": lambda n: [None, 1, 1.5, "a", {"k": n}, (n,)][n],
    "varying keys": lambda n: {f"key{n % 2}": n},
    "empty containers": lambda n: ((), [], {}),
    "large and strided": lambda n: np.arange(n, n + 40_000).reshape(200, 200).T[::-1],
    "images": lambda n: [Image.new(mode, (4, 3), n) for mode in ("1", "L", "RGB", "I;16", "F")],
    "unlike images": lambda n: (palette_image(n), Image.new("RGBA", (n + 1, 2), n)),
    "extreme integers": lambda n: (-(2**63), 2**64 - 1),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_any_rows_of_any_trees_come_back_as_they_were(name):
    samples = list(map(SAMPLES[name], range(6)))
    column = column_of(samples[:4]) + column_of(samples[4:])
    for rows in (range(4), range(6), [2], [5, 1, 2, 2, 0]):
        assert_same(received([column[row] for row in rows]), [samples[row] for row in rows])


def test_subclasses_arrive_as_their_base_and_arrays_in_native_byte_order():
    sample = (enum.IntEnum("Kind", "a").a, collections.Counter("a"), np.arange(2, dtype=">i2"))
    assert_same(received(column_of([sample])), [(1, {"a": 1}, np.arange(2, dtype=np.int16))])


@dataclass(slots=True)
class Custom:
    value: int


def test_a_dataclass_arrives_as_a_named_tuple():
    batch = stack_samples(column_of([Custom(1), Custom(2)]), "sample", ["#0", "#1"])
    assert (batch._fields, batch.value.tolist()) == (("value",), [1, 2])


def holds_itself():
    sample = [np.zeros(1)]
    sample.append(sample)
    return sample


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"a": {1}}, "holds a set, which cannot be sent"),
        (np.array(["a"]), "Return its tolist"),
        (np.array([None]), "array of object"),
        (np.ma.array([1], mask=[True]), "masked array"),
        ([2**64], "64 bits"),
        (holds_itself(), "holds itself"),
    ],
)
def test_a_value_that_cannot_be_sent_is_a_bad_sample(sample, message):
    with pytest.raises(SampleError, match=message):
        nested.take_apart([sample])


def test_a_batch_has_the_structure_of_a_sample():
    samples = [Pair({"x": np.full(2, n), "name": str(n)}, [n, n / 2]) for n in range(2)]
    left = {"x": np.array([[0, 0], [1, 1]]), "name": ["0", "1"]}
    batch = stack_samples(column_of(samples), "sample", ["#0", "#1"])
    assert_same(batch, Pair(left, [np.array([0, 1]), np.array([0, 0.5])]))


def test_unlike_shapes_are_reported_with_their_place_and_samples():
    column = column_of([(0, {"boxes": np.ones((n, 4))}) for n in (1, 2)])
    message = r"sample\[1\]\['boxes'\] cannot be batched: sample '#1' has the shape \(2, 4\).*Pad"
    with pytest.raises(BatchError, match=message):
        stack_samples(column, "sample", ["#0", "#1"])


def test_a_small_array_does_not_keep_the_buffer_in_use():
    node = nested.take_apart([(np.ones(70_000, np.uint8), np.int64(1))])
    structure, memory = nested.pack(node, lambda size: aligned_empty([size], np.uint8))
    large, small = (item.stack.joined() for item in nested.unpack(structure, memory).items)
    assert np.shares_memory(large, memory)
    assert not np.shares_memory(small, memory)


@pytest.mark.parametrize("place", [["O", [1], 0], ["<f4", [17], 0], ["<f4", [1], -1], "text"])
def test_an_array_of_objects_or_outside_the_buffer_is_refused(place):
    structure = msgspec.msgpack.encode({"type": "arrays", "kind": "array", "stack": place})
    with pytest.raises(ValueError, match="malformed"):
        nested.unpack(structure, np.zeros(64, np.uint8))


def test_a_named_tuple_imports_nothing_and_a_wrong_row_count_is_refused():
    values = nested.take_apart([1, 2])
    node = nested.Container("named tuple", [values], names=("os", "system", "command"))
    first, _ = nested.rebuild(node, 2, list)
    assert (first, first._fields) == ((1,), ("command",))
    with pytest.raises(ProtocolError, match="2 values for 3 samples"):
        nested.rebuild(node, 3, list)
