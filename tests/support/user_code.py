"""Code for worker processes, which import it by name."""

import ctypes
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

OWN_GENERATORS = random.Random(), np.random.default_rng(), np.random.RandomState()
_leaked = []


def apply(function, item):
    return function(item)


def echo(item):
    return item


def draw(_):
    return [random.random(), np.random.random(), *(each.random() for each in OWN_GENERATORS)]


def lineage(_):
    """The ids of the worker, of its parent, and of the root, which leads the process group."""
    return np.array([os.getpid(), os.getppid(), os.getpgrp()])


def misbehave(item):
    """Fails in the given way if its marker file is absent. With no marker, it always fails."""
    how, marker = item
    if how and not (marker and Path(marker).exists()):
        if marker:
            Path(marker).touch()
        _FAILURES[how]()
    return draw(None)


def leak(what):
    _leaked.append(b"x" * (40 << 20) if what == "memory" else [os.dup(0) for _ in range(what)])
    return os.getpid()


def busy_period(_):
    started_at = time.monotonic()
    time.sleep(0.03)
    return started_at, time.monotonic()


def also_busy(_):
    return busy_period(None)


def count_threads(_):
    np.ones((300, 300)) @ np.ones((300, 300))
    return len(os.listdir("/proc/self/task"))


_FAILURES = {
    "segfault": lambda: ctypes.string_at(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(3),
    "hang": lambda: time.sleep(600),
    "sys.exit": lambda: sys.exit(1),
}
