"""The tests that import JAX. `test_jax.py` runs them in a process with four CPU devices.

JAX fixes its devices at first use, and its threads would make later forks in the process unsafe.
"""

import gc
import re

import jax
import numpy as np
import pytest
import train_jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import feedline
from feedline import BatchError, Field, Recipe, RecipeError, ops, presets, sources
from feedline.jax import Loader
from support.batches import fingerprints, ids_of, labels_only
from support.habits import check_habits
from support.images import write_learnable_folders

MESH = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
BY_ROWS = NamedSharding(MESH, PartitionSpec(("data", "model")))


@pytest.fixture
def recipe(photos):
    return presets.imagenet_train(photos, batch_size=8, size=64)


@pytest.mark.parametrize(
    "place",
    [
        {},
        {"device": jax.devices()[2]},
        {"sharding": BY_ROWS},
        {"device": NamedSharding(MESH, PartitionSpec("data", None, "model", None))},
        {"sharding": NamedSharding(MESH, PartitionSpec())},
    ],
)
def test_kept_batches_have_numpys_values(recipe, server, place):
    with (
        feedline.Loader(recipe, server, repeat=6) as plain,
        Loader(recipe, server, repeat=6, **place) as loader,
    ):
        expected, batches = list(plain), list(loader)
    gc.collect()
    assert fingerprints(batches) == fingerprints(expected)
    for batch, other in zip(batches, expected, strict=True):
        assert isinstance(batch["image"], jax.Array)
        assert batch["label"].tolist() == other["label"].tolist()
        assert batch.names == other.names


def test_batches_are_where_they_were_asked_for(recipe, server):
    with Loader(recipe, server, device=jax.devices()[2], output=("image", "label")) as loader:
        assert [array.devices() for array in loader.peek()] == [{jax.devices()[2]}] * 2
    with Loader(recipe, server, sharding=BY_ROWS) as loader:
        batch = loader.peek()
    assert batch["image"].sharding == BY_ROWS
    assert [shard.data.shape for shard in batch["label"].addressable_shards] == [(2,)] * 4


def test_batches_cross_jit_and_compile_once(recipe, server):
    traces = []

    @jax.jit
    def total(batch):
        traces.append(list(batch))
        return batch["label"].sum()

    with Loader(recipe, server) as loader:
        assert sum(total(batch) for batch in loader) == 8 * (0 + 1 + 2)
    assert traces == [["image", "label"]]


def test_a_transform_gets_numpy_arrays_and_its_result_is_placed(recipe, server):
    def transform(batch):
        batch["image"][:] = 1
        return {"x": batch["image"], "names": batch.names, "count": np.int32(8)}

    with Loader(recipe, server, sharding=BY_ROWS, transform=transform) as loader:
        batch = loader.peek()
    assert batch["x"].sharding == BY_ROWS
    assert (batch["x"].min(), batch["count"], len(batch["names"])) == (1, 8, 8)


def test_batches_that_would_not_split_are_refused_at_once(photos, server):
    with pytest.raises(RecipeError, match="multiple of 4"):
        len(Loader(labels_only(photos, 12, batch_size=6), server, sharding=BY_ROWS))
    short = labels_only(photos, 21, batch_size=4, last_batch="partial")
    with pytest.raises(RecipeError, match='last_batch="pad"'):
        len(Loader(short, server, sharding=BY_ROWS))
    image = Field("image", [ops.Decode(), ops.AspectBuckets([(8, 16), (16, 8)])])
    with pytest.raises(RecipeError, match='last_batch="pad"'):
        len(Loader(Recipe(photos, [image], batch_size=4), server, sharding=BY_ROWS))
    with Loader(short.replace(last_batch="pad"), server, sharding=BY_ROWS) as loader:
        assert sorted(ids_of(loader)) == list(range(21))


def test_a_number_beyond_32_bits_is_not_truncated(photos, server):
    source = sources.Items([next(photos.glob("*/*.jpg"))], [2**40])
    with pytest.raises(BatchError, match=f"{2**40}.*jax_enable_x64"):
        Loader(Recipe(source, [Field("label")], batch_size=1), server).peek()


def test_a_device_name_is_refused(recipe):
    with pytest.raises(RecipeError, match=r"jax\.devices"):
        Loader(recipe, device="gpu")


def test_trainers_habits(photos, server):
    check_habits(Loader, photos, server, examples=3)


def test_the_example_learns(tmp_path, server, capsys):
    data = write_learnable_folders(tmp_path / "data")
    train_jax.main([str(data), "--server", server, "--epochs=6", "--batch-size=8", "--size=32"])
    assert float(re.findall(r"loss (\S+)", capsys.readouterr().out)[-1]) < 0.3
