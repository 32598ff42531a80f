from collections import Counter

import msgspec
import numpy as np
import pytest

from feedline import Field, Loader, Recipe, RecipeError, Sampling, StateError, presets, sources
from feedline._checkpoint.state import RunIdentity
from feedline._sampling.order import Order
from feedline_protocol.messages import DatasetInfo, Runs
from support.batches import ids_of
from support.tfrecords import write_shards


def info_of(*parts, whole=(False,)):
    """Each part is the lengths of a source's runs."""
    counts = tuple(int(sum(lengths)) for lengths in parts)
    runs = tuple(
        Runs(np.cumsum([0, *lengths[:-1]]).astype("<i8").tobytes(), is_whole)
        for lengths, is_whole in zip(parts, whole, strict=True)
    )
    return DatasetInfo(sum(counts), "", "", (), part_counts=counts * (len(parts) > 1), runs=runs)


def recipe_of(source="data", batch_size=10, **sampling):
    sampling = Sampling(**sampling) if sampling else None
    return Recipe(source, [Field("label")], batch_size, shuffle=True, sampling=sampling)


def epoch_of(info, source="data", epoch=0, **sampling):
    order = Order(recipe_of(source, **sampling), info)
    return order.ids(epoch, range(order.count))


def most_open(runs):
    """The most runs that are between their first and their last read at one time."""
    _, firsts = np.unique(runs, return_index=True)
    _, from_end = np.unique(runs[::-1], return_index=True)
    changes = np.bincount(firsts, minlength=len(runs) + 1)
    return (changes - np.bincount(len(runs) - from_end, minlength=len(runs) + 1)).cumsum().max()


@pytest.mark.parametrize("seed", range(20))
def test_any_layout_gives_each_sample_once_and_can_start_anywhere(seed):
    random = np.random.default_rng(seed)
    parts = [
        [*random.integers(0, random.choice([3, 40, 400]), random.integers(0, 12)), 2]
        for _ in range(random.integers(1, 4))
    ]
    info = info_of(*parts, whole=(random.random(len(parts)) < 0.5).tolist())
    source = sources.Mix(["data"] * len(parts)) if parts[1:] else "data"
    sampling = {"shuffle_window": random.choice([1, 30, 200]), "fraction": [None, 0.5][seed % 2]}
    ids = epoch_of(info, source, 3, **sampling)
    order = Order(recipe_of(source, **sampling), info)
    assert sorted(ids) == order.selection.all_ids().tolist()
    assert order.ids(3, range(len(ids) // 2, len(ids))).tolist() == ids[len(ids) // 2 :].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fraction": 0.1},
        {"repeats": 3},
        {"weights": np.arange(20_000) % 7},
        {"source": sources.Auto("data", split=sources.Split("test", 0.2))},
    ],
    ids=lambda options: "".join(options),
)
def test_only_a_window_of_row_groups_is_in_use_at_a_time(options):
    runs = epoch_of(info_of([100] * 200, whole=[True]), shuffle_window=2000, **options) // 100
    # The block of each of the four streams may begin and end inside a row group.
    assert 15 <= most_open(runs) <= 20 + 2 * 4


def test_row_groups_longer_than_the_window_are_read_four_at_a_time_and_shuffled_inside():
    ids = epoch_of(info_of([1000] * 12, whole=[True]), shuffle_window=200)
    assert most_open(ids // 1000) <= 8
    assert len(set(ids[:100] // 1000)) == 4
    assert len(set(ids[:100] % 1000 // 100)) == 10


@pytest.mark.parametrize("lengths", [[16_000], [4000] * 4, [500] * 32])
def test_a_window_mixes_blocks_of_long_shards_and_other_blocks_in_each_epoch(lengths):
    first, second = (epoch_of(info_of(lengths), epoch=n, shuffle_window=800) for n in range(2))
    for window in first.reshape(-1, 800):
        assert 2 <= (np.diff(np.sort(window)) > 1).sum() + 1 <= 32
        assert len(set(window[:64] // 1000)) >= 8
    assert len(set(first[:800]) & set(second[:800])) < 600


def test_the_default_window_is_only_for_formats_that_are_read_in_whole_runs():
    plain = epoch_of(DatasetInfo(30_000, "", "", ())).tolist()
    row_groups = info_of([100] * 300, whole=[True])
    assert epoch_of(info_of([100] * 300)).tolist() == plain
    assert epoch_of(row_groups, shuffle_window=0).tolist() == plain
    assert epoch_of(row_groups, shuffle_window=30_000).tolist() == plain
    assert epoch_of(row_groups).tolist() == epoch_of(row_groups, shuffle_window=10_000).tolist()
    assert most_open(epoch_of(row_groups) // 100) <= 104


def test_each_source_of_a_mix_keeps_its_share_and_its_kind_of_shuffle():
    info = info_of([100] * 400, [10_000], whole=[True, False])
    ids = epoch_of(info, sources.Mix(["row groups", "folder"]))
    assert np.abs((ids.reshape(-1, 1000) >= 40_000).mean(1) - 0.2).max() < 0.05
    assert most_open(ids[ids < 40_000] // 100) <= 104
    assert len(set(ids[ids >= 40_000][:500] // 100)) > 90


@pytest.mark.parametrize("epoch_size", [None, 333, 2503])
def test_weights_draw_the_same_samples_with_and_without_a_window(epoch_size):
    info, options = info_of([100] * 10), {"weights": np.arange(1000), "epoch_size": epoch_size}
    windowed = epoch_of(info, shuffle_window=100, **options)
    assert Counter(windowed) == Counter(epoch_of(info, **options))


def test_a_long_epoch_cycles_through_the_data_and_a_fixed_shuffle_repeats():
    info = info_of([10] * 10)
    first, second = epoch_of(info, shuffle_window=20, epoch_size=200).reshape(2, -1).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(100))
    assert epoch_of(info, epoch=5, shuffle_window=20, reshuffle=False).tolist() == first


def test_a_billion_samples_need_no_array_of_samples():
    order = Order(recipe_of(shuffle_window=10_000), info_of([10_000] * 100_000))
    assert len(set(order.ids(0, range(10**9 - 1000, 10**9)))) == 1000


@pytest.mark.parametrize(
    ("whole", "expected"),
    [(False, [1481, 1242, 1398, 1548, 1716]), (True, [128, 1331, 601, 139, 1153])],
)
def test_the_order_never_changes(whole, expected):
    ids = epoch_of(info_of([70, 5, 300, 25] * 5, whole=[whole]), epoch=1, shuffle_window=160)
    assert ids[::400].tolist() == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"weights": np.arange(3000) % 5, "epoch_size": 6000}, [736, 1564, 1682, 1153, 2273]),
        ({"fraction": 0.5, "repeats": 2}, [1724, 2367, 1353, 1066, 906]),
        (
            {"source": sources.Mix(["a", sources.Auto("b", split=sources.Split("test", 0.5))])},
            [1559, 112, 1688, 1909, 885],
        ),
    ],
)
def test_the_order_of_subsets_weights_and_mixes_never_changes(options, expected):
    info = info_of([70, 5, 300, 25] * 5, [1000], whole=[True, False])
    if "source" not in options:
        info = info_of([70, 5, 300, 25, 200] * 5)
    ids = epoch_of(info, epoch=1, shuffle_window=160, **options)
    assert ids[:: len(ids) // 5].tolist() == expected


def test_the_window_counts_the_stored_samples_of_classes_that_are_not_kept():
    info = info_of([10] * 300, whole=[True])
    runs = msgspec.structs.replace(info.runs[0], sizes=np.full(300, 100, "<i8").tobytes())
    ids = epoch_of(msgspec.structs.replace(info, runs=(runs,)))
    assert sorted(ids) == list(range(3000))
    assert most_open(ids // 10) <= 104


def test_presets_take_a_window_in_their_sampling():
    sampling = Sampling(shuffle_window=100)
    assert presets.imagenet_train("data", batch_size=8, sampling=sampling).sampling == sampling
    with pytest.raises(RecipeError, match=r"Pass sampling=Sampling\(shuffle_window="):
        presets.imagenet_train("data", batch_size=8, shuffle_window=100)


def test_a_state_holds_the_window_in_effect_and_the_runs():
    def identity(lengths=(100,) * 300, **sampling):
        return RunIdentity.from_recipe(recipe_of(**sampling), info_of(lengths, whole=[True]), False)

    default = identity()
    assert identity(shuffle_window=10_000) == default
    assert default.differences(identity(shuffle_window=0), "now", "then") == [
        "shuffle_window is 0 then and 10000 now"
    ]
    assert "row groups" in default.differences(identity([200] * 150), "now", "then")[0]
    # Release 231d092 compares only `sampling`, and always shuffles completely.
    assert identity(shuffle_window=0).sampling == "" != default.sampling


def test_a_windowed_epoch_resumes_on_another_world_size(tmp_path, server):
    write_shards(tmp_path, [{"label": [number]} for number in range(300)], shards=6)
    recipe = recipe_of(tmp_path, 30, shuffle_window=64)
    whole = ids_of(Loader(recipe, server))
    assert sorted(whole) == list(range(300))
    assert whole != ids_of(Loader(recipe_of(tmp_path), server))
    loader = Loader(recipe, server)
    batches = iter(loader)
    assert ids_of(next(batches) for _ in range(4)) == whole[:120]
    ranks = [Loader(recipe.replace(batch_size=10), server, rank=n, world_size=3) for n in range(3)]
    for rank in ranks:
        rank.load_state_dict(loader.state_dict())
    assert ids_of(batch for step in zip(*ranks, strict=True) for batch in step) == whole[120:]
    with pytest.raises(StateError, match="shuffle_window is 64 in the state and 0 now"):
        Loader(recipe_of(tmp_path), server).load_state_dict(loader.state_dict())


def test_a_window_that_would_be_ignored_is_refused():
    with pytest.raises(RecipeError, match="shuffle must be True"):
        recipe_of(shuffle_window=10).replace(shuffle=False)
    with pytest.raises(RecipeError, match="shuffle_window would be ignored"):
        Loader(recipe_of(shuffle_window=10), sampler=[0])
    with pytest.raises(RecipeError, match="or 0 to shuffle all"):
        Sampling(shuffle_window=True)
