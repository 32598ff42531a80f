"""Normalizing, erasing and mixing in PyTorch give the server's bytes.

With `device="cpu", compact=True` the loader runs the code that it runs on a GPU.
"""

import warnings

import numpy as np
import pytest
import torch

from feedline import FeedlineWarning, Field, LimitError, Recipe, ops, sources
from feedline._batch.collate import CompactImages
from feedline._transport.session import ServerSession
from feedline.torch import Loader
from feedline.torch._finishing import finish
from feedline_protocol import messages
from feedline_protocol.edits import Finisher
from feedline_protocol.finishing import Finishing
from support.images import write_class_folders
from support.servers import Server

ON_DEVICE = {"device": "cpu", "compact": True}
NORMALIZE = ops.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CROP = ops.RandomResizedCrop((72, 80))
NOISE = ops.RandomErasing(0.7, value="random")
MIX = ops.MixUpOrCutMix(p=0.8)


def recipe_of(folder, *steps, channels=3, batch_size=5, **options):
    image = Field("image", [ops.Decode(channels), *steps])
    label = Field("label", [ops.SoftLabels(smoothing=0.1)])
    return Recipe(sources.Folder(folder), [image, label], batch_size, **options)


def contents(batch):
    fields = {
        name: (value.dtype, value.shape, value.numpy().tobytes()) for name, value in batch.items()
    }
    return fields, np.asarray(batch.ids).tolist(), np.asarray(batch.mask).tolist()


def assert_same_on_device(recipe, server, **options):
    with Loader(recipe, server, compact=False, **options) as loader:
        expected = list(map(contents, loader))
    with Loader(recipe, server, **ON_DEVICE, **options) as loader:
        assert list(map(contents, loader)) == expected
    assert expected


@pytest.mark.parametrize(
    "steps",
    [
        [CROP, NORMALIZE, ops.Layout("CHW"), NOISE, ops.RandomErasing(value=(0.1, -2, 3)), MIX],
        # Rounding this value to float32 first would change its float16.
        [CROP, NORMALIZE, ops.Cast("float16"), NOISE, ops.RandomErasing(value=1.00048828126), MIX],
        [CROP, ops.RandomErasing(value=200), MIX],
        [ops.Resize((20, 30), "bilinear_tf1"), NORMALIZE, NOISE, MIX],
    ],
    ids=["float32 CHW", "float16 HWC", "uint8", "unrounded"],
)
def test_values_and_labels_equal_the_servers(photos, any_server, steps):
    assert_same_on_device(recipe_of(photos, *steps), any_server, repeat=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gpu_gives_the_servers_values_from_pinned_slots(photos, any_server, dtype):
    recipe = recipe_of(photos, CROP, NORMALIZE, ops.Cast(dtype), NOISE, ops.RandomErasing(), MIX)
    with Loader(recipe, any_server, repeat=10) as loader:
        expected = list(map(contents, loader))
    with Loader(recipe, any_server, repeat=10, device="cuda") as loader, warnings.catch_warnings():
        warnings.simplefilter("error", FeedlineWarning)  # A failure to pin is a warning.
        assert [contents(batch.to("cpu")) for batch in loader] == expected


def test_only_uint8_pixels_and_labels_travel(photos, server):
    recipe = recipe_of(photos, CROP, NORMALIZE, ops.RandomErasing(), MIX)
    with Loader(recipe, server, shared_memory=False, **ON_DEVICE) as loader:
        assert {batch["image"].dtype for batch in loader} == {torch.float32}
        assert loader.stats()["frame_bytes"] == 24 * (72 * 80 * 3 + 3 * 4)


def test_the_server_erases_and_mixes_for_other_kinds_of_device(photos, server):
    recipe = recipe_of(photos, CROP, NORMALIZE, ops.RandomErasing(), MIX)
    with Loader(recipe, server, shared_memory=False, device="meta") as loader:
        assert all(batch["image"].is_meta for batch in loader)
        assert loader.stats()["frame_bytes"] == 24 * (72 * 80 * 3 + 3) * 4


@pytest.mark.parametrize("shared_memory", [True, False])
def test_much_noise_in_grey_images_with_padded_batches(photos, server, shared_memory):
    steps = [ops.Resize((200, 200)), ops.Normalize(0.5, 0.2), ops.RandomErasing(1, value="random")]
    recipe = recipe_of(photos, *steps, MIX, channels=1, last_batch="pad")
    assert_same_on_device(recipe, server, shared_memory=shared_memory)


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
@pytest.mark.parametrize(
    ("on_error", "keep_shapes"), [("skip", False), ("skip", True), ("replace", False)]
)
def test_bad_samples_are_dropped_after_mixing(tmp_path, server, on_error, keep_shapes):
    paths = write_class_folders(tmp_path)
    # The last batch is bad altogether.
    for index in (2, 5, 20, 21, 22, 23):
        sorted(paths)[index].write_bytes(b"not an image")
    recipe = recipe_of(tmp_path, CROP, NORMALIZE, NOISE, ops.MixUp(), on_error=on_error)
    assert_same_on_device(recipe, server, keep_shapes=keep_shapes)


def test_a_field_that_is_padded_after_erasing_is_finished_by_the_server(photos, server):
    assert_same_on_device(recipe_of(photos, ops.Resize(20), NORMALIZE, NOISE, ops.Pad()), server)


@pytest.mark.parametrize("mixing", [[], [MIX]])
def test_single_samples_are_finished_on_the_host(photos, server, mixing):
    recipe = recipe_of(photos, CROP, NORMALIZE, NOISE, *mixing)
    full, compact = Loader(recipe, server), Loader(recipe, server, **ON_DEVICE)
    for index in range(24):
        assert contents(compact.dataset[index]) == contents(full.dataset[index])


def test_user_code_gets_finished_images_even_if_it_is_set_later(photos, server):
    recipe = recipe_of(photos, NORMALIZE, NOISE)
    full, compact = Loader(recipe, server), Loader(recipe, server, **ON_DEVICE)
    full.collate_fn = compact.collate_fn = lambda samples: list(map(contents, samples))
    assert list(compact) == list(full)


def test_a_field_that_is_delivered_twice_is_mixed_once(photos, server):
    recipe = recipe_of(photos, CROP, ops.MixUp())
    expected = Loader(recipe, server).peek()["image"]
    first, second = Loader(recipe, server, output=("image", "image"), **ON_DEVICE).peek()
    assert torch.equal(first, expected)
    assert torch.equal(second, expected)


@pytest.mark.parametrize("steps", [[NORMALIZE, NOISE, MIX], [MIX]], ids=["float32", "uint8"])
@pytest.mark.parametrize("order", [1, -1], ids=["device first", "device last"])
def test_jobs_share_batches_whoever_finishes_them(photos, own_server, steps, order):
    recipe, address = recipe_of(photos, CROP, *steps, seed=order + 1), own_server.address
    with Loader(recipe, address, repeat=4) as alone:
        expected = list(map(contents, alone))
    before = own_server.status()["batches_shared"]
    kinds = [ON_DEVICE, {}, {"compact": True}][::order]
    jobs = [Loader(recipe, address, repeat=4, **kind) for kind in kinds]
    for wanted, *batches in zip(expected, *jobs, strict=True):
        for batch in batches:
            assert contents(batch) == wanted
            batch["image"].zero_()
    assert own_server.status()["batches_shared"] - before >= 15


@pytest.fixture(scope="module")
def own_server():
    with Server("/", "--engine", "tuned", "--max-batch-bytes", "2MB") as running:
        yield running


def test_the_noise_counts_against_the_servers_limit(photos, own_server):
    erasings = [ops.RandomErasing(1, (0.3, 0.33), value="random")] * 30
    recipe = recipe_of(photos, CROP, NORMALIZE, *erasings)
    with pytest.raises(LimitError, match="--max-batch-bytes"):
        Loader(recipe, own_server.address, **ON_DEVICE).peek()


def test_a_server_that_ignores_the_request_for_edits_finishes_the_batch(
    photos, server, monkeypatch
):
    send = ServerSession._send

    def send_without_edits(session, message):
        if isinstance(message, messages.Fetch):
            message = messages.Fetch(message.id, message.rows, message.release, message.compact)
        send(session, message)

    monkeypatch.setattr(ServerSession, "_send", send_without_edits)
    assert_same_on_device(recipe_of(photos, CROP, NORMALIZE, NOISE, MIX), server)


@pytest.mark.parametrize("planar", [True, False])
def test_levels_that_no_formula_gives_are_looked_up(planar):
    levels = np.random.default_rng(0).random((3, 256), np.float32)
    finishing = Finishing("float32", planar, (1.0,) * 3, (0.0,) * 3, levels.tobytes())
    pixels = np.arange(2 * 3 * 3 * 3, dtype=np.uint8).reshape(2, 3, 3, 3)
    channels = np.arange(3)[:, None, None] if planar else np.arange(3)
    compact = CompactImages(torch.from_numpy(pixels), Finisher(finishing, planar))
    assert np.array_equal(finish(compact, torch.clone), levels[channels, pixels])
    assert np.array_equal(finishing.column(pixels, np.empty), levels[channels, pixels])
