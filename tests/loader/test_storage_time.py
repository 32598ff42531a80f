"""Waits for storage must be told apart from waits for the GIL or a core."""

import os
import subprocess
import sys
import threading
import time

import pytest

from feedline_loader import storage_time
from feedline_loader.storage_time import StorageTimer
from feedline_loader.threads import StoragePool


@pytest.fixture(params=[True, False], ids=["C", "Python"])
def counters(request, monkeypatch):
    assert storage_time.HAS_EXTENSION
    monkeypatch.setattr(storage_time, "HAS_EXTENSION", request.param)


@pytest.fixture(params=["this thread", "a pool", "nested pools"])
def storage_share(request, counters):
    """Calls a function eight times, and returns the share of that time that counts as storage."""
    outer, inner = StoragePool("chunks", 2), StoragePool("requests", 4)

    def nested(function, items):
        return outer.map(lambda item: inner.map(function, [item]), items)

    run = {"this thread": map, "a pool": inner.map, "nested pools": nested}[request.param]

    def measure(function):
        with StorageTimer() as timer:
            list(run(lambda _: function(), range(8)))
        return timer.storage / timer.elapsed

    interval = sys.getswitchinterval()
    sys.setswitchinterval(0.0005)  # As in a server
    yield measure
    sys.setswitchinterval(interval)


def test_a_blocked_thread_waits_for_storage(storage_share):
    assert storage_share(lambda: time.sleep(0.05)) > 0.5


def test_waiting_for_the_gil_is_not_storage(storage_share, tmp_path):
    (path := tmp_path / "cached").write_bytes(b"x")
    done = threading.Event()

    def hold_the_gil():
        while not done.is_set():
            sum(range(200_000))

    (rival := threading.Thread(target=hold_the_gil)).start()
    try:
        assert storage_share(lambda: [path.read_bytes() for _ in range(3)]) < 0.25
    finally:
        done.set()
        rival.join()


@pytest.fixture
def busy_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
    yield
    os.sched_setaffinity(0, cores)
    for rival in rivals:
        rival.kill()
        rival.wait()


def test_waiting_for_a_core_is_not_storage(storage_share, busy_core):
    assert storage_share(lambda: (time.sleep(1e-6), sum(range(500_000)))) < 0.25


def test_a_sleep_is_counted_on_a_busy_core(busy_core, counters):
    missed = 0
    for _ in range(40):
        # With its time slice used up, the thread loses the core as the timer starts.
        sum(range(200_000))
        with StorageTimer() as timer:
            time.sleep(0.003)
        missed += timer.asleep < 0.001
    assert missed <= 4


def test_running_out_of_descriptors_during_a_read_adds_no_time():
    # In a process of its own, since ZeroMQ's threads from other tests would abort at this limit.
    program = """
import resource, time
from feedline_loader.storage_time import StorageTimer
with StorageTimer() as timer:
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    time.sleep(0.01)
print(timer.storage, timer.asleep, timer.elapsed)
"""
    output = subprocess.check_output([sys.executable, "-c", program])
    storage, asleep, elapsed = map(float, output.split())
    assert storage <= asleep <= elapsed
