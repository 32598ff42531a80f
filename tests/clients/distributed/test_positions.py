"""Ranks that run the same program are never told that they disagree, at any speeds."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline._checkpoint.cursor import Cursor
from feedline._checkpoint.passes import PassTracker
from feedline._distributed.positions import PassLog, position_difference

STEPS = 6
LOOPS = st.lists(st.tuples(st.none() | st.integers(0, 4), st.integers(1, STEPS)), min_size=1)


def reports(loops, slack_steps=0):
    """A rank's report after each step. A loop is the epoch set for it, if any, and its steps."""
    tracker, log = PassTracker(0, 1), PassLog(True, slack_steps)
    for epoch, steps in loops:
        if epoch is not None:
            tracker.set_epoch(epoch)
        current = tracker.begin(tracker.clock)
        epoch = current.start.epoch
        for step in range(1, steps + 1):
            tracker.advance(current, Cursor(epoch, epoch, step, step == STEPS), is_delivered=True)
            yield log.report(current)
        tracker.end(current, is_interrupted=False)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(LOOPS)
def test_one_program_at_any_two_points_agrees_with_itself(loops):
    found = list(reports(loops))
    assert not any(position_difference(a, b, 0, 1) for a in found for b in found)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(LOOPS, st.randoms())
def test_ranks_agree_however_far_each_has_read_ahead(loops, random):
    def run():
        read = [(epoch, min(STEPS, steps + random.randint(0, 2))) for epoch, steps in loops]
        return list(reports(read, slack_steps=2))

    first, second = run(), run()
    assert not any(position_difference(a, b, 0, 1) for a in first for b in second)


@pytest.mark.parametrize("epoch", [0, 100])
def test_epochs_shorter_than_the_slack_are_compared_once_they_end(epoch):
    def after(*loops):
        return list(reports([(None, STEPS)] * epoch + [*loops], slack_steps=32))[-1]

    plain = after((None, STEPS))
    for skipped in after((None, 1), (None, STEPS)), after((epoch + 1, STEPS)):
        assert position_difference(skipped, plain, 0, 1) == (
            f"rank 0 began its loop in epoch {epoch + 1}, "
            f"and rank 1 began its loop in epoch {epoch}"
        )


def test_short_epochs_agree_also_when_the_oldest_are_forgotten():
    found = list(reports([(None, STEPS)] * 80, slack_steps=32))[::5]
    assert not any(position_difference(a, b, 0, 1) for a in found for b in found)


def test_a_rank_may_be_any_number_of_epochs_ahead():
    first, *_, last = (r for r in reports([(None, STEPS)] * 100) if r.is_training)
    assert position_difference(first, last, 0, 1) is None


def test_a_look_on_one_rank_shows_at_the_second_step():
    looked, plain = list(reports([(None, 1), (None, STEPS)])), list(reports([(None, STEPS)]))
    assert position_difference(looked[1], plain[0], 0, 1) is None
    assert "rank 0 began its loop in epoch 1" in position_difference(looked[2], plain[1], 0, 1)
