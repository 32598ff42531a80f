"""A batch reply that contradicts itself is refused before any of it reaches a device."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from feedline import Field, Loader, Recipe, ops, sources
from feedline_protocol import framing
from feedline_protocol.edits import Blend, Erase, Paste
from feedline_protocol.errors import ProtocolError
from feedline_protocol.finishing import Finishing
from feedline_protocol.messages import (
    BatchReply,
    Buffer,
    DenseColumn,
    EditedField,
    RaggedColumn,
    TextColumn,
)

BOX = (0, 0, 2, 2)
LEVELS = np.tile(np.arange(256, dtype=np.float32), 3).tobytes()
FINISHING = Finishing("float32", False, (1.0,) * 3, (0.0,) * 3, LEVELS)
NOISE = RaggedColumn("float32", ((3, 2, 2),), (0,), Buffer(frame=0))


def edited(*edits, name="image", planar=False, finishing=FINISHING, noise=NOISE):
    return {"edited": {name: EditedField(planar, finishing, edits, noise)}}


def image(shape=(4, 8, 10, 3), dtype="uint8", frame=0):
    return {"columns": {"image": DenseColumn(dtype, shape, Buffer(frame=frame))}}


DAMAGE = {
    "an unknown field": edited(name="other"),
    "an unknown compact field": {"compact": ("other",)},
    "a row past the end": edited(Erase(4, BOX, (0.0,))),
    "a negative row": edited(Erase(-1, BOX, (0.0,))),
    "a box past the edge": edited(Erase(0, (0, 0, 9, 2), (0.0,))),
    "a negative box": edited(Paste((-3, 0, 2, 2))),
    "an inverted box": edited(Paste((0, 5, 2, 2))),
    "no value": edited(Erase(0, BOX)),
    "two values": edited(Erase(0, BOX, (0.0, 1.0))),
    "a value beyond uint8": edited(Erase(0, BOX, (300.0,)), finishing=None),
    "noise in uint8": edited(Erase(0, BOX, noise=0), finishing=None),
    "missing noise": edited(Erase(0, BOX, noise=1)),
    "a negative noise index": edited(Erase(0, BOX, noise=-1)),
    "noise of another size": edited(Erase(0, (0, 0, 3, 3), noise=0)),
    "noise beyond its buffer": edited(noise=replace(NOISE, offsets=(10**6,))),
    "text for noise": edited(Erase(0, BOX, noise=0), noise=TextColumn(["a"])),
    "a weight that is no number": edited(Blend(math.nan)),
    "a short table": edited(finishing=replace(FINISHING, table=LEVELS[:1200])),
    "too few shifts": edited(finishing=replace(FINISHING, shift=(0.0,))),
    "two layouts": edited(planar=True),
    "pixels that are not uint8": edited() | image(dtype="int8"),
    "pixels with three axes": edited() | image((4, 80, 3)),
    "mixing a list": edited(Blend(0.5))
    | {"columns": {"image": RaggedColumn("uint8", ((8, 10, 3),), (0,), Buffer(frame=0))}},
    "a column beyond its buffer": image((5, 8, 10, 3)),
    "an unknown type": image(dtype="pixel"),
    "Python objects": image((4,), dtype="object"),
    "a missing frame": image(frame=7),
}


@pytest.fixture
def changes(monkeypatch):
    """The fields to replace in every batch reply."""
    changes, decode = {}, framing.decode_reply

    def decode_and_change(frames):
        reply = decode(frames)
        return replace(reply, **changes) if isinstance(reply, BatchReply) else reply

    monkeypatch.setattr(framing, "decode_reply", decode_and_change)
    return changes


@pytest.fixture(scope="module")
def loader(photos, server):
    recipe = Recipe(
        sources.Folder(photos), [Field("image", [ops.Decode(), ops.Resize((8, 10))])], 4
    )
    with Loader(recipe, server, shared_memory=False) as opened:
        yield opened


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_malformed_batch_is_refused(loader, server, changes, damage):
    changes.update(damage)
    with pytest.raises(ProtocolError, match=f"The server at {server} sent a malformed batch"):
        loader.peek()


def test_edits_that_reach_the_edges_are_applied(loader, changes):
    expected = np.roll(loader.peek()["image"], 1, axis=0).astype(np.float32)
    expected[3, 6:, 8:] = -1
    changes.update(edited(Paste((0, 0, 8, 10)), Erase(3, (6, 8, 8, 10), (-1.0,)), Blend(1.0)))
    assert np.array_equal(loader.peek()["image"], expected)
