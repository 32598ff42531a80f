"""The pool of worker processes, without a server."""

import gc
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from feedline import RecipeError
from feedline_loader.user_code import datasets, pool
from feedline_loader.user_code.pool import WorkerOptions, Workers
from support import user_code
from support.servers import eventually, is_running

MODULE = user_code.__name__


def workers_with(cores=None, **options):
    return closing(
        Workers(
            WorkerOptions(allowed_modules=[MODULE, "edited", "support.datasets"], **options), cores
        )
    )


@pytest.fixture(scope="module")
def workers():
    with workers_with(count=2, max_growth=100 << 20) as running:
        yield running


def run(program, items):
    return program.map(user_code.apply, items, np.arange(len(items), dtype=np.uint64))


def draws(workers, count):
    results, errors = run(workers.load(f"{MODULE}:draw"), [None] * count)
    assert not errors
    return results


def test_values_come_back_as_they_were(workers):
    large = np.random.default_rng(0).random((700, 900))
    nested = {"a": (1, 2.5, None), 3: [b"x", "é", True], "half": np.float16(2)}
    items = [large, large[::-2].T, np.empty((0, 4), np.int8), nested]
    (*arrays, returned), errors = run(workers.load(f"{MODULE}:echo"), items)
    assert (errors, returned, type(returned["half"])) == ({}, nested, np.float16)
    for array, item in zip(arrays, items, strict=False):
        np.testing.assert_array_equal(array, item, strict=True)


def test_a_result_is_not_overwritten_while_it_is_held(workers):
    program = workers.load(f"{MODULE}:echo")
    held = [run(program, [np.full(1000, number)])[0][0] for number in range(6)]
    assert [set(array.tolist()) for array in held] == [{number} for number in range(6)]


@pytest.mark.parametrize(("min_seconds", "counts"), [(1e-9, [3, 3]), (1e3, [6])])
def test_only_slow_samples_are_split_among_workers(workers, monkeypatch, min_seconds, counts):
    monkeypatch.setattr(pool, "_MIN_CHUNK_SECONDS", min_seconds)
    program = workers.load("support.datasets:nested", datasets.prepare, True)
    task = datasets.read_sample, datasets.pack_samples, [("sample", True)]
    for _ in range(2):
        chunks, _ = program.map_and_combine(*task, list(range(6)), np.zeros(6, np.uint64))
    assert [count for *_, count in chunks] == counts


def test_every_generator_gets_its_own_stream_for_each_seed(workers):
    values = draws(workers, 20)
    assert len(np.unique(values)) == 20 * 5
    with workers_with(count=3) as others:
        assert draws(others, 7) == values[:7]


@pytest.mark.parametrize("how", ["segfault", "kill", "exit"])
def test_nothing_is_lost_when_a_worker_dies(workers, tmp_path, caplog, how):
    items = [(how if row % 3 == 1 else None, str(tmp_path / str(row))) for row in range(8)]
    assert run(workers.load(f"{MODULE}:misbehave"), items) == (draws(workers, 8), {})
    assert caplog.text.count("is replaced") == 3


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("segfault", "crashed (Segmentation fault) on it, in 4 workers"),
        ("exit", "exited with status 3"),
        ("sys.exit", "SystemExit: 1"),
    ],
)
def test_an_item_that_always_ends_its_worker_is_bad(workers, how, reason):
    items = [(how if row == 1 else None, None) for row in range(6)]
    results, errors = run(workers.load(f"{MODULE}:misbehave"), items)
    assert list(errors) == [1]
    assert reason in errors[1]
    assert results == [None if row == 1 else each for row, each in enumerate(draws(workers, 6))]


def test_a_hung_worker_is_replaced(tmp_path):
    with workers_with(count=2, timeout=1) as workers:
        items = [(None, None), ("hang", str(tmp_path / "once")), ("hang", None)]
        results, errors = run(workers.load(f"{MODULE}:misbehave"), items)
        assert results == [*draws(workers, 2), None]
    assert list(errors) == [2]
    assert "took more than 1 seconds (--code-timeout)" in errors[2]


def test_a_worker_that_leaks_memory_is_replaced(workers):
    program = workers.load(f"{MODULE}:leak")
    pids = [run(program, ["memory"])[0][0] for _ in range(4)]
    assert pids[0] == pids[2] != pids[3]
    assert not is_running(pids[0])


def test_a_worker_that_leaks_files_is_replaced(workers):
    program = workers.load(f"{MODULE}:leak")
    many = min(4096, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    pids = [run(program, [count])[0][0] for count in (1, many, 1)]
    assert pids[0] == pids[1] != pids[2]


@pytest.mark.parametrize("victim", range(3), ids=["worker", "parent", "root"])
def test_any_process_may_be_killed_between_batches(workers, victim):
    program = workers.load(f"{MODULE}:lineage")
    before = run(program, [None])[0][0].tolist()
    os.kill(before[victim], signal.SIGKILL)
    eventually(lambda: not any(map(is_running, before[: victim + 1])))
    (after,), errors = run(program, [None])
    assert not errors
    assert (after != before).tolist() == [level <= victim for level in range(3)]


def test_the_processes_of_a_program_end_when_it_is_dropped(workers):
    worker, parent, _ = run(workers.load(f"{MODULE}:lineage"), [None])[0][0].tolist()
    gc.collect()
    eventually(lambda: not is_running(worker) and not is_running(parent))


def test_all_programs_together_use_no_more_cores_than_there_are():
    with ThreadPoolExecutor(2) as cores, workers_with(cores, count=2) as workers:
        programs = [workers.load(f"{MODULE}:{name}") for name in ("busy_period", "also_busy")]
        with ThreadPoolExecutor(4) as clients:
            batches = list(clients.map(lambda program: run(program, [None] * 6)[0], programs * 2))
        assert run(workers.load(f"{MODULE}:count_threads"), [None]) == ([1], {})
    starts, ends = np.concatenate(batches).T
    assert max(((starts <= moment) & (moment < ends)).sum() for moment in starts) == 2


def test_slow_loading_reports_progress_and_work_counts_as_cpu_time(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_PROGRESS_SECONDS", 0.1)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text(
        "import time\ntime.sleep(0.2)\ndef f(_):\n    while time.process_time() < 0.1: pass"
    )
    reports = []
    with workers_with() as workers:
        run(workers.load("edited:f", progress=lambda *report: reports.append(report)), [None])
        assert workers.cpu_seconds > 0.05
    assert reports[0] == ("Seconds spent loading edited:f", 0.1, None)


def test_an_edited_module_is_loaded_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    module = tmp_path / "edited.py"
    with workers_with() as workers:
        module.write_text("raise ValueError('not finished')")
        with pytest.raises(RecipeError, match=r'(?s)not finished.*edited\.py", line 1'):
            workers.load("edited:f")
        programs = []
        for answer in (1, 22):
            module.write_text(f"def f(_): return {answer}")
            programs.append(workers.load("edited:f"))
        assert [run(program, [None])[0] for program in programs] == [[1], [22]]
