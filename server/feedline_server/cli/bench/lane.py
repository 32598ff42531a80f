"""A contestant in a process of its own, which runs a round when it is told to."""

import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

from feedline_protocol.errors import FeedlineError
from feedline_server.cli.bench.contestant import Contestant
from feedline_server.cli.bench.rounds import Length, Round, run_round

Make = Callable[[], Contestant]
"""Picklable: a class or a module's function, or a `functools.partial` of one."""

_SECONDS_TO_STOP = 5


class BenchError(FeedlineError):
    """A benchmark that cannot be run as asked."""


class Lane:
    def __init__(self, name: str, make: Make) -> None:
        self.name = name
        self.facts: dict[str, Any] = {}
        self.rounds: list[Round] = []
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, make, theirs))
        with theirs:
            self._process.start()

    def run(self, length: Length) -> Round:
        try:
            self._pipe.send(length)
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(_SECONDS_TO_STOP)
            raise BenchError(
                f"The process of {self.name} ended with status {self._process.exitcode}. "
                "Look at its output above, and at the free memory."
            ) from None
        if isinstance(answer, FeedlineError):
            raise answer
        measured: Round = answer[0]
        self.facts = answer[1]
        return measured

    def close(self) -> None:
        self._pipe.close()
        self._process.join(_SECONDS_TO_STOP)
        self._process.kill()
        self._process.join()


def _serve(name: str, make: Make, pipe: Connection) -> None:
    # The parent ends the run on Ctrl-C, and its stdout carries the report alone.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    warnings.formatwarning = lambda message, *_, **__: f"{name}: {message}\n"
    with suppress(EOFError, ConnectionError):
        length, pace = pipe.recv(), 0.0
        try:
            with closing(make()) as contestant:
                while True:
                    measured = run_round(contestant, length, pace)
                    pipe.send((measured, contestant.facts()))
                    length, pace = pipe.recv(), measured.pace
        except FeedlineError as error:
            pipe.send(error)
        except Exception as error:
            # If it was the parent that hung up, this fails in turn and ends the process.
            pipe.send(BenchError(f"{name} failed: {type(error).__name__}: {error}"))
