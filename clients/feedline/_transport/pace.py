"""How quickly one server has been giving batches."""

_WEIGHT_OF_THE_LATEST = 0.2
_FADING_A_SECOND = 0.8
_LEAST_OVERDUE_SECONDS = 1.0
_TIMES_SLOWER_WHEN_OVERDUE = 4


class Pace:
    def __init__(self) -> None:
        self.usual = 0.0
        """Seconds a batch lately, while it had work; 0 if that is unknown."""
        self._busy_since: float | None = None

    def delay(self, now: float) -> float:
        """How long it has been at work on its next batch."""
        return 0.0 if self._busy_since is None else now - self._busy_since

    def expected(self, now: float) -> float:
        return max(self.usual, self.delay(now))

    def is_overdue(self, other: "Pace", now: float) -> bool:
        """Whether the other server had better make the same batches too."""
        least = max(_LEAST_OVERDUE_SECONDS, _TIMES_SLOWER_WHEN_OVERDUE * other.usual)
        return self.delay(now) > least

    def set_busy(self, is_busy: bool, now: float) -> None:
        if not is_busy:
            self._busy_since = None
        elif self._busy_since is None:
            self._busy_since = now

    def note_batch(self, now: float) -> None:
        took, self._busy_since = self.delay(now), now
        self.usual += (took - self.usual) * (_WEIGHT_OF_THE_LATEST if self.usual else 1)

    def note_overtaken(self, now: float) -> None:
        self.usual = self.expected(now)

    def tick(self, seconds: float) -> None:
        if self._busy_since is None:
            # So that a server that once was slow gets another try.
            self.usual *= _FADING_A_SECOND**seconds
