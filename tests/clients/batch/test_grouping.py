"""Single samples and small batches are fetched in groups, which must change nothing."""

import gc
import weakref
from dataclasses import replace
from itertools import islice

import msgspec
import numpy as np
import pytest

from feedline import (
    FeedlineWarning,
    Field,
    Loader,
    Recipe,
    RecipeError,
    SampleError,
    ops,
    presets,
    sources,
)
from feedline._transport import grouping, session
from feedline._transport.server_pool import ServerPool
from support.batches import labels_only
from support.datasets import Samples
from support.records import Records, epoch_of
from support.servers import eventually


@pytest.fixture
def request_sizes(monkeypatch):
    sizes, fetch = [], ServerPool.fetch
    monkeypatch.setattr(
        ServerPool, "fetch", lambda pool, rows: sizes.append(len(rows)) or fetch(pool, rows)
    )
    return sizes


def limit_group_values(monkeypatch, limit):
    monkeypatch.setattr(grouping, "_MAX_GROUP_VALUES", limit)
    monkeypatch.setattr(grouping, "_EARLY_STEPS", 0)


def values(column):
    if isinstance(column, list):
        return [values(row) for row in column]
    array = np.asarray(column)
    return type(column), array.shape, array.dtype, array.tobytes()


def described(batches):
    return [values([b.ids, b.names, b.mask, b.epoch, *b.values()]) for b in batches]


@pytest.mark.parametrize("options", [{}, {"shared_memory": False}, {"transform": lambda s: s}])
def test_groups_give_the_values_and_states_of_single_requests(
    photos, server, request_sizes, options
):
    def run(**more):
        recipe = presets.imagenet_train(photos, batch_size=None, size=48)
        with Loader(recipe, server, **options, **more) as loader:
            steps = [(described([each]), loader.state_dict()) for _ in range(2) for each in loader]
            return steps, loader.stats()["samples"]

    alone = run(prefetch=0)
    assert set(request_sizes) == {1}
    assert run() == alone
    assert max(request_sizes) >= 8


@pytest.mark.parametrize("steps", [[], [ops.Pad(0)], [ops.Ragged()]])
def test_a_sample_takes_neither_shape_nor_type_from_its_neighbours(tmp_path, server, steps):
    examples = [{"x": [number] * (1 + number % 3)} for number in range(40)]
    examples[30] = {"x": [0.5]}
    recipe = Records(tmp_path)(examples, Field("x", steps), batch_size=None)
    alone = epoch_of(recipe, server, prefetch=0)
    assert described(epoch_of(recipe, server)) == described(alone)


def test_a_bad_sample_is_reported_at_its_own_step(tmp_path, server):
    examples = [{"other" if number == 27 else "label": [number]} for number in range(40)]
    recipe = Records(tmp_path)(examples, Field("label"), batch_size=None, on_error="raise")
    seen = []
    with Loader(recipe, server) as loader, pytest.raises(SampleError, match="Sample 27"):
        seen.extend(sample.ids for sample in loader)
    assert seen == list(range(27))
    with pytest.warns(FeedlineWarning, match="#27") as caught:
        kept = epoch_of(recipe.replace(on_error="skip"), server)
    assert [sample.ids for sample in kept] == [*range(27), *range(28, 40)]
    assert len(caught) == 1


def test_a_samplers_error_comes_after_the_samples_before_it(photos, server):
    seen = []
    recipe = labels_only(photos, 40, batch_size=None)
    with Loader(recipe, server, sampler=[*range(21), 99]) as loader:
        with pytest.raises(RecipeError, match="99"):
            seen.extend(sample.ids for sample in loader)
        assert seen == list(range(21))


def test_groups_are_limited_by_size_and_by_prefetch(photos, server, request_sizes, monkeypatch):
    recipe = labels_only(photos, 100, batch_size=None)
    with Loader(recipe, server, prefetch=16) as loader:
        assert all(sum(request_sizes) <= count + 16 for count, _ in enumerate(loader, 1))
    assert max(request_sizes) == 4
    request_sizes.clear()
    limit_group_values(monkeypatch, 10)
    assert len(epoch_of(recipe, server)) == 100
    assert max(request_sizes) == 8


def test_a_server_that_asks_for_many_requests_gets_smaller_groups(
    photos, server, request_sizes, monkeypatch
):
    monkeypatch.setattr(ServerPool, "prefetch_depth", lambda pool: 20)
    monkeypatch.setattr(grouping, "_MAX_OPEN_GROUP_BYTES", 20 * 5 * np.int64().nbytes)
    assert len(epoch_of(labels_only(photos, 400, batch_size=None), server)) == 400
    assert max(request_sizes) == 4


def test_kept_samples_hold_no_shared_memory(photos, server, monkeypatch):
    slots, view = [], session.SlotTable.view

    def watched_view(table, slot):
        slots.append(weakref.ref(memory := view(table, slot)))
        return memory

    monkeypatch.setattr(session.SlotTable, "view", watched_view)
    recipe = presets.imagenet_eval(photos, batch_size=None, size=80, resize=80)
    gc.disable()
    try:
        with Loader(recipe, server, sampler=range(24)) as loader:
            kept = list(loader)
            eventually(lambda: slots and all(slot() is None for slot in slots))
    finally:
        gc.enable()
    assert len(kept) == 24


def test_indexing_reads_ahead_only_in_a_run(photos, server, request_sizes):
    recipe = labels_only(photos, 200, batch_size=8)
    with Loader(recipe, server) as loader:
        scattered = [7, 3, 150, 3, 3, 3, 20]
        assert [loader.sample(index)["label"] for index in scattered] == scattered
        assert request_sizes == [1] * len(scattered)
        for run in (range(200), range(199, -1, -3), range(100)):
            assert [loader.sample(index)["label"] for index in run] == list(run)
        assert max(request_sizes) >= 8
        loader.set_epoch(3)
        assert loader.sample(100).epoch == 3


def test_indexing_in_a_run_gives_each_epochs_own_crops(photos, server):
    def read(**options):
        with Loader(presets.imagenet_train(photos, batch_size=8, size=8), server, **options) as own:
            first = described(map(own.sample, range(16)))
            own.set_epoch(1)
            return first + described(map(own.sample, range(16, 24)))

    assert read() == read(prefetch=0)


def test_a_transform_runs_no_further_ahead_than_it_would_without_groups(photos, server):
    """Its results may be far larger, and far slower to make, than the samples that it is given."""
    transformed = []
    recipe = labels_only(photos, 1000, batch_size=None)
    with Loader(recipe, server, transform=transformed.append) as loader:
        for count, _ in zip(range(1, 500), loader, strict=False):
            assert len(transformed) <= count + loader._pool.prefetch_depth()


def batches_of(recipe, server, **options):
    """Each batch's values, and the state after it."""
    with Loader(recipe, server, **options) as loader:
        steps = [(described([batch]), loader.state_dict()) for batch in loader]
        return steps, [loader.stats()[key] for key in ("batches", "samples", "bad_samples")]


def small_images(photos, *more_ops, **options):
    paths = sorted(photos.glob("*/*.jpg"))[:4] * 70
    steps = [ops.Decode(), ops.RandomResizedCrop(9), ops.Normalize(0.5, 0.5), *more_ops]
    source = sources.Items(paths, range(len(paths)))
    return Recipe(source, [Field("image", steps), Field("label")], batch_size=3, **options)


@pytest.mark.parametrize("options", [{}, {"shared_memory": False}, {"transform": lambda b: b}])
def test_groups_of_batches_give_the_values_and_states_of_single_requests(
    photos, server, request_sizes, options
):
    recipe = small_images(photos, last_batch="partial")
    alone = batches_of(recipe, server, prefetch=0, **options)
    assert max(request_sizes) == 3
    assert batches_of(recipe, server, **options) == alone
    assert max(request_sizes) == 12


@pytest.mark.parametrize(
    ("passes", "options"),
    [
        (1, {"repeat": 2}),
        (2, {}),
        (2, {"sampler": range(90)}),
        (2, {"batch_sampler": np.arange(90).reshape(-1, 3).tolist()}),
    ],
)
def test_large_groups_wait_for_the_second_epoch(
    photos, server, request_sizes, monkeypatch, passes, options
):
    monkeypatch.setattr(grouping, "_MAX_EARLY_GROUP_VALUES", 3)
    with Loader(labels_only(photos, 90, batch_size=3), server, **options) as loader:
        batches = (batch for _ in range(passes) for batch in loader)
        first_epoch = list(islice(batches, 30))
        assert set(request_sizes) == {3}
        ids = np.concatenate([batch.ids for batch in (*first_epoch, *batches)])
    assert max(request_sizes) == 12
    assert np.bincount(ids).tolist() == [2] * 90


def test_large_groups_start_during_a_long_first_epoch(photos, server, request_sizes, monkeypatch):
    monkeypatch.setattr(grouping, "_MAX_EARLY_GROUP_VALUES", 3)
    assert len(epoch_of(labels_only(photos, 900, batch_size=3), server)) == 300
    assert set(request_sizes[:256]) == {3}
    assert max(request_sizes) == 12


def test_images_are_grouped_alike_whether_they_are_compact_or_not(
    photos, server, request_sizes, monkeypatch
):
    limit_group_values(monkeypatch, 7 * 9 * 9 * 3)
    for compact in (True, False):
        request_sizes.clear()
        epoch_of(small_images(photos), server, compact=compact)
        assert max(request_sizes) == 6


def test_images_of_unequal_sizes_are_also_counted_by_their_values(
    photos, server, request_sizes, monkeypatch
):
    source = small_images(photos).source
    field = Field("image", [ops.Decode(), ops.Resize(9), ops.Normalize(0.5, 0.5), ops.Ragged()])
    recipe = Recipe(source, [field], batch_size=4, shuffle=False)
    images = epoch_of(recipe, server)[0]["image"]
    assert isinstance(images, list)
    limit_group_values(monkeypatch, 2 * sum(image.size for image in images))
    request_sizes.clear()
    epoch_of(recipe, server)
    assert max(request_sizes) == 8


def test_the_batches_of_a_group_are_aligned(photos, server, request_sizes):
    for batch in epoch_of(small_images(photos), server):
        assert {array.ctypes.data % 64 for array in (batch.ids, *batch.values())} == {0}
    assert max(request_sizes) == 12


@pytest.mark.parametrize("steps", [[ops.Pad(0)], [ops.Ragged()], []])
def test_a_batch_takes_neither_shape_nor_type_from_its_neighbours(tmp_path, server, steps):
    examples = [{"x": [number] * (2 + number // 2 % 3)} for number in range(200)]
    examples[180:182] = [{"x": [0.5, 1.5]}] * 2
    recipe = Records(tmp_path)(examples, Field("x", steps), batch_size=2)
    assert batches_of(recipe, server) == batches_of(recipe, server, prefetch=0)


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_a_bad_sample_belongs_to_its_own_batch(tmp_path, server):
    examples = [{"other" if number == 165 else "label": [number]} for number in range(200)]
    recipe = Records(tmp_path)(examples, Field("label"), batch_size=2, on_error="raise")
    seen = []
    with Loader(recipe, server) as loader, pytest.raises(SampleError, match="Sample 165"):
        seen.extend(id for batch in loader for id in batch.ids)
    assert seen == list(range(164))
    for on_error in ("skip", "replace"):
        lenient = recipe.replace(on_error=on_error)
        assert batches_of(lenient, server) == batches_of(lenient, server, prefetch=0)


def test_batches_of_any_lengths_are_grouped(photos, server, request_sizes):
    batches = [list(range(number, number + 1 + number % 5)) for number in range(100)]
    delivered = epoch_of(labels_only(photos, 110), server, batch_sampler=batches)
    assert [batch["label"].tolist() for batch in delivered] == batches
    assert max(request_sizes) > 5


def test_mixed_batches_are_not_grouped(photos, server, request_sizes):
    recipe = small_images(photos)
    image, _ = recipe.fields
    fields = [Field("image", [*image.ops, ops.MixUp()]), Field("label", [ops.SoftLabels(280)])]
    assert len(epoch_of(recipe.replace(fields=fields), server)) > 90
    assert max(request_sizes) == 3


def test_each_batch_of_a_group_is_erased_with_its_own_noise(photos, server, request_sizes):
    recipe = small_images(photos, ops.RandomErasing(0.7, value="random", max_count=2))
    with Loader(recipe, server) as loader:
        # As with PyTorch's `device=`, the edits arrive as numbers, and are split with the rows.
        loader._options = replace(loader._options, normalizes_on_device=True, edits_on_device=True)
        images = [batch["image"] for batch in loader]
    assert max(request_sizes) == 12
    alone = epoch_of(recipe, server, prefetch=0)
    assert np.array_equal(np.concatenate(images), np.concatenate([b["image"] for b in alone]))


@pytest.mark.filterwarnings("ignore::feedline.FeedlineWarning")
def test_a_batch_whose_samples_are_all_skipped_keeps_its_shape(tmp_path, server):
    examples = [{"x": [number] * (2 + number % 3), "label": [number]} for number in range(120)]
    examples[110] = {"x": [0, 0]}
    recipe = Records(tmp_path)(examples, Field("x"), Field("label"), batch_size=1, on_error="skip")
    assert epoch_of(recipe, server)[110]["x"].ndim == 2


def test_a_data_sets_batches_are_aligned_and_typed_alike_whether_grouped_or_not(request_sizes):
    def sample(index):
        return {"x": np.full(2, index, np.uint8 if index == 110 else np.float32)}

    source = sources.Dataset(Samples(sample, 120))
    recipe = Recipe(source, [Field("x"), Field("sample")], batch_size=1)
    for prefetch in (0, None):
        batches = epoch_of(recipe, None, prefetch=prefetch)
        assert {batch["x"].dtype.name for batch in batches} == {"float32"}
        nested = [batch["sample"]["x"] for batch in batches]
        assert [array[0, 0] for array in nested] == list(range(120))
        assert {array.ctypes.data % 64 for array in nested} == {0}
    assert max(request_sizes) == 4


def test_a_warning_outlasts_a_group_that_is_fetched_again(tmp_path, server, monkeypatch):
    def unpack_with_warning(*arguments, unpack=session.unpack):
        reply = unpack(*arguments)
        is_odd_group = len(reply.ids) > 1 and 110 in reply.ids
        return msgspec.structs.replace(reply, warnings=("Sent once.",)) if is_odd_group else reply

    monkeypatch.setattr(session, "unpack", unpack_with_warning)
    examples = [{"x": [0.5 if number == 110 else number]} for number in range(120)]
    with pytest.warns(FeedlineWarning, match="Sent once"):
        epoch_of(Records(tmp_path)(examples, Field("x"), batch_size=1), server)
