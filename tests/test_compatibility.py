"""Values that saved runs rest on. If one changes, mend the code: users' checkpoints hold them."""

import importlib.util
import inspect

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import Field, Loader, Recipe, ops, presets, sources
from feedline._order import Order
from feedline_loader.draws import Draws
from feedline_loader.ops.geometry import draw_crop
from feedline_protocol.keyed import key_of, mix
from feedline_protocol.selection import Selection
from support.batches import ids_of
from support.tfrecords import write_shards

STATE = {
    "version": 1,
    "first_epoch": 3,
    "epoch": 3,
    "used": 8,
    "ended": False,
    "identity": {
        "samples": 12,
        "listing": "c6c50aed1ced6243",
        "content": "f40b60a82558499d",
        "seed": "7",
        "shuffle": True,
        "split": "",
        "sampler": "",
        "fields": {"image": "672d6246", "label": "d36ac671"},
    },
}
SHARDS_STATE = {
    "version": 1,
    "first_epoch": 0,
    "epoch": 0,
    "used": 4,
    "ended": False,
    "identity": {
        "samples": 12,
        "listing": "344b836a08618538",
        "content": "e3a319281812fae8",
        "seed": "0",
        "shuffle": True,
        "split": "",
        "sampler": "",
        "fields": {"label": "d36ac671"},
    },
}


def write_ramps(root):
    """Red is a pixel's column and green its row. Uncompressed, so that their sizes are fixed."""
    rows, columns = np.mgrid[:160, :240].astype(np.uint8)
    for index in range(12):
        path = root / f"class{index // 6}" / f"{index:02}.ppm"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(np.stack([columns, rows, rows * 0], axis=-1)).save(path)
    return root


@pytest.fixture
def ramps(tmp_path):
    return write_ramps(tmp_path)


def test_keys_and_the_generator():
    assert key_of("order", 0, 0) == 10081411686772375997
    # SplitMix64's first two outputs from the seed 0.
    assert mix(np.zeros(1, np.uint64), [0, 1]).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize(
    ("count", "seed", "epoch", "first"),
    [
        (6, 0, 0, [1, 4, 0, 2, 3, 5]),
        (1000, 0, 0, [393, 81, 435, 947, 578, 73]),
        (1000, 0, 1, [478, 515, 592, 299, 483, 512]),
        (1000, 1, 0, [592, 632, 541, 759, 32, 664]),
        (1281167, 42, 89, [728608, 1115969, 1035973, 1260468, 666700, 291430]),
        (
            8589934593,
            9223372036854775807,
            7,
            [4850439926, 6545973251, 1006924081, 7706015071, 2022871313, 2187492102],
        ),
    ],
)
def test_the_order(count, seed, epoch, first):
    recipe = presets.imagenet_train("photos", batch_size=1, seed=seed)
    assert Order(recipe, count).ids(epoch, range(6)).tolist() == first


def test_a_split_and_its_order():
    held_out = Selection(40, sources.Split("test", 0.2, seed=5))
    assert held_out.in_order(np.arange(8)).tolist() == [0, 3, 9, 11, 20, 28, 35, 36]
    source = sources.Folder("photos", split=sources.Split("train", 0.2, seed=5))
    order = Order(presets.imagenet_train(source, batch_size=1, seed=1), 40)
    assert order.ids(2, range(8)).tolist() == [32, 29, 5, 12, 26, 34, 38, 37]


def test_draws_and_crops():
    epochs, positions = np.array([0, 0, 89]), np.array([0, 1, 1_281_166])
    draws = Draws(7, epochs, positions).within("image", 1)
    assert draws.uniform().tolist() == [0.9526850536526175, 0.1810171536437437, 0.1082780658841026]
    assert draws.below(1000).tolist() == [994, 651, 242]
    sizes = np.array([[375, 500], [500, 333], [10, 900]])
    corners, crops = draw_crop(ops.RandomResizedCrop(224), sizes, draws)
    assert corners.tolist() == [[5, 126], [14, 14], [0, 443]]
    assert crops.tolist() == [[184, 175], [342, 312], [10, 13]]


def test_noise(ramps, server):
    recipe = Recipe(sources.Folder(str(ramps)), [Field("noise", [ops.Noise(2)])], 2, seed=7)
    noise = next(iter(Loader(recipe, server, start_epoch=3)))["noise"]
    np.testing.assert_allclose(noise, [[1.557153, 0.351237], [-0.573132, -1.584444]], atol=1e-5)


@pytest.mark.filterwarnings("ignore:Replaced the bad sample")
def test_substitutes(ramps, server):
    for name in ("02", "03", "04"):
        (ramps / "class0" / f"{name}.ppm").write_bytes(b"")
    recipe = presets.imagenet_train(ramps, batch_size=4, size=8, seed=7, shuffle=False)
    epochs = np.reshape(ids_of(Loader(recipe, server, repeat=3)), (3, 12))
    assert epochs[:, 2:5].tolist() == [[11, 8, 11], [5, 5, 5], [1, 5, 9]]


def test_a_version_1_state_resumes_with_the_same_crops_and_flips(ramps, any_server):
    recipe = presets.imagenet_train(ramps, batch_size=4, size=32, seed=7, mean=0, std=1)
    loader = Loader(recipe, any_server)
    loader.load_state_dict(STATE)
    assert loader.state_dict() == STATE
    (batch,) = loader
    assert batch.ids.tolist() == [6, 5, 2, 9]
    # Where in the stored image the first and the last pixel of each crop lie, as (x, y).
    first, last = (255 * batch["image"][:, :2, at, at] for at in (0, -1))
    np.testing.assert_allclose(first, [[3, 18], [213, 25], [205, 10], [198, 2]], atol=1.5)
    np.testing.assert_allclose(last, [[171, 146], [91, 148], [36, 143], [60, 154]], atol=1.5)


def test_a_version_1_state_of_shards_resumes(tmp_path, server):
    write_shards(tmp_path, ({"label": [number]} for number in range(12)))
    loader = Loader(Recipe(sources.TFRecord(str(tmp_path)), [Field("label")], 4, True), server)
    loader.load_state_dict(SHARDS_STATE)
    assert ids_of(loader) == [10, 8, 0, 7, 5, 4, 11, 3]


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (feedline, "Batch FeedlineError FeedlineWarning Field Loader Recipe ops presets sources"),
        (feedline, "AccessError BatchError LimitError MissingExtraError ProtocolError RecipeError"),
        (feedline, "SampleError ServerError ServerUnavailableError SourceError StateError"),
        (presets, "imagenet_eval imagenet_train"),
        (sources, "Auto Folder Items ListFile Split TFRecord"),
        (Loader, "classes close load_state_dict num_samples rewind set_epoch state_dict stats"),
    ],
)
def test_the_public_names_stay(owner, names):
    assert set(names.split()) <= set(getattr(owner, "__all__", dir(owner)))


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (Loader, "server rank world_size start_epoch repeat timeout server_options key"),
        (Loader, "collate_fn batch_sampler"),
        (Loader.state_dict, "steps"),
        (presets.imagenet_train, "source batch_size size seed mean std interpolation"),
        (presets.imagenet_eval, "source batch_size size resize mean std interpolation"),
    ],
)
def test_the_public_parameters_stay(function, names):
    assert set(names.split()) <= set(inspect.signature(function).parameters)


def test_the_adapters_stay_and_every_error_has_the_one_base():
    for framework in ("torch", "tensorflow", "mindspore", "paddle"):
        assert importlib.util.find_spec(f"feedline.{framework}")
    errors = [getattr(feedline, name) for name in feedline.__all__ if name.endswith("Error")]
    assert all(issubclass(error, feedline.FeedlineError) for error in errors)
