import json
import pickle
import shutil
from collections import Counter

import pytest

from feedline import (
    FeedlineWarning,
    Field,
    Loader,
    Recipe,
    RecipeError,
    Sampling,
    SourceError,
    StateError,
    presets,
    sources,
)
from feedline.sources import Split
from support.batches import ids_of
from support.images import write_class_folders
from support.tfrecords import write_shard, write_shards

LABELS = [0] * 24 + [1] * 12 + [2] * 4
VISITS = [
    {"label": [label], "patient": b"p%d" % (n * 7 % 40 // 3), "site": [n % 2], "weight": [n % 4]}
    for n, label in enumerate(LABELS)
]


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("visits")
    write_shards(folder, VISITS, shards=4)
    return folder


def recipe_of(source, **options):
    return Recipe(source, [Field("label")], 4, **options)


@pytest.fixture
def members(server):
    def read(path, *arguments, **options):
        with Loader(
            recipe_of(sources.Auto(path, split=Split(*arguments, **options))), server
        ) as it:
            return ids_of(it)

    return read


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"folds": 5, "fold": 3}, [12, 21, 23, 24, 25, 30, 34, 36]),
        ({"test_rate": 0.25, "stratify": True}, [3, 5, 8, 12, 13, 22, 24, 32, 33, 37]),
        ({"test_rate": 0.25, "stratify": "site"}, [0, 14, 15, 17, 21, 23, 24, 25, 26, 32]),
        ({"test_rate": 0.25, "group": "patient"}, [1, 7, 10, 13, 16, 17, 18, 24, 30, 33]),
        ({"test_rate": 0.25, "stable": True}, [5, 6, 7, 8, 10, 14, 16, 25, 26, 27, 35, 36, 39]),
        ({"folds": 4, "fold": 1, "stratify": True}, [5, 8, 11, 13, 15, 20, 25, 30, 32, 36]),
        (
            {"folds": 4, "fold": 1, "stratify": True, "group": "patient"},
            [2, 4, 11, 17, 19, 21, 27, 28, 34, 36],
        ),
        ({"folds": 4, "fold": 1, "group": "patient", "stable": True}, [1, 8, 18, 24, 25, 31]),
    ],
)
def test_the_parts_never_change_and_hold_every_sample_once(visits, members, options, expected):
    test, train = (members(visits, part, seed=1, **options) for part in ("test", "train"))
    assert sorted(test + train) == list(range(40))
    if "group" in options:
        assert not {VISITS[id]["patient"] for id in test} & {VISITS[id]["patient"] for id in train}
    assert test == expected


def test_a_stratified_split_is_the_same_alone_and_in_a_mix(photos, visits, members, server):
    split = Split("test", 0.25, stratify=True)
    alone = members(visits, "test", 0.25, stratify=True)
    assert Counter(LABELS[id] for id in alone) == {0: 6, 1: 3, 2: 1}
    parts = [
        sources.Folder(photos, split=Split("test", 0.25)),
        sources.TFRecord(visits, split=split, classes=["z", "class1", "a"]),
        sources.Folder(photos, split=split),
    ]
    assert ids_of(Loader(recipe_of(sources.Mix(parts)), server)) == [
        *members(photos, "test", 0.25),
        *(id + 24 for id in alone),
        *(id + 64 for id in members(photos, "test", 0.25, stratify=True)),
    ]


def test_a_stable_split_survives_added_removed_and_moved_files(photos, tmp_path, server):
    def test_names(folder):
        source = sources.Folder(folder, split=Split("test", 0.4, stable=True))
        return {name for batch in Loader(recipe_of(source), server) for name in batch.names}

    before, moved = test_names(photos), shutil.copytree(photos, tmp_path / "moved")
    shutil.copytree(moved / "class0", moved / "added")
    (moved / min(before)).unlink()
    after = test_names(moved)
    assert {name for name in after if not name.startswith("added/")} == before - {min(before)}
    assert 4 < len(before) < len(after)


def test_a_group_is_the_same_as_a_number_and_as_text(tmp_path, members):
    found = []
    for kind, store in enumerate([lambda n: [n], lambda n: [float(n)], lambda n: b"%d" % n]):
        records = [{"label": [0], "patient": store(n // 2)} for n in range(40)]
        path = write_shard(tmp_path / f"{kind}.tfrecord", records)
        found.append(members(path, "test", 0.5, group="patient", stable=True))
    assert found[0] == found[1] == found[2]


def test_a_sample_of_no_group_is_in_neither_part(tmp_path, members):
    path = write_shard(tmp_path / "a.tfrecord", [{"label": [0]}, *VISITS])
    with pytest.warns(FeedlineWarning, match="leaves out 1 .* patient .*a.tfrecord#0"):
        both = [members(path, part, 0.5, group="patient") for part in ("train", "test")]
    assert sorted(both[0] + both[1]) == list(range(1, 41))


def test_substitutes_come_from_the_same_part(tmp_path, members, server):
    files = write_class_folders(tmp_path)
    test = members(tmp_path, "test", 0.25, stratify=True)
    files[test[0]].write_bytes(b"")
    source = sources.Folder(tmp_path, split=Split("test", 0.25, stratify=True))
    with pytest.warns(FeedlineWarning):
        seen = ids_of(
            Loader(presets.imagenet_train(source, batch_size=6, size=8), server, repeat=8)
        )
    assert set(seen) == set(test[1:])


@pytest.mark.parametrize("weights", [None, "weight", "balanced"])
def test_a_split_in_windows_resumes_on_another_world_size(visits, members, server, weights):
    def loader_of(fold, batch_size=4, **ranks):
        split = Split("train", folds=4, fold=fold, stratify=True, group="patient")
        sampling = Sampling(weights, shuffle_window=8, epoch_size=24)
        recipe = recipe_of(sources.TFRecord(visits, split=split), shuffle=True, sampling=sampling)
        assert recipe == Recipe.from_toml(recipe.to_toml()) == pickle.loads(pickle.dumps(recipe))
        return Loader(recipe.replace(batch_size=batch_size), server, **ranks)

    whole, loader = ids_of(loader_of(1)), loader_of(1)
    assert not set(whole) & set(
        members(visits, "test", folds=4, fold=1, stratify=True, group="patient")
    )
    batches = iter(loader)
    assert ids_of(next(batches) for _ in range(3)) == whole[:12]
    state = json.loads(json.dumps(loader.state_dict()))
    ranks = [loader_of(1, 2, rank=rank, world_size=3) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(state)
    assert ids_of(batch for step in zip(*ranks, strict=True) for batch in step) == whole[12:]
    with pytest.raises(StateError, match=r"fold 1 of 4, .* in the state and train, fold 2 of 4"):
        loader_of(2).load_state_dict(state)


def test_a_plain_split_sends_no_new_option():
    """Released servers refuse keys that they do not know."""
    recipe = recipe_of(sources.Auto("data", split=Split("test", 0.2, 1)))
    assert pickle.loads(pickle.dumps(recipe)).to_dict()["source"] == {
        "type": "auto",
        "path": "data",
        "split": {"part": "test", "test_rate": 0.2, "seed": 1},
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "test_rate must be a share"),
        ({"test_rate": 0.2, "fold": 1}, "number of folds"),
        ({"folds": 5, "fold": 5}, "from 0 to 4"),
        ({"folds": 1}, "from 2 up"),
        ({"folds": 5, "test_rate": 0.1}, "left out or be 1/5"),
        ({"folds": 5, "stable": True, "stratify": True}, "cannot be combined"),
        ({"folds": 5, "group": "site", "stratify": "site"}, "another column"),
        ({"folds": 5, "stratify": LABELS}, "name of a column"),
    ],
)
def test_options_that_do_not_fit_together_are_refused(options, message):
    with pytest.raises(RecipeError, match=message):
        Split("train", **options)


def test_data_that_cannot_be_split_as_asked_is_refused(visits, tmp_path, members):
    with pytest.raises(SourceError, match=r"group='patent'.*'patient'"):
        members(visits, "test", 0.2, group="patent")
    with pytest.raises(RecipeError, match=r"40 samples in 2 group\(s\) is empty at fold 4 of 5"):
        members(visits, "test", folds=5, fold=4, group="site")
    path = write_shard(tmp_path / "a.tfrecord", [{"label": [0.5]}] * 4)
    with pytest.raises(RecipeError, match=r"stratify=True.* one whole number.*#0' has 0.5"):
        members(path, "test", 0.5, stratify=True)


def test_a_column_weights_the_samples_as_its_numbers_would(visits, server):
    def epoch(weights, source=visits):
        sampling = Sampling(weights, epoch_size=60)
        return ids_of(Loader(recipe_of(source, shuffle=True, sampling=sampling), server))

    assert Counter(epoch("weight")) == {id: id % 4 for id in range(40) if id % 4}
    assert epoch("weight") == epoch([id % 4 for id in range(40)])
    mixed = epoch("weight", sources.Mix([visits, visits], weights=[1, 2]))
    assert sum(id < 40 for id in mixed) == 20
    assert all(id % 4 for id in mixed)


def test_weights_that_are_missing_or_wrong_are_reported(tmp_path, server):
    def epoch(name, *values, column="weight"):
        records = [{"label": [0]} | ({"weight": value} if value else {}) for value in values]
        path = write_shard(tmp_path / f"{name}.tfrecord", records)
        return ids_of(Loader(recipe_of(path, shuffle=True, sampling=Sampling(column)), server))

    with pytest.warns(FeedlineWarning, match="leaves out 2 .*gaps.tfrecord#1"):
        assert epoch("gaps", [1.0], None, [float("nan")]) == [0]
    with pytest.raises(RecipeError, match=r"from 0 up, but 'negative.tfrecord#1' has -2"):
        epoch("negative", [1], [-2])
    with pytest.raises(RecipeError, match=r"one number .* has b'high'"):
        epoch("text", b"high")
    with pytest.raises(RecipeError, match="a weight above 0"):
        epoch("zeros", [0], [0])
    with pytest.raises(SourceError, match="weights='balance' needs the column 'balance'"):
        epoch("typo", [1], column="balance")
