import random
import tracemalloc
import warnings
from itertools import islice

import numpy as np
import pytest

from feedline import FeedlineWarning, Field, Recipe, RecipeError, Sampling
from feedline._checkpoint.cursor import Cursor
from feedline._distributed.ranks import Ranks
from feedline._sampling.aspect_buckets import BucketSchedule
from feedline._sampling.order import Order
from feedline_protocol.messages import DatasetInfo, Runs

START = Cursor.start_of(0)


def schedules(buckets, world, size, repeat=1, **options):
    recipe = Recipe("data", [Field("label")], size, **{"shuffle": True, **options})
    order = Order(recipe, DatasetInfo(len(buckets), "", "", (), runs=(Runs(bytes(8)),)))
    buckets = np.array(buckets, np.uint8)
    return [
        BucketSchedule(recipe, order, buckets, Ranks(rank, world), repeat) for rank in range(world)
    ]


def run(ranks, cursor, limit=None):
    """The steps of all ranks. They must be equal in number, and agree on the cursor."""
    steps = list(zip(*(islice(rank.steps(cursor), limit) for rank in ranks), strict=True))
    assert all(len({each.cursor for each in step}) == 1 for step in steps)
    if limit is None:
        assert {rank.remaining_steps(cursor) for rank in ranks} == {len(steps)}
    return [each for step in steps for each in step]


def ids_in(steps):
    return [id for step in steps for id in step.rows[step.mask, 2].tolist()]


def cases(count):
    rng = random.Random(0)
    for _ in range(count):
        samples = rng.choice([rng.randint(1, 12), rng.randint(13, 120)])
        buckets = rng.choices([0, 1, 3, 255], weights=[8, 4, 1, 1], k=samples)
        yield rng, buckets, rng.randint(1, 6)


@pytest.mark.filterwarnings("ignore:The epoch ends with fewer samples")
@pytest.mark.parametrize("last_batch", ["partial", "pad"])
def test_each_sample_comes_once_however_the_world_size_changes(last_batch):
    for rng, buckets, size in cases(50):
        steps, cursor, shuffle = [], START, rng.random() < 0.8
        while not cursor.ended:
            ranks = schedules(
                buckets, rng.randint(1, 5), size, last_batch=last_batch, shuffle=shuffle
            )
            steps += run(ranks, cursor, rng.choice([1, 2, 5, None]))
            cursor = steps[-1].cursor
        assert sorted(ids_in(steps)) == list(range(len(buckets)))
        for step in steps:
            assert len({buckets[id] for id in step.rows[:, 2]}) == 1
            assert len(step.rows) == size if last_batch == "pad" else 0 < len(step.rows) <= size
        # A sample keeps its position, and so its random draws.
        alone = run(schedules(buckets, 1, size, shuffle=shuffle), START)
        positions = [position for step in steps for position in step.rows[step.mask, 1]]
        assert (ids_in(steps), positions) == (ids_in(alone), list(range(len(buckets))))


@pytest.mark.filterwarnings("ignore:.*cannot fill a batch")
@pytest.mark.parametrize("last_batch", ["partial", "pad", "drop"])
def test_resuming_at_any_step_gives_the_same_steps(last_batch):
    buckets = [0] * 31 + [1] * 18 + [2] * 3 + [3]
    for world in (1, 2, 3, 4):
        last = schedules(buckets, world, 4, repeat=2, last_batch=last_batch)[-1]
        steps = run([last], START)
        assert len(steps) == 2 * last.steps_per_epoch()
        assert last.rows_per_epoch() == sum(len(s.rows) for s in steps[: len(steps) // 2])
        for done, step in enumerate(steps, 1):
            for cursor in (step.cursor, last.cursor_after(done)._replace(first_epoch=0)):
                rest = run([last], cursor) if cursor.epoch < 2 else []
                assert [s.rows.tolist() for s in rest] == [s.rows.tolist() for s in steps[done:]]


def test_drop_gives_full_batches_and_warns_about_samples_that_never_come():
    buckets = [0] * 31 + [1] * 18 + [2] * 3
    with pytest.warns(FeedlineWarning, match="3 sample.* out of every epoch"):
        ranks = schedules(buckets, 2, 4, repeat=20, last_batch="drop")
    steps = run(ranks, START)
    assert [len(step.rows) for step in steps] == [4] * 10 * 20
    assert len(set(ids_in(steps[:10]))) == 40
    assert set(ids_in(steps)) == set(range(49))
    with pytest.raises(RecipeError, match=r"fill 11 batch.* for 12 rank"):
        schedules(buckets, 12, 4, last_batch="drop")


def test_a_rank_gets_padding_only_if_no_sample_is_left_for_it():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [len(step.rows) for step in run(schedules([0] * 4, 4, 8), START)] == [1] * 4
    with pytest.warns(FeedlineWarning, match="fewer samples than there are ranks"):
        steps = run(schedules([0] * 3, 4, 8), START)
    assert [step.mask.tolist() for step in steps] == [[True]] * 3 + [[False]]


def test_a_rare_bucket_comes_at_any_time_of_the_epoch():
    (alone,) = schedules([0] * 396 + [1] * 4, 1, 4, repeat=100)
    times = [n % 100 for n, step in enumerate(alone.steps(START)) if step.rows[0, 2] >= 396]
    assert np.bincount(np.array(times) // 25).min() > 12


def test_batches_follow_a_shuffle_window():
    sampling = Sampling(shuffle_window=200)
    (alone,) = schedules([0, 1, 0] * 1000, 1, 4, sampling=sampling)
    places = np.argsort(alone.order.ids(0, range(3000)))
    assert np.abs(places[ids_in(alone.steps(START))] - np.arange(3000)).max() < 50


@pytest.mark.parametrize("window", [0, 1000])
def test_regrouping_an_epoch_holds_only_a_few_numbers_per_sample(window):
    count, sampling = 150_000, Sampling(shuffle_window=window)
    (alone,) = schedules(np.arange(count) % 3, 1, 5000, sampling=sampling)
    tracemalloc.start()
    try:
        next(alone.steps(START))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 8 * count
    assert sorted(ids_in(alone.steps(START))) == list(range(count))


def test_the_order_never_changes():
    steps = run(schedules([0, 1, 0, 2] * 4, 2, 3, seed=5), Cursor.start_of(1))
    expected = [[6, 4, 12], [5, 13, 1], [9], [2, 10, 0], [8, 14], [11], [3, 15], [7]]
    assert [step.rows[:, 2].tolist() for step in steps] == expected
