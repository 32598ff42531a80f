"""Timing one round of one contestant."""

import time
from dataclasses import dataclass

from feedline_loader.cores import available_cores
from feedline_server.cli.bench.contestant import Contestant

_LEAST_BATCHES = 2
_MOST_DRAINED = 500
_MOST_SECONDS_TO_SETTLE = 60


@dataclass(frozen=True)
class Length:
    """How long a round is timed: for `batches` if given, and else for `seconds`."""

    seconds: float = 1.0
    batches: int | None = None

    def is_reached(self, batches: int, seconds: float) -> bool:
        if self.batches is not None:
            return batches >= self.batches
        return batches >= _LEAST_BATCHES and seconds >= self.seconds


@dataclass(frozen=True)
class Round:
    images: int
    waits: tuple[float, ...]
    """The seconds from asking for each timed batch to having it."""
    cpu_seconds_an_image: float

    @property
    def images_per_second(self) -> float:
        return self.images / sum(self.waits)

    @property
    def pace(self) -> float:
        """Seconds a batch. The CPU that one costs sets a floor, which no queue can hide."""
        floor = self.cpu_seconds_an_image * self.images / available_cores()
        return max(sum(self.waits), floor) / len(self.waits)


def run_round(contestant: Contestant, length: Length, pace: float) -> Round:
    """Take a contestant from idle to idle. `pace` is its seconds a batch in the round before.

    Its queues are as full after as before, so the CPU time is that of exactly the batches taken.
    """
    cpu_before = contestant.cpu_seconds()
    untimed = _drain(contestant, pace)
    images = 0
    waits: list[float] = []
    began = last = time.perf_counter()
    while len(waits) % contestant.stride or not length.is_reached(len(waits), last - began):
        images += len(contestant.next_batch())
        now = time.perf_counter()
        waits.append(now - last)
        last = now
    settle(contestant)
    cpu = contestant.cpu_seconds() - cpu_before
    return Round(images, tuple(waits), cpu / max(1, untimed + images))


def settle(contestant: Contestant) -> None:
    """Wait for its prefetching to end, which would otherwise run in the next one's round."""
    deadline = time.monotonic() + _MOST_SECONDS_TO_SETTLE
    while not contestant.is_idle():
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"it was still busy {_MOST_SECONDS_TO_SETTLE} seconds after its round, and would "
                "disturb the next. Use smaller batches"
            )


def _drain(contestant: Contestant, pace: float) -> int:
    """Take what was made off the clock, and then enough for the pipeline to be in full flow."""
    images = sum(len(contestant.next_batch()) for _ in range(contestant.ahead))
    # A queue that sizes itself may hold more. Ready batches come far quicker than the pace, so
    # they are all gone once one batch has been a real wait.
    began, taken, longest = time.perf_counter(), 0, 0.0
    while taken < contestant.stride or (
        (longest < pace / 2 or time.perf_counter() - began < pace) and taken < _MOST_DRAINED
    ):
        asked = time.perf_counter()
        images += len(contestant.next_batch())
        taken, longest = taken + 1, max(longest, time.perf_counter() - asked)
    return images
