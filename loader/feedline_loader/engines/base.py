"""What an engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from feedline_loader.engines.steps import ImageJob, Output

Runner = Callable[[ImageJob, dict[str, Output]], None]
"""Fills the outputs, one for each view. Several threads call it at once."""


class EngineFailure(Exception):
    """DALI gave up on a batch, most likely because of one image."""


class Engine(ABC):
    name: str
    threads: int

    @abstractmethod
    def runner(self) -> Runner:
        """A runner for jobs that all have the same steps. It keeps the pipelines they need."""

    @abstractmethod
    def undecodable(self, job: ImageJob) -> list[int]:
        """The rows that made a job fail."""

    @abstractmethod
    def batches_in_flight(self, batch_size: int) -> int:
        """How many batches it takes to keep the engine busy."""
