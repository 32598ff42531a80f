import itertools
import json
import shutil

import pytest

from feedline import Field, Loader, Recipe, StateError, ops, presets, sources
from support.batches import fingerprints, ids_of, labels_only
from support.tfrecords import write_image_shards


@pytest.fixture
def recipe(photos):
    return presets.imagenet_train(photos, batch_size=5, size=16, seed=3, last_batch="partial")


def saved(loader, **options):
    return json.loads(json.dumps(loader.state_dict(**options)))


def resumed(state, *arguments, **options):
    loader = Loader(*arguments, **options)
    loader.load_state_dict(state)
    return loader


def state_after(steps, *arguments, **options):
    with Loader(*arguments, **options) as loader:
        assert len(list(itertools.islice(loader, steps))) == steps
        return saved(loader)


@pytest.mark.parametrize(
    ("policy", "repeat"), [("drop", 1), ("partial", 1), ("pad", 1), ("partial", 2), ("wrap", 2)]
)
def test_resuming_at_every_step_gives_the_rest(recipe, server, policy, repeat):
    recipe = recipe.replace(last_batch=policy)
    options = {"rank": 1, "world_size": 2, "repeat": repeat}
    with Loader(recipe, server, **options) as loader:
        states, steps = [saved(loader)], []
        for batch in itertools.chain(loader, loader):
            steps.append(fingerprints([batch]))
            states.append(saved(loader))
    for done, state in enumerate(states[:-1]):
        with resumed(state, recipe, server, **options) as loader:
            rest = [fingerprints([batch]) for batch in loader]
        assert rest == steps[done : len(steps) // 2 if done < len(steps) // 2 else None]


@pytest.mark.filterwarnings("error")
def test_a_resumed_epoch_ends_if_its_rest_cannot_fill_a_step(recipe, server):
    recipe = recipe.replace(last_batch="drop")
    state = state_after(len(Loader(recipe, server)) - 1, recipe, server)
    with resumed(state, recipe, server, rank=0, world_size=3) as loader:
        assert list(loader) == []
        assert resumed(saved(loader), recipe, server).epoch == 1
        assert [batch.epoch for batch in loader] == [1] * len(loader)


@pytest.mark.parametrize(("world_size", "batch_size"), [(1, 7), (3, 2), (4, 1)])
@pytest.mark.parametrize("policy", ["partial", "pad"])
def test_a_resized_job_gets_the_same_samples_and_crops(
    recipe, server, world_size, batch_size, policy
):
    whole = fingerprints(Loader(recipe, server))
    states = [state_after(1, recipe, server, rank=rank, world_size=2) for rank in range(2)]
    assert states[0] == states[1]
    resized = recipe.replace(batch_size=batch_size, last_batch=policy)
    rest = [
        row
        for rank in range(world_size)
        for row in fingerprints(
            resumed(states[0], resized, server, rank=rank, world_size=world_size)
        )
    ]
    assert sorted(rest) == sorted(whole[10:])


def test_another_frameworks_layout_is_the_same_recipe(photos, recipe, server):
    other = presets.imagenet_train(photos, batch_size=5, size=16, seed=3, layout="HWC")
    batch = next(iter(resumed(state_after(1, recipe, server), other, server)))
    expected = list(Loader(recipe, server))[1]
    assert (batch["image"].transpose(0, 3, 1, 2) == expected["image"]).all()


def test_set_epoch_after_loading_keeps_the_cursor_only_in_the_saved_epoch(recipe, server):
    second, third = (ids_of(Loader(recipe, server, start_epoch=epoch)) for epoch in (2, 3))
    midway, ended = (state_after(steps, recipe, server, start_epoch=2) for steps in (2, 5))
    cases = [(midway, 2, second[10:]), (midway, 3, third), (ended, 2, []), (ended, 3, third)]
    for state, epoch, expected in cases:
        with resumed(state, recipe, server) as loader:
            loader.set_epoch(epoch)
            assert len(loader) == 5
            assert ids_of(loader) == expected
            assert loader.epoch == epoch + 1


def test_a_state_can_be_saved_again_before_the_first_step(recipe, server):
    state = state_after(2, recipe, server)
    assert saved(resumed(state, recipe, server)) == state


def test_batches_pulled_ahead_of_training_are_given_again(recipe, server):
    with Loader(recipe, server) as loader:
        pulled = [*loader, *itertools.islice(loader, 2)]
        state = saved(loader, steps=3)
        assert fingerprints(resumed(state, recipe, server)) == fingerprints(pulled[3:5])
        with pytest.raises(StateError, match="steps must be from 0 to 7, but is 8"):
            loader.state_dict(steps=8)
        loader.rewind(3)
        assert loader.steps == 3
        assert fingerprints(loader) == fingerprints(pulled[3:5])
        assert fingerprints(loader)[:10] == fingerprints(pulled[5:])


def test_resuming_at_step_100_000_fetches_nothing_before_it(photos, server):
    recipe = labels_only(photos, 24, batch_size=4, shuffle=True)
    state = state_after(4, recipe, server, repeat=None) | {"epoch": 16_666}
    with resumed(state, recipe, server, repeat=None, prefetch=0) as loader:
        assert ids_of(itertools.islice(loader, 2)) == ids_of(
            Loader(recipe, server, start_epoch=16_666)
        )[16:]  # fmt: skip
        assert loader.stats()["batches"] == 2


@pytest.mark.parametrize("letter", ["x", '"', "\x01", "é"])
def test_the_state_stays_under_a_kilobyte(photos, server, letter):
    source = sources.Folder(str(photos), split=sources.Split("train", 1 / 3, seed=2**63 - 1))
    fields = [Field(f"{letter * 22}{n:02}", column="label") for n in range(40)]
    loader = Loader(Recipe(source, fields, seed=2**63 - 1), server, start_epoch=10**12)
    assert len(json.dumps(loader.state_dict())) < 1000


def test_a_state_of_another_recipe_is_refused_with_what_differs(photos, recipe, server):
    state = state_after(1, recipe, server)
    split = sources.Folder(str(photos), split=sources.Split("train", 0.25))
    image, label = recipe.fields
    larger = presets.imagenet_train(photos, batch_size=5, size=24)
    others = {
        "seed is 3 in the state and 4 now": recipe.replace(seed=4),
        "shuffle is True in the state and False now": recipe.replace(shuffle=False),
        "split is none in the state and train, test_rate 0.25": recipe.replace(source=split),
        r"field\(s\) image\.": recipe.replace(fields=larger.fields),
        r"field\(s\) label\.": recipe.replace(fields=[image, Field(label.name, [ops.Offset(1)])]),
    }
    for difference, other in others.items():
        with Loader(other, server) as loader:
            with pytest.raises(StateError, match=difference):
                loader.load_state_dict(state)
            loader.load_state_dict(state, strict=False)
            assert len(ids_of(loader)) == loader.num_samples - 5


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda path: path.unlink(), "has 24 samples in the state and 23 now"),
        (lambda path: path.rename(path.with_name("0.jpg")), "names, order or labels"),
        (lambda path: path.write_bytes(path.read_bytes() + b"more"), "contents of its files"),
    ],
)
def test_a_state_of_other_data_is_refused(photos, recipe, server, tmp_path, change, difference):
    copy = shutil.copytree(photos, tmp_path / "copy")
    change(copy / "class0" / "0003.jpg")
    with pytest.raises(StateError, match=difference):
        resumed(
            state_after(1, recipe, server), recipe.replace(source=sources.Auto(str(copy))), server
        )


@pytest.mark.parametrize("inside", ["photos", "list.txt", "shards"])
def test_moved_data_is_the_same_data(photos, server, tmp_path, inside):
    here = tmp_path / "here"
    names = sorted(shutil.copytree(photos, here / "photos").glob("*/*.jpg"))
    (here / "list.txt").write_text("".join(f"{name.relative_to(here)} 1\n" for name in names))
    write_image_shards(here / "shards")
    recipe = presets.imagenet_train(here / inside, batch_size=4, size=16)
    whole, state = fingerprints(Loader(recipe, server)), state_after(2, recipe, server)
    there = shutil.copytree(here, tmp_path / "over" / "there", copy_function=shutil.copy)
    shutil.rmtree(here)
    moved = presets.imagenet_train(there / inside, batch_size=4, size=16)
    assert fingerprints(resumed(state, moved, server)) == whole[8:]


def test_an_invalid_state_is_refused_and_keeps_the_cursor(recipe, server):
    state = state_after(1, recipe, server)
    with Loader(recipe, server) as loader:
        with pytest.raises(StateError, match="format version 2"):
            loader.load_state_dict({"version": 2})
        for wrong in ({}, {"model": 1}, state | {"used": -1}, state | {"identity": None}, None):
            with pytest.raises(StateError, match="not what a loader's state_dict"):
                loader.load_state_dict(wrong)
        assert len(ids_of(loader)) == 24
