import multiprocessing
import os
import resource

import psutil
import pytest

from feedline import FeedlineWarning, Loader, presets
from feedline_server.monitoring.memory import spare_bytes
from feedline_server.shared_memory.memfd import create_memfd
from feedline_server.shared_memory.pool import BatchAllocator, SharedMemoryBudget, SlotPool
from support.batches import fingerprints
from support.servers import Server, eventually

MB = 1 << 20


@pytest.fixture
def recipe(photos):
    return presets.imagenet_train(photos, batch_size=2, size=128)


def test_running_short_gives_one_warning_and_the_same_batches_as_frames(recipe, server):
    expected = fingerprints(Loader(recipe, server))
    with Server("/", "--shared-memory", "1MB", "--threads", 1, "--engine", "tuned") as own:
        with Loader(recipe, own.address) as loader:
            with pytest.warns(FeedlineWarning, match="--shared-memory of 1,048,576") as caught:
                assert fingerprints(list(loader)) == expected
            assert [warning.category for warning in caught].count(FeedlineWarning) == 1
            assert loader.stats()["batches_by_transport"] == {"shared memory": 2, "frames": 10}
        eventually(lambda: own.status()["shared_memory_bytes"] == 0)

        # Now it is the kernel that refuses the pages.
        resource.prlimit(own.process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        with Loader(recipe, own.address) as loader:
            with pytest.warns(FeedlineWarning, match="Shared memory is short"):
                assert fingerprints(loader) == expected
            assert loader.stats()["batches_by_transport"] == {"frames": 12}
            # Each prefetched request reserves its bytes for a moment, until the kernel refuses.
            eventually(lambda: own.status()["shared_memory_bytes"] == 0)


def test_the_budget_ends_where_the_machines_memory_does():
    budget = SharedMemoryBudget(2**60)
    with pytest.raises(OSError, match="nearly out of memory"):
        budget.reserve(psutil.virtual_memory().total)
    assert budget.used == 0


@pytest.mark.parametrize(
    ("limit", "usage", "prefix"),
    [
        ("memory.max", "memory.current", ""),
        ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_slots_stay_below_the_tightest_control_group(tmp_path, monkeypatch, limit, usage, prefix):
    groups = [tmp_path / "job" / "step", tmp_path / "job", tmp_path]
    groups[0].mkdir(parents=True)
    for group, limit_value in zip(groups, ["max", 100 * MB], strict=False):
        (group / limit).write_text(f"{limit_value}\n")
        (group / usage).write_text(f"{99 * MB}\n")
        counters = {"active_file": 5 * MB, "inactive_file": 7 * MB, "shmem": 40 * MB}
        lines = [f"{prefix}{name} {value}\n" for name, value in counters.items()]
        (group / "memory.stat").write_text("".join(lines))
    assert spare_bytes(groups) == (1 + 5 + 7 - 10) * MB

    monkeypatch.setattr("feedline_server.shared_memory.pool.cgroup_folders", lambda _: groups)
    pool = SlotPool(SharedMemoryBudget(2**60), channel=None)
    allocator = BatchAllocator(pool)
    assert allocator.place(allocator.allocate([2 * MB], "uint8")).slot == 0
    assert allocator.place(allocator.allocate([4 * MB], "uint8")).frame == 0
    assert "nearly out of memory" in allocator.shortage
    pool.close()


def test_a_new_slot_replaces_one_that_batches_have_outgrown():
    budget = SharedMemoryBudget(2**60)
    pool = SlotPool(budget, channel=None)
    pool.return_unused([mask := pool.acquire(MB), image := pool.acquire(4 * MB)])
    pool.acquire(8 * MB)
    assert budget.used == 9 * MB
    assert pool.send_to_client([]) == (image.id,)
    assert pool.acquire(MB) is mask
    pool.close()


def test_a_slot_is_retired_only_if_its_replacement_fits_the_budget():
    budget = SharedMemoryBudget(7 * MB)
    pool = SlotPool(budget, channel=None)
    pool.return_unused([slot := pool.acquire(4 * MB)])
    with pytest.raises(OSError, match="used up"):
        pool.acquire(8 * MB)
    assert pool.send_to_client([]) == ()
    pool.acquire(6 * MB)
    assert (pool.send_to_client([]), budget.used) == ((slot.id,), 6 * MB)
    pool.close()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_batch_that_a_forked_child_holds_is_not_overwritten(recipe, server):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def read_when_told():
        theirs.recv()
        theirs.send(fingerprints(kept))

    with Loader(recipe, server, repeat=None, prefetch=0) as loader:
        batches = iter(loader)
        kept = [next(batches)]
        expected, slot = fingerprints(kept), kept[0]["image"].ctypes.data
        child = context.Process(target=read_when_told, daemon=True)
        child.start()
        kept.clear()
        for _ in range(8):
            next(batches)
        ours.send("now")
        assert ours.recv() == expected
        child.join()
        eventually(
            lambda: slot in [batch["image"].ctypes.data for batch in map(next, [batches] * 3)]
        )


def test_a_client_cannot_resize_a_slot():
    with open(create_memfd(MB), "r+b") as file:
        assert not os.get_inheritable(file.fileno())
        for size in (0, 2 * MB):
            with pytest.raises(PermissionError):
                file.truncate(size)
