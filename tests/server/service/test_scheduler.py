import threading
from dataclasses import dataclass, field

import pytest

from feedline_server.service.scheduler import Scheduler
from support.servers import eventually


@dataclass
class Gated:
    """Work that records its stages, each of which waits for its gate if it has one."""

    name: str
    read_gate: threading.Event | None = None
    compute_gate: threading.Event | None = None
    nbytes: int = 0
    code_group: str | None = None
    reads: list = field(default_factory=list)
    computed: list = field(default_factory=list)

    def read(self):
        self.reads.append(self.name)
        if self.read_gate:
            self.read_gate.wait()
        return self.nbytes

    def compute(self):
        self.computed.append(self.name)
        if self.compute_gate:
            self.compute_gate.wait()
        return True


class InlineReaders:
    """Storage that is always faster than the worker, however busy the machine is."""

    def start(self, group, task):
        task()


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


@pytest.fixture
def scheduler(gate):
    scheduler = Scheduler(workers=1, readers=16, max_bytes=500)
    yield scheduler
    gate.set()
    scheduler.stop(timeout=5)


def occupy_worker(scheduler, gate):
    scheduler.submit("gate", "gate", 0, 0, work := Gated("gate", compute_gate=gate))
    eventually(lambda: work.computed)


@pytest.mark.parametrize("same_source", [True, False])
def test_workers_are_shared_by_sample_count_and_idle_time_earns_no_credit(
    scheduler, gate, same_source
):
    scheduler._readers = InlineReaders()

    def run_together(**queues):
        order = []
        gate.clear()
        occupy_worker(scheduler, gate)
        for name, (count, cost) in queues.items():
            for id in range(count):
                scheduler.submit(name, same_source or name, id, cost, Gated(name, computed=order))
        gate.set()
        eventually(lambda: len(order) == sum(count for count, _ in queues.values()))
        return order

    assert run_together(large=(10, 64), small=(80, 8))[:45].count("large") == 5
    assert 8 <= run_together(late=(20, 8), small=(20, 8))[:20].count("late") <= 12


def test_a_stalled_client_leaves_readers_for_its_source_and_a_stalled_source_for_others(
    scheduler, gate
):
    stalled = Gated("stalled", read_gate=gate)
    for id in range(50):
        scheduler.submit("first", "a", id, 1, stalled)
    scheduler.submit("neighbour", "a", 0, 1, neighbour := Gated("neighbour"))
    eventually(lambda: neighbour.computed)
    for client in range(50):
        scheduler.submit(client, "a", 0, 1, stalled)
    scheduler.submit("other", "b", 0, 1, other := Gated("other"))
    eventually(lambda: other.computed and len(stalled.reads) == 2)
    gate.set()
    eventually(lambda: len(stalled.computed) == 100)


def test_a_hung_function_delays_only_its_own_recipe(scheduler, gate):
    hung = Gated("hung", compute_gate=gate, code_group="first recipe")
    for id in range(5):
        scheduler.submit("first", "a", id, 1, hung)
    eventually(lambda: hung.computed)
    scheduler.submit("native", "a", 0, 1, native := Gated("native"))
    eventually(lambda: native.computed)
    scheduler.submit("other", "a", 0, 1, other := Gated("other", code_group="second recipe"))
    eventually(lambda: other.computed)
    assert len(hung.computed) == 1
    gate.set()
    eventually(lambda: len(hung.computed) == 5)


@pytest.fixture
def wide(gate):
    """A scheduler that lets a client have four batches ahead."""
    scheduler = Scheduler(workers=4, readers=16, max_bytes=500)
    yield scheduler
    gate.set()
    scheduler.stop(timeout=5)


def started(scheduler, client, work, count=10):
    """Submits `count` batches, and returns the number that can no longer be cancelled."""
    for id in range(count):
        scheduler.submit(client, client, id, 1, work)
    return sum(not scheduler.cancel(client, id) for id in range(count))


@pytest.mark.parametrize(("nbytes", "expected"), [(10, 4), (200, 2), (250, 2), (251, 1), (900, 1)])
def test_batches_that_are_being_read_count_by_the_size_of_the_last(wide, gate, nbytes, expected):
    wide.submit("a", "a", -1, 1, first := Gated("first", nbytes=nbytes))
    eventually(lambda: first.computed and wide._free_bytes == 500)
    assert started(wide, "a", Gated("next", read_gate=gate, nbytes=nbytes)) == expected


def test_a_client_reads_one_batch_until_the_size_is_known(wide, gate):
    assert started(wide, "a", Gated("first", read_gate=gate)) == 1


def test_batches_count_until_computed_and_a_client_that_holds_none_may_read(wide, gate):
    large = Gated("large", compute_gate=gate, nbytes=600)
    for id in range(3):
        wide.submit("a", "a", id, 1, large)
    eventually(lambda: large.computed)
    assert wide.cancel("a", 1)
    for id in range(5):
        wide.submit("b", "b", id, 1, other := Gated("other", nbytes=600))
    eventually(lambda: other.computed)
    assert len(large.reads) == 1
    gate.set()
    eventually(lambda: len(large.computed) == 2 and wide._free_bytes == 500)


def test_a_batch_over_the_limit_can_read_substitutes_or_fail(wide):
    retried, failed = Gated("retried", nbytes=600), Gated("failed", nbytes=None)
    retried.compute = lambda: len(retried.reads) == 3
    for id, work in enumerate([retried, failed, last := Gated("last", nbytes=600)]):
        wide.submit("a", "a", id, 1, work)
    eventually(lambda: last.computed and wide._free_bytes == 500)
    assert (len(retried.reads), failed.computed) == (3, [])


def test_only_requests_that_have_not_started_are_dropped(scheduler, gate):
    work = Gated("work", read_gate=gate)
    for id in range(3):
        scheduler.submit("client", "a", id, 1, work)
    assert [scheduler.cancel("client", id) for id in (0, 1, 1)] == [False, True, False]
    scheduler.remove_client("client")
    gate.set()
    eventually(lambda: work.computed)
    occupy_worker(scheduler, gate)
    assert len(work.reads) == 1
