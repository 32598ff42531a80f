"""The schedule that every rank computes independently."""

import itertools

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from feedline import Field, Recipe, RecipeError, sources
from feedline._checkpoint.cursor import Cursor
from feedline._distributed.ranks import Ranks
from feedline._sampling.order import Order
from feedline._sampling.schedule import RecipeSchedule
from feedline_protocol.messages import DatasetInfo

START = Cursor.start_of(0)
SHAPES = {"count": st.integers(1, 90), "batch": st.integers(1, 7), "world": st.integers(1, 5)}
quick = settings(derandomize=True, max_examples=120, deadline=None)


def schedules(count, batch, world, last_batch, repeat=1):
    recipe = Recipe(sources.Auto("x"), [Field("x")], batch, shuffle=True, last_batch=last_batch)
    order = Order(recipe, DatasetInfo(count, "", "", ()))
    return [RecipeSchedule(recipe, order, Ranks(rank, world), repeat) for rank in range(world)]


def real_rows(steps):
    return [tuple(row) for step in steps for row in step.rows[step.mask].tolist()]


def all_rows(by_rank, cursor=START):
    return sorted(row for schedule in by_rank for row in real_rows(schedule.steps(cursor)))


@quick
@given(**SHAPES, policy=st.sampled_from(["partial", "pad", "wrap"]), repeat=st.integers(1, 3))
def test_each_sample_comes_once_an_epoch(count, batch, world, policy, repeat):
    assume(count >= world or policy == "pad")
    by_rank = schedules(count, batch, world, policy, repeat)
    given_ids = sorted((epoch, id) for epoch, _, id in all_rows(by_rank))
    assert given_ids == list(itertools.product(range(repeat), range(count)))
    for schedule in by_rank:
        sizes = [len(step.rows) for step in schedule.steps(START)]
        assert len(sizes) == schedule.remaining_steps(START)
        assert min(sizes) >= (batch if policy == "pad" else 1)
        assert max(sizes) <= batch
        assert repeat > 1 or sum(sizes) == schedule.rows_per_epoch()
    if batch > 1 or policy == "pad":
        assert len({schedule.remaining_steps(START) for schedule in by_rank}) == 1


@quick
@given(**SHAPES)
def test_drop_gives_only_full_batches(count, batch, world):
    assume(count >= batch * world)
    ids = [id for *_, id in all_rows(schedules(count, batch, world, "drop"))]
    assert len(ids) == len(set(ids)) == count - count % (batch * world)


@quick
@given(**SHAPES, policy=st.sampled_from(["partial", "pad", "wrap"]), data=st.data())
def test_resuming_at_another_size_gives_the_rest(count, batch, world, policy, data):
    new_batch, new_world = data.draw(SHAPES["batch"]), data.draw(SHAPES["world"])
    assume(count >= max(world, new_world) and (batch > 1 or world == 1))
    before = [list(schedule.steps(START)) for schedule in schedules(count, batch, world, policy, 2)]
    stop = data.draw(st.integers(1, len(before[0])))
    (cursor,) = {steps[stop - 1].cursor for steps in before}
    rest = sorted(row for steps in before for row in real_rows(steps[stop:]))
    assert all_rows(schedules(count, new_batch, new_world, policy, 2), cursor) == rest
    for schedule, steps in zip(schedules(count, batch, world, policy, 2), before, strict=True):
        assert [step.rows.tolist() for step in schedule.steps(cursor)] == [
            step.rows.tolist() for step in steps[stop:]
        ]


def test_five_samples_on_two_ranks_take_two_steps_on_both():
    by_rank = schedules(5, 2, 2, "partial")
    assert [[len(s.rows) for s in schedule.steps(START)] for schedule in by_rank] == [
        [2, 1],
        [1, 1],
    ]


def test_endless_batches_span_epochs_even_when_larger_than_the_data():
    (schedule,) = schedules(3, 7, 1, "wrap", repeat=None)
    first, second = itertools.islice(schedule.steps(START), 2)
    assert first.rows[:, 0].tolist() == [0, 0, 0, 1, 1, 1, 2]
    assert second.rows[:, 0].tolist() == [2, 2, 3, 3, 3, 4, 4]


def test_seeking_far_into_a_huge_data_set_computes_no_earlier_step():
    (schedule,) = schedules(10**15, 4, 1, "drop")
    step = next(schedule.steps(Cursor(5, 5, used=10**14)))
    assert step.rows[:, 1].tolist() == [10**14 + offset for offset in range(4)]


@pytest.mark.parametrize(
    ("count", "batch", "world", "policy", "remedy"),
    [(5, 8, 1, "drop", "Lower batch_size"), (3, 2, 4, "partial", "fewer ranks")],
)
def test_an_empty_epoch_is_an_error(count, batch, world, policy, remedy):
    with pytest.raises(RecipeError, match=remedy):
        schedules(count, batch, world, policy)


@pytest.mark.parametrize("count", [40, 250, 8200])
def test_rows_do_not_depend_on_what_was_computed_before(count):
    recipe = Recipe(sources.Folder("photos"), [Field("label")], 4, shuffle=True)
    order = Order(recipe, DatasetInfo(count, "", "", ()))
    for epoch in (0, 1, 31, 32, 33, 63, 64, 2):
        alone = [
            Order(recipe, DatasetInfo(count, "", "", ())).rows(each, range(count))
            for each in (epoch, epoch + 1)
        ]
        assert order.rows(epoch, range(count)).tolist() == alone[0].tolist()
        across = order.rows(epoch, range(count - 2, count + 2))
        assert across.tolist() == [*alone[0][-2:].tolist(), *alone[1][:2].tolist()]
