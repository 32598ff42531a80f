"""`sources.Dataset`, through a shared server that may run `support.datasets`."""

import numpy as np
import pytest

import feedline
from feedline import Field, Loader, Recipe, Sampling, ops, presets, sources
from support import datasets
from support.datasets import Meta
from support.nested import assert_same
from support.servers import Server
from support.shared import REPOSITORY


@pytest.fixture(scope="module")
def dataset_server(isolated_environment):
    prefix = ("env", f"PYTHONPATH={REPOSITORY / 'tests'}")
    with Server("/", "--allow-code", "support.datasets", prefix=prefix) as running:
        yield running.address


def source(name, **options):
    return sources.Dataset(f"support.datasets:{name}", **options)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_recipe_without_fields_gives_batches_shaped_like_a_sample(dataset_server, shared_memory):
    recipe = Recipe.from_json(Recipe(source("nested"), batch_size=4).to_json())
    with Loader(recipe, dataset_server, shared_memory=shared_memory) as loader:
        *_, last = loader
    images = np.stack([datasets.nested_sample(index)[0] for index in (8, 9)])
    meta = Meta(["é8", "é9"], np.array([4, 4.5]))
    assert_same(last, (images, {"id": np.array([8, 9]), "meta": meta}))


def test_single_samples_and_a_collate_fn_get_what_the_data_set_returned(dataset_server):
    expected = list(map(datasets.nested_sample, range(10)))
    with Loader(Recipe(source("nested")), dataset_server) as loader:
        assert_same(list(loader), expected)
        assert_same(loader.sample(3), expected[3])
    recipe = Recipe(source("nested"), batch_size=10)
    with Loader(recipe, dataset_server, collate_fn=tuple) as loader:
        assert_same(list(loader), [tuple(expected)])


def test_fields_name_values_at_any_depth(dataset_server):
    fields = [
        Field("boxes", [ops.Ragged()], "1.boxes"),
        Field("tokens", [ops.Pad(value=-1)], "label.tokens"),
        Field("rare", column="1.rare", default=0),
        Field("target", [ops.Ragged()], "1"),
        Field("absent", optional=True),
    ]
    with Loader(Recipe(source("boxes"), fields, batch_size=3), dataset_server) as loader:
        batch = loader.peek()
    assert [boxes.shape for boxes in batch["boxes"]] == [(0, 4), (1, 4), (2, 4)]
    assert batch["tokens"].tolist() == [[-1, -1], [0, -1], [0, 1]]
    assert batch["rare"].tolist() == [0, 5, 0]
    assert_same(batch["target"], [datasets.boxes_sample(index)[1] for index in range(3)])
    assert (batch.names, "absent" in batch) == (["#0", "#1", "#2"], False)


def test_images_in_any_form_work_with_a_preset(dataset_server):
    recipe = presets.imagenet_train(source("Photos"), batch_size=8, size=16, dtype="uint8")
    with Loader(recipe, dataset_server) as loader:
        (batch,) = loader
        assert loader.classes == ["cat", "dog"]
    assert (batch["image"] == np.reshape([200, 100, 50], (3, 1, 1))).all()
    assert batch["label"].tolist() == (batch.ids % 2).tolist()


def test_a_split_and_balanced_weights_work(dataset_server):
    split = sources.Split("test", 0.5, stratify=True)
    options = {"batch_size": 4, "shuffle": True, "sampling": Sampling(weights="balanced")}
    recipe = Recipe(source("Photos", split=split), [Field("label")], **options)
    with Loader(recipe, dataset_server) as loader:
        assert sorted(loader.peek()["label"].tolist()) == [0, 0, 1, 1]


def test_each_part_of_a_mix_draws_anew_in_each_epoch(dataset_server):
    recipe = Recipe(sources.Mix([source("draws"), source("draws")]), batch_size=24)
    with Loader(recipe, dataset_server, repeat=2) as loader:
        first, second = loader
    assert first["id"].tolist() == [*range(12)] * 2
    assert len({*first["python"], *second["python"]}) == 48


def test_an_exception_is_a_bad_sample_with_the_users_traceback(dataset_server):
    recipe = Recipe(source("boxes"), [Field("id", column="0")], batch_size=10)
    message = r"(?s)Sample 7.*KeyError: 'no annotation'.*in boxes_sample"
    with (
        Loader(recipe, dataset_server) as loader,
        pytest.raises(feedline.SampleError, match=message),
    ):
        loader.peek()
    with Loader(recipe.replace(on_error="skip"), dataset_server) as loader:
        assert loader.peek()["id"].tolist() == [0, 1, 2, 3, 4, 5, 6, 8, 9]


@pytest.mark.parametrize("batch_size", [6, None])
def test_a_value_that_cannot_be_sent_spoils_only_its_sample(dataset_server, batch_size):
    recipe = Recipe(source("one_unsendable"), batch_size=batch_size, on_error="skip")
    with (
        Loader(recipe, dataset_server) as loader,
        pytest.warns(feedline.FeedlineWarning, match="holds a object, which cannot be sent"),
    ):
        ids = np.hstack([ids for ids, _ in loader])
    assert ids.tolist() == [0, 1, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "fields", "error", "message"),
    [
        ("nested", [Field("boxes")], feedline.SourceError, "no column 'boxes'.*1.meta.name"),
        ("nested", [Field("label", [ops.Cast("int32")])], feedline.SourceError, "nested values"),
        ("not_a_dataset", [], feedline.SourceError, "lacks __getitem__ or __len__"),
        ("boxes", [], feedline.BatchError, r"sample\[1\].* cannot be batched"),
    ],
)
def test_mistakes_are_explained(dataset_server, name, fields, error, message):
    with (
        Loader(Recipe(source(name), fields, batch_size=4), dataset_server) as loader,
        pytest.raises(error, match=message),
    ):
        loader.peek()


@pytest.mark.parametrize("dataset", [datasets.nested(), "os:getcwd"])
def test_a_shared_server_refuses_objects_and_other_modules(dataset_server, dataset):
    with (
        Loader(Recipe(sources.Dataset(dataset)), dataset_server) as loader,
        pytest.raises(feedline.AccessError, match="--allow-code"),
    ):
        loader.peek()


@pytest.mark.parametrize("dataset", [iter([1]), datasets.Photos, "photos/train"])
def test_what_is_not_a_data_set_is_refused_at_once(dataset):
    with pytest.raises(feedline.RecipeError, match=r"module:(factory|name)"):
        sources.Dataset(dataset)
