"""Detecting ranks whose positions disagree, as opposed to ranks that run at different speeds.

A pass is one iteration over the loader. A rank that is merely ahead has already run the pass that a
slower rank is in. So two ranks disagree only if each rank's current pass is one that the other rank
skipped, or left after fewer steps.

A framework that reads ahead stops at a slightly different step on each rank, although the script
took the same steps on all. Differences of up to `slack_steps` steps therefore do not count. An
epoch may be shorter than that, so such ranks also compare which epochs they have finished.
"""

import sys
from collections import deque
from dataclasses import replace

import msgspec

from feedline._checkpoint.passes import Pass

MAX_LOGGED_PASSES = 64
WHOLE_PASS = sys.maxsize

Start = tuple[int, int]
"""Where a pass began: an epoch, and how many of that epoch's samples were already used."""


class PassReport(msgspec.Struct):
    """What one rank tells the others about its passes."""

    current: list[tuple[Start, int]]
    """The current pass's start, and the number of steps taken since.

    If the pass continues earlier, interrupted passes, an entry for each of their starts follows.
    """
    reached: list[tuple[Start, int]]
    """The start of each recent pass, and the number of steps that it took or may still take."""
    is_training: bool
    """False while the current pass may be only an inspection, such as `next(iter(loader))`."""
    finished: set[int]
    """The epochs of the recent passes that ran to their end. Empty if there is no slack."""
    left_early: set[int]
    """The epochs of the recent passes that were left after more than one step."""


class PassLog:
    """One rank's recent passes. If all epochs have the same order, reports always say epoch 0."""

    def __init__(self, order_varies: bool, slack_steps: int = 0) -> None:
        self._order_varies, self._slack_steps = order_varies, slack_steps
        self._passes: deque[Pass] = deque(maxlen=MAX_LOGGED_PASSES)

    def is_newest(self, each: Pass) -> bool:
        return bool(self._passes) and self._passes[-1] is each

    def report(self, current: Pass) -> PassReport:
        if current not in self._passes:
            if self._passes and not (last := self._passes[-1]).is_open:
                self._passes[-1] = replace(last, history=deque())
            self._passes.append(current)
        reached: list[tuple[Start, int]] = []
        chain: list[tuple[Start, int]] = []
        later: Pass | None = None
        is_in_chain = False
        for each in reversed(self._passes):
            # After a server outage, one rank alone may continue its pass with a new iterator.
            is_continued = later is not None and later.start == each.cursor != each.start
            start = self._start_of(each)
            most_steps = _most_steps(each, current) + self._slack_steps
            steps = each.delivered + reached[-1][1] if is_continued else most_steps
            reached.append((start, min(steps, WHOLE_PASS)))
            if is_in_chain := each is current or (is_in_chain and is_continued):
                chain.append((start, each.delivered + (chain[-1][1] if chain else 0)))
            later = each
        if current.delivered > 1 + self._slack_steps:
            is_training = current.is_open or current.is_finished
        else:
            # Reading ahead can finish a short pass that the script only inspects.
            is_training = current.is_finished and not self._slack_steps
        return PassReport(chain, reached, is_training, *self._closed_epochs())

    def _closed_epochs(self) -> tuple[set[int], set[int]]:
        finished: set[int] = set()
        left_early: set[int] = set()
        for each in self._passes if self._slack_steps else ():
            if each.delivered > 1 and (each.is_finished or not each.is_open):
                (finished if each.is_finished else left_early).add(self._start_of(each)[0])
        return finished, left_early

    def _start_of(self, each: Pass) -> Start:
        epoch, used = (each.start.epoch + 1, 0) if each.start.ended else each.start[1:3]
        return (epoch if self._order_varies else 0, used)


def position_difference(mine: PassReport, theirs: PassReport, rank: int, other: int) -> str | None:
    are_training = mine.is_training and theirs.is_training
    if are_training and not (_has_covered(mine, theirs) or _has_covered(theirs, mine)):
        return _describe(rank, mine.current[0][0], other, theirs.current[0][0])
    # If one rank is merely faster, only that rank has finished epochs that the other has not.
    only_mine, only_theirs = _finished_alone(mine, theirs), _finished_alone(theirs, mine)
    if only_mine and only_theirs:
        return _describe(rank, (min(only_mine), 0), other, (min(only_theirs), 0))
    return None


def _finished_alone(report: PassReport, other: PassReport) -> set[int]:
    """The epochs that `report`'s rank finished, and that `other`'s rank has not trained on."""
    epochs = report.finished - other.finished - other.left_early
    if len(other.reached) < MAX_LOGGED_PASSES:
        return epochs
    (oldest, _), _ = other.reached[-1]  # The other rank has forgotten its passes before this epoch.
    return {epoch for epoch in epochs if epoch > oldest}


def _has_covered(report: PassReport, other: PassReport) -> bool:
    """Whether a pass in `report` began where `other`'s current pass did, and got as far."""
    if len(report.reached) == MAX_LOGGED_PASSES and other.current[0][0] < report.reached[-1][0]:
        return True  # The other rank is too far behind to tell.
    return any(
        start == other_start and steps >= other_steps
        for start, steps in report.reached
        for other_start, other_steps in other.current
    )


def _most_steps(each: Pass, current: Pass) -> int:
    if each.is_finished or (each.is_open and (each is current or each.is_loop)):
        return WHOLE_PASS
    # An open pass that is not the current one may be paused while this rank inspects batches
    # through another iterator. The other ranks may already be one step further.
    return each.delivered + each.is_open


def _describe(rank: int, start: Start, other: int, other_start: Start) -> str:
    return ", and ".join(
        f"rank {each} began its loop in epoch {epoch}" + (f" after {used} samples" if used else "")
        for each, (epoch, used) in ((rank, start), (other, other_start))
    )
