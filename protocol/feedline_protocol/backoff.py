"""The pauses between restarts of a server that keeps failing."""

_MAX_SECONDS = 30.0


class Backoff:
    """Pauses of 0, 1, 3, 7, 15 and then always 30 seconds."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def next_pause(self) -> float:
        pause, self._seconds = self._seconds, min(2 * self._seconds + 1, _MAX_SECONDS)
        return pause

    def reset(self) -> None:
        self._seconds = 0.0
