"""What a loader must offer to be measured."""

import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

import psutil

_LOOK_SECONDS = 0.1
_IDLE_SHARE_OF_A_CORE = 0.15


class Contestant(ABC):
    """An endless stream of batches. It is made, used and closed in a process of its own."""

    ahead: int = 0
    """How many batches it is known to make while nobody takes any."""
    stride: int = 1
    """How many batches tend to arrive together. A round times a multiple of it."""

    @abstractmethod
    def next_batch(self) -> Any:
        """The next batch's images, in the host's memory."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """How it runs. `engine` is shown in reports."""

    def cpu_seconds(self) -> float:
        seconds = time.process_time()
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                seconds += sum(child.cpu_times()[:2])
        return seconds

    def is_idle(self) -> bool:
        """Watch for a moment, and say whether all work in the background has stopped."""
        before = self.cpu_seconds()
        time.sleep(_LOOK_SECONDS)
        return self.cpu_seconds() - before < _IDLE_SHARE_OF_A_CORE * _LOOK_SECONDS

    def close(self) -> None:  # noqa: B027 (most end with their process)
        """Stop whatever would outlive the process."""
