"""Contestants taking turns."""

from contextlib import ExitStack

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from feedline_server.cli.bench.lane import Lane, Make
from feedline_server.cli.bench.rounds import Length


class Contest(ExitStack):
    """Enter the contestants, `run`, and read each lane's `rounds`. Progress goes to stderr."""

    def __init__(self, rounds: int, length: Length) -> None:
        super().__init__()
        self._rounds = rounds
        self._length = length
        self._lanes: list[Lane] = []
        console = Console(stderr=True)
        self._progress = self.enter_context(
            Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                MofNCompleteColumn(),
                TimeElapsedColumn(),
                console=console,
                disable=not console.is_terminal,
                transient=True,
                # Drawn between rounds only, so that it takes no time from them.
                auto_refresh=False,
            )
        )
        self._task = self._progress.add_task("", total=None)

    def enter(self, name: str, make: Make) -> Lane:
        """Start a contestant, and give it a round that does not count."""
        self._progress.update(self._task, description=f"Warming up {name}", refresh=True)
        lane = Lane(name, make)
        self.callback(lane.close)
        lane.run(self._length)
        self._lanes.append(lane)
        return lane

    def run(self) -> None:
        self._progress.update(self._task, total=self._rounds * len(self._lanes))
        for number in range(self._rounds):
            # There and back, so that a drift in the machine's speed favours nobody.
            for lane in self._lanes[:: -1 if number % 2 else 1]:
                self._progress.update(self._task, description=f"Timing {lane.name}", refresh=True)
                lane.rounds.append(lane.run(self._length))
                self._progress.advance(self._task)
