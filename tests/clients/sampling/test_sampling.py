import pickle
from collections import Counter

import numpy as np
import pytest

from feedline import (
    FeedlineWarning,
    Field,
    Loader,
    Recipe,
    RecipeError,
    Sampling,
    StateError,
    presets,
    sources,
)
from support.batches import fingerprints, ids_of, labels_only
from support.images import write_class_folders
from support.tfrecords import write_shard

LOPSIDED = [0] * 80 + [1] * 16 + [2] * 4


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    path = tmp_path_factory.mktemp("lopsided") / "a.tfrecord"
    write_shard(path, [{"label": [label]} for label in LOPSIDED])
    return sources.TFRecord(path)


def shuffled(source, sampling=None, batch_size=10):
    return Recipe(source, [Field("label")], batch_size, shuffle=True, sampling=sampling)


def counts(loader, field="label"):
    return Counter(value for batch in loader for value in batch[field].tolist())


def test_balanced_classes_come_equally_often_and_in_no_order(shard, server):
    loader = Loader(shuffled(shard, Sampling("balanced", epoch_size=120)), server)
    epochs = [ids_of(loader) for _ in range(12)]
    for ids in epochs:
        assert Counter(LOPSIDED[id] for id in ids) == {0: 40, 1: 40, 2: 40}
        assert len({id for id in ids if id < 80}) == 40
        assert len({LOPSIDED[id] for id in ids[:20]}) == 3
    assert {id for ids in epochs for id in ids} == set(range(100))


def test_samples_come_as_often_as_their_weights_say(photos, server):
    sampling = Sampling(np.array([0, 1, 3, 0.5, 0.5]), epoch_size=20)
    loader = Loader(labels_only(photos, 5, batch_size=4, shuffle=True, sampling=sampling), server)
    assert counts(loader) == {1: 4, 2: 12, 3: 2, 4: 2}


def test_a_subset_is_the_same_in_every_epoch_and_for_every_seed(photos, server):
    def members(sampling, **options):
        loader = Loader(labels_only(photos, 50, batch_size=8, sampling=sampling, **options), server)
        first = ids_of(loader)
        assert sorted(first) == sorted(ids_of(loader))
        assert loader.num_samples == len(first)
        return first

    fifth = members(Sampling(fraction=0.2))
    assert len(set(fifth)) == 10
    assert fifth == sorted(members(Sampling(fraction=0.2), shuffle=True, seed=7))
    assert fifth != members(Sampling(fraction=0.2, fraction_seed=1))
    assert members(Sampling(ids=range(40, 5, -10))) == [10, 20, 30, 40]


@pytest.mark.parametrize("options", [{}, {"weights": "balanced"}, {"repeats": 2, "epoch_size": 60}])
def test_a_fixed_shuffle_keeps_the_first_order_and_draws_new_crops(photos, server, options):
    def epochs(**fixed):
        sampling = Sampling(**options, **fixed)
        recipe = presets.imagenet_train(photos, batch_size=6, size=16, sampling=sampling)
        with Loader(recipe, server) as loader:
            return [tuple(zip(*fingerprints(loader), strict=True)) for _ in range(2)]

    usual, (first, second) = epochs(), epochs(reshuffle=False)
    assert first == usual[0]
    assert second[0] == first[0] != usual[1][0]
    assert not set(first[1]) & set(second[1])


def test_a_recipe_that_reshuffles_does_not_send_the_option(shard):
    """Released servers refuse keys that they do not know."""
    recipe = shuffled(shard, Sampling(fraction=0.5, reshuffle=np.True_))
    for each in (recipe, pickle.loads(pickle.dumps(recipe))):
        assert each.to_dict()["sampling"] == {"fraction": 0.5}


def test_substitutes_come_from_the_subset(tmp_path, server):
    write_class_folders(tmp_path)[3].write_bytes(b"")
    recipe = presets.imagenet_train(tmp_path, batch_size=2, size=8, sampling=Sampling(ids=[3, 9]))
    with pytest.warns(FeedlineWarning):
        assert set(ids_of(Loader(recipe, server, repeat=5))) == {9}


def test_repeats_are_the_same_image_with_other_crops(photos, server):
    recipe = presets.imagenet_train(photos, batch_size=6, size=16, sampling=Sampling(repeats=3))
    ids, digests = zip(*fingerprints(Loader(recipe, server)), strict=True)
    assert ids[::3] == ids[1::3] == ids[2::3]
    assert (len(set(ids)), len(set(digests))) == (8, 24)


def test_a_long_epoch_goes_through_the_data_again_in_another_order(photos, server):
    recipe = labels_only(photos, 10, batch_size=5, shuffle=True, sampling=Sampling(epoch_size=25))
    ids = ids_of(Loader(recipe, server))
    assert sorted(ids[:10]) == sorted(ids[10:20]) == list(range(10))
    assert ids[:10] != ids[10:20]


def test_sources_mix_by_weight_and_a_class_name_is_one_label(photos, tmp_path, server):
    path = next(photos.glob("*/*.jpg"))
    extra = sources.Items([path] * 4, ["class1", "a", "a", "a"])
    mixed = sources.Mix([sources.Folder(photos), extra], weights=[1, 3])
    recipe = shuffled(mixed).replace(fields=[Field("label"), Field("source")])
    loader = Loader(recipe, server)
    assert loader.classes == ["a", "class0", "class1", "class2"]
    assert counts(loader, "source") == {0: 7, 1: 21}
    for batch in loader:
        for id, name, label in zip(batch.ids, batch.names, batch["label"], strict=True):
            assert name.startswith("0:class" if id < 24 else "1:")
            assert label == (1 + id // 8 if id < 24 else 2 if id == 24 else 0)


def test_files_and_shards_mix_with_their_own_splits(photos, tmp_path, server):
    image = next(photos.glob("*/*.jpg")).read_bytes()
    write_shard(tmp_path / "a.tfrecord", [{"image": image, "label": [7]}] * 5)
    held_out = sources.Folder(photos, split=sources.Split("test", 0.25))
    mixed = sources.Mix([sources.Auto(tmp_path / "a.tfrecord"), held_out])
    (batch,) = Loader(presets.imagenet_eval(mixed, batch_size=16, size=8, resize=8), server)
    (alone,) = Loader(presets.imagenet_eval(held_out, batch_size=16, size=8, resize=8), server)
    assert batch.ids.tolist() == [*range(5), *(alone.ids + 5)]
    assert batch["label"].tolist() == [7] * 5 + alone["label"].tolist()
    assert np.array_equal(batch["image"][5:], alone["image"])


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling("balanced", epoch_size=150),
        Sampling(fraction=0.6, repeats=2),
        Sampling(range(100)),
        Sampling(reshuffle=False),
    ],
)
def test_any_sampling_is_sharded_and_resumed_like_the_plain_order(shard, server, sampling):
    recipe = shuffled(shard, sampling)
    whole = ids_of(Loader(recipe, server))
    loader = Loader(recipe, server)
    batches = iter(loader)
    steps = len(loader) - 2
    assert ids_of(next(batches) for _ in range(steps)) == whole[: 10 * steps]
    ranks = [Loader(recipe.replace(batch_size=5), server, rank=n, world_size=2) for n in range(2)]
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    assert ids_of(b for step in zip(*ranks, strict=True) for b in step) == whole[10 * steps :]
    with pytest.raises(StateError, match="sampling"):
        Loader(shuffled(shard), server).load_state_dict(loader.state_dict())


def test_sampling_that_cannot_work_is_refused(shard, server):
    fixed, repeated = Sampling(reshuffle=False), Sampling(repeats=2, reshuffle=False)
    for make, message in [
        (lambda: Sampling([1, -1]), "weights"),
        (lambda: Sampling(""), "weights"),
        (lambda: shuffled(shard, Sampling("balanced")).replace(shuffle=False), "shuffle"),
        (lambda: sources.Mix([shard], [1, 2]), "one number per source"),
        (lambda: len(Loader(shuffled(shard, Sampling([1, 2])), server)), "each of the 100"),
        (lambda: len(Loader(shuffled(shard, Sampling(ids=[100])), server)), "below"),
        (lambda: len(Loader(shuffled(shard, Sampling([1], [5])), server)), "each of the 100"),
        (lambda: len(Loader(shuffled(shard, Sampling(fraction=0.001)), server)), "leaves none"),
        (lambda: Loader(shuffled(shard, Sampling(repeats=2)), server, sampler=[0]), "sampler"),
        (lambda: Loader(shuffled(shard, fixed), server, sampler=[0]), "reshuffle"),
        (lambda: len(Loader(shuffled(shard, repeated), server)), "reshuffle=False.*epoch_size=200"),
    ]:
        with pytest.raises(RecipeError, match=message):
            make()


def test_presets_take_a_weighted_mix(shard):
    mixed = sources.Mix([shard, sources.Auto("b")], [3, 1])
    assert presets.imagenet_train(mixed, batch_size=8).source == mixed
    assert presets.imagenet_eval(mixed, batch_size=8, shuffle=True).is_weighted
    with pytest.raises(RecipeError, match="shuffle must be True"):
        presets.imagenet_eval(mixed, batch_size=8)


def test_a_mixed_and_weighted_recipe_round_trips(shard):
    recipe = shuffled(sources.Mix([shard, sources.Auto("b")], [1, 0.5]), Sampling("balanced"))
    assert Recipe.from_toml(recipe.to_toml()) == recipe


def test_repeats_in_order_must_say_how_long_the_epoch_is(photos, server):
    recipe = labels_only(photos, 3, batch_size=2, sampling=Sampling(repeats=2))
    with pytest.raises(RecipeError, match=r"only the first 2 of the 3 .* epoch_size=6"):
        len(Loader(recipe, server))
    whole = recipe.replace(sampling=Sampling(repeats=2, epoch_size=6))
    assert ids_of(Loader(whole, server)) == [0, 0, 1, 1, 2, 2]


def test_weights_whose_sum_overflows_keep_their_proportion(photos, server):
    recipe = labels_only(photos, 4, batch_size=4, shuffle=True, sampling=Sampling([1e308] * 4))
    assert sorted(ids_of(Loader(recipe, server))) == [0, 1, 2, 3]


def test_balancing_says_which_samples_it_leaves_out(tmp_path, server):
    path = write_shard(tmp_path / "a.tfrecord", [{"label": [0]}, {"other": [1]}, {"label": [1]}])
    source = sources.TFRecord(path)
    with pytest.warns(FeedlineWarning, match="leaves out 1 .*a.tfrecord#1"):
        assert set(ids_of(Loader(shuffled(source, Sampling("balanced"), 3), server))) == {0, 2}
    with pytest.warns(FeedlineWarning), pytest.raises(RecipeError, match="needs labels"):
        len(Loader(shuffled(source, Sampling("balanced", ids=[1]), 1), server))
