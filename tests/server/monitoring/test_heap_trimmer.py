from types import SimpleNamespace

import pytest

from feedline_server.monitoring import memory


@pytest.fixture
def run(monkeypatch):
    """Runs a trimmer for one second per heap size, and returns the number of trims."""
    state = SimpleNamespace(now=0, pages=0)
    monkeypatch.setattr(memory, "time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(memory, "_private_pages", lambda: state.pages)
    monkeypatch.setattr(memory, "free_idle_buffers", lambda: False)
    trimmer = memory.HeapTrimmer()

    def run(sizes, is_busy=True):
        trimmer._malloc_trim = (trims := []).append
        for state.pages in sizes:
            state.now += 1
            trimmer.trim_if_needed(is_busy)
        return len(trims)

    return run


def test_a_heap_that_varies_between_batches_is_left_alone(run):
    assert run([100, 150, 200]) == 3
    assert run([100, 150, 200] * 100) == 0


def test_slow_growth_is_trimmed_without_raising_the_limit(run):
    run([100])
    for _ in range(3):
        assert run([100] * 100 + [106]) == 1


def test_each_idle_period_has_one_trim(run):
    run([100])
    for _ in range(2):
        assert run([100] * 3) + run([100] * 3, is_busy=False) == 0
        assert run([100] * 100, is_busy=False) == 1
