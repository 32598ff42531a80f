"""Compact batches travel as uint8 and are normalized to the same values."""

import threading

import numpy as np
import pytest

import feedline.torch
from feedline import Field, Loader, Recipe, ops, presets, sources
from feedline._transport import session
from feedline_protocol.finishing import Finishing
from support.batches import MEAN, STD, fingerprints
from support.servers import eventually


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_frames_carry_uint8_and_end_as_the_same_values(photos, any_server, dtype, layout):
    recipe = presets.imagenet_train(photos, batch_size=8, size=(50, 70), dtype=dtype, layout=layout)
    full = Loader(recipe, any_server, shared_memory=False, compact=False)
    small = Loader(recipe, any_server, shared_memory=False)
    expected = fingerprints(full)
    assert fingerprints(small) == expected
    labels, pixels = 24 * 8, 24 * 3 * 50 * 70
    assert small.stats()["frame_bytes"] == labels + pixels
    assert full.stats()["frame_bytes"] == labels + pixels * np.dtype(dtype).itemsize

    # What runs on a trainer's GPU, here on the CPU.
    on_device = feedline.torch.Loader(recipe, any_server, device="cpu", compact=True)
    assert fingerprints(on_device) == expected


@pytest.mark.parametrize(
    "steps",
    [
        [ops.Resize((9, 9), "bilinear_tf1"), ops.Normalize()],
        [ops.Normalize(0.5, 0.2), ops.Pad(7)],
        [ops.Normalize(0.5, 0.2), ops.Ragged()],
    ],
)
def test_compact_is_not_used_where_it_would_change_a_value(photos, server, steps):
    recipe = Recipe(sources.Folder(photos), [Field("image", [ops.Decode(), *steps])], 8)
    small, full = (Loader(recipe, server, compact=compact) for compact in (True, False))
    assert fingerprints(small) == fingerprints(full)


def test_images_of_unequal_size_are_normalized_for_a_collate_fn(photos, server):
    recipe = Recipe(sources.Folder(photos), [Field("image", [ops.Decode(1), ops.Normalize()])], 8)
    small, full = (
        list(Loader(recipe, server, compact=flag, output="image", collate_fn=lambda s: s[3].copy()))
        for flag in (True, False)
    )
    assert all(map(np.array_equal, small, full))
    assert small[0].dtype == np.float32


def test_replies_keep_arriving_while_a_batch_is_normalized(photos, server, monkeypatch):
    recipe = presets.imagenet_train(photos, batch_size=2, size=16)
    expected = fingerprints(Loader(recipe, server, compact=False))
    unpacked, normalizing_threads = [], set()
    unpack, apply = session.unpack, Finishing.apply

    def apply_after_three_replies(*arguments):
        normalizing_threads.add(threading.current_thread())
        eventually(lambda: len(unpacked) >= 3)
        apply(*arguments)

    monkeypatch.setattr(session, "unpack", lambda *given: unpacked.append(1) or unpack(*given))
    monkeypatch.setattr(Finishing, "apply", apply_after_three_replies)
    with Loader(recipe, server, compact=True) as loader:
        assert fingerprints(loader) == expected
    (thread,) = normalizing_threads
    assert thread is not threading.current_thread()
    eventually(lambda: not thread.is_alive())


def test_a_failure_to_normalize_reaches_the_trainer(photos, server, monkeypatch):
    monkeypatch.setattr(Finishing, "apply", lambda *_: np.empty(2**60, np.uint8))
    recipe = presets.imagenet_train(photos, batch_size=2, size=16)
    with Loader(recipe, server, compact=True) as loader, pytest.raises(MemoryError):
        next(iter(loader))


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_batch_of_several_chunks_is_normalized_exactly(photos, server, dtype, layout):
    recipe = presets.imagenet_train(photos, batch_size=5, size=600, dtype=dtype, layout=layout)
    small, full = (Loader(recipe, server, compact=flag).peek() for flag in (True, False))
    assert np.array_equal(small["image"], full["image"])


@pytest.mark.parametrize("normalize", [ops.Normalize(MEAN, STD), ops.Normalize(0.5, 0.5)])
def test_every_engines_levels_are_computed_and_not_looked_up(
    photos, any_server, normalize, monkeypatch
):
    image = Field("image", [ops.Decode(), ops.Resize((40, 40)), normalize])
    recipe = Recipe(sources.Folder(photos), [image], 8)
    expected = fingerprints(Loader(recipe, any_server, compact=False))
    monkeypatch.delattr(Finishing, "levels")
    assert fingerprints(Loader(recipe, any_server, compact=True)) == expected
