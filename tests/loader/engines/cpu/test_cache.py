import re

import numpy as np
import pytest

from feedline import Field, Loader, Recipe, ops, presets, sources
from feedline_loader.engines.cpu.cache import ImageCache
from support.batches import fingerprints
from support.images import encoded, picture, write_class_folders
from support.servers import Server

TWO_VIEWS = [
    Field("image", [ops.Decode(), ops.RandomResizedCrop(20), ops.Normalize()]),
    Field(
        "other",
        [ops.Decode(), ops.CentralFraction(0.5), ops.Resize((9, 9), "bilinear_tf1")],
        "image",
    ),
]
FLIPPED = [Field("image", [ops.Decode(), ops.Resize((30, 20)), ops.RandomHorizontalFlip()])]


@pytest.fixture(scope="module")
def cached():
    with Server("/", "--cache", "64MB") as running:
        yield running


@pytest.mark.parametrize(
    "make",
    [
        lambda root: presets.imagenet_train(root, batch_size=8, size=48),
        lambda root: presets.imagenet_train(root, batch_size=8, size=8, scale=(0.0001, 0.001)),
        lambda root: presets.imagenet_train(root, batch_size=8, size=20, reduced_decode=True),
        lambda root: presets.imagenet_eval(root, batch_size=8, size=40, resize=50),
        lambda root: Recipe(sources.Folder(root), TWO_VIEWS, 8),
        lambda root: Recipe(sources.Folder(root), FLIPPED, 8),
    ],
)
def test_a_cache_changes_no_value(photos, server, cached, make):
    recipe, hits = make(photos), cached.status()["cache"]["hits"]
    plain, through_cache = (list(Loader(recipe, at, repeat=3)) for at in (server, cached.address))
    for field in recipe.fields:
        assert fingerprints(through_cache, field.name) == fingerprints(plain, field.name)
    assert cached.status()["cache"]["hits"] > hits


def damaged_copies(jpeg):
    """Some still decode, some have lost whole scans, and some make the decoder fail."""
    random = np.random.default_rng(0)
    scans = [found.start() for found in re.finditer(b"\xff\xda", jpeg)]
    for start in scans:
        yield jpeg[:start] + b"\xff\xd9"
        yield jpeg[: start + 1] + b"\xfe" + jpeg[start + 2 :]
    # A repeat of the first scan makes a finished progressive image unfinished again.
    yield jpeg[:-2] + jpeg[scans[0] : scans[0] + 30] + b"\xff\xd9"
    for patch in (bytes(200), random.bytes(200), b"\xff\xd9", b"\xff\xc4", b"\xff\xd3"):
        for at in random.integers(scans[0] + 14, len(jpeg) - 202, 3):
            yield jpeg[:at] + patch + jpeg[at + len(patch) :]
    for at in random.integers(scans[0] + 14, len(jpeg) - 2, 20):
        yield jpeg[:at] + bytes([jpeg[at] ^ 1]) + jpeg[at + 1 :]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(("channels", "restart_rows"), [(3, 0), (1, 1)])
def test_a_cache_changes_nothing_for_a_damaged_jpeg(
    tmp_path, server, cached, progressive, channels, restart_rows
):
    jpeg = encoded(picture(0, 200, 260), progressive=progressive, restart_marker_rows=restart_rows)
    for index, data in enumerate([jpeg, *damaged_copies(jpeg)]):
        (tmp_path / f"{index}.jpg").write_bytes(data)
    image = Field("image", [ops.Decode(channels), ops.RandomCrop(48)])
    recipe = Recipe(sources.Folder(tmp_path), [image], 8, on_error="skip", error_budget=1.0)
    plain, through_cache = (
        fingerprints(Loader(recipe, at, repeat=2)) for at in (server, cached.address)
    )
    assert through_cache == plain
    assert len(plain) > 2 * 10


def test_a_sound_progressive_jpeg_is_cached(tmp_path, cached):
    picture(5).save(tmp_path / "a.jpg", progressive=True)
    hits = cached.status()["cache"]["hits"]
    list(Loader(presets.imagenet_train(tmp_path, batch_size=1), cached.address, repeat=8))
    assert cached.status()["cache"]["hits"] > hits


@pytest.mark.parametrize("preset", [presets.imagenet_train, presets.imagenet_eval])
def test_modifying_a_file_or_a_received_batch_leaves_no_stale_pixels(
    tmp_path, server, cached, preset
):
    paths = write_class_folders(tmp_path, 6)
    recipe = preset(tmp_path, batch_size=6, dtype="uint8", layout="HWC")
    loader = Loader(recipe, cached.address, prefetch=0)
    for batch in loader:
        batch["image"][...] = 0
    picture(99, 70, 64).save(paths[0])
    assert fingerprints(loader) == fingerprints(Loader(recipe, server, start_epoch=1))


def test_a_cache_half_the_size_of_the_data_has_a_50_percent_hit_rate(tmp_path):
    for index in range(100):
        picture(index, 100, 100).save(tmp_path / f"{index}.jpg")
    half = 100 * 100 * 100 * 3 // 2
    with Server(tmp_path, "--cache", half) as server:
        loader = Loader(
            presets.imagenet_train(".", batch_size=10, size=16), server.address, prefetch=0
        )
        list(loader)
        before = server.status()["cache"]
        assert len([batch for _ in range(3) for batch in loader]) == 30
        after = server.status()["cache"]
    assert 0.45 <= (after["hits"] - before["hits"]) / 300 <= 0.5
    assert after["used"] <= half


def test_only_the_images_of_closed_recipes_are_evicted():
    cache = ImageCache(25_000)
    first, second = cache.new_owner(), cache.new_owner()
    a, b, c = ((key, np.zeros(10_000, np.uint8)) for key in (b"a", b"b", b"c"))
    cache.add([a, b], first)
    assert not cache.has_room(np.array([10_000]))
    cache.add([c], second)
    assert cache.get([b"a", b"c"], second)[1].tolist() == [True, False]
    del first
    assert cache.has_room(np.array([10_000]))
    cache.add([c], second)
    assert cache.get([b"a", b"b", b"c"], second)[1].tolist() == [True, False, True]


def test_any_change_to_a_file_or_its_settings_changes_its_key():
    cache, file = ImageCache(1), np.random.default_rng(0).bytes(150)
    files = [file[:size] for size in range(151)] + [bytes(size) for size in range(1, 151)]
    for at, bit in np.ndindex(150, 8):
        files.append(file[:at] + bytes([file[at] ^ 1 << bit]) + file[at + 1 :])
    files.append(file[64:128] + file[:64] + file[128:])
    keys = cache.keys(files, ops.Decode()) + cache.keys(files, ops.Decode(1))
    assert len({key[:8] for key in keys}) == len({key[8:] for key in keys}) == 2 * len(files)
    assert cache.keys([memoryview(file)], ops.Decode()) == [keys[150]]
