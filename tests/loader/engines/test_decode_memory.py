import ctypes
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest

from feedline import Loader, ops, presets
from feedline_loader.engines.cpu.engine import TunedEngine
from feedline_loader.engines.decode_memory import DecodeMemory, rows_at_once, split_rows
from support.batches import fingerprints
from support.images import encoded, picture
from support.in_process import crop_job
from support.servers import Server


def test_chunks_keep_both_limits_and_a_large_row_goes_alone():
    chunks = split_rows(np.array([4, 6, 1, 50, 0, 0, 0, 0, 3]), max_bytes=10, max_rows=3)
    found = [(rows.start, rows.stop, size) for rows, size in chunks]
    assert found == [(0, 2, 10), (2, 3, 1), (3, 4, 50), (4, 7, 0), (7, 9, 3)]


@pytest.mark.parametrize(
    ("max_bytes", "max_rows", "expected"),
    [(99, 9, (4, 20)), (99, 2, (2, 15)), (15, 9, (2, 15)), (14, 9, (1, 9)), (5, 9, (1, 9))],
)
def test_rows_are_decoded_at_once_only_if_the_largest_fit(max_bytes, max_rows, expected):
    assert rows_at_once(np.array([4, 9, 1, 6]), max_bytes, max_rows) == expected


def test_threads_stay_within_the_capacity_unless_one_is_alone():
    memory, held = DecodeMemory(10), {}

    def hold(size):
        with memory.reserve(size):
            held[threading.get_ident()] = size
            time.sleep(0.001)
            sizes = list(held.values())
            del held[threading.get_ident()]
        return sizes

    with ThreadPoolExecutor(6) as pool:
        seen = list(pool.map(hold, [3, 4, 25, 7, 1] * 20))
    assert all(sum(sizes) <= 10 or sizes == [25] for sizes in seen)


def test_the_search_for_undecodable_images_keeps_the_limit():
    png = encoded(picture(0, 40, 50), "PNG")
    files = [png[:300] + bytes(200) + png[500:] if row in (1, 7) else png for row in range(9)]
    job = crop_job(files, lambda size: (0, 0, *size), ops.Decode())
    engine = TunedEngine(1, decode_memory=3 * 40 * 50 * 3)
    with patch.object(engine._memory, "reserve", wraps=engine._memory.reserve) as reserve:
        assert engine.find_undecodable_rows(job) == [1, 7]
    assert [call.args for call in reserve.call_args_list] == [(40 * 50 * 3,)] * 9


def test_one_large_jpeg_reserves_its_memory_for_one_thread_only():
    files = [encoded(picture(0, 40, 50))] * 47 + [encoded(picture(0, 300, 400))]
    job = crop_job(files, lambda size: (0, 0, *size), ops.Decode())
    engine = TunedEngine(3)
    with patch.object(engine._memory, "reserve", wraps=engine._memory.reserve) as reserve:
        engine.new_runner()(job, {"": job.views[""].allocate(np.empty)})
    assert {call.args for call in reserve.call_args_list} == {(2 * 40 * 50 * 3 + 300 * 400 * 3,)}


def test_a_submitted_task_holds_its_memory_until_it_ends_in_any_way():
    memory, release = DecodeMemory(10), threading.Event()
    with ThreadPoolExecutor(1) as workers:
        memory.submit(workers, 1, release.wait)
        memory.submit(workers, 2, lambda: 1 / 0)
        memory.submit(workers, 4, int).cancel()
        held = memory._used
        release.set()
    with pytest.raises(RuntimeError):
        memory.submit(workers, 8, int)
    assert (held, memory._used) == (3, 0)


def test_jpegs_and_pngs_that_compete_for_memory_do_not_deadlock():
    # In its own process, because a deadlocked engine would keep Python from exiting.
    program = """
import numpy as np
from concurrent.futures import ThreadPoolExecutor
from feedline import ops
from feedline_loader.engines.cpu.engine import TunedEngine
from support.images import encoded, picture
from support.in_process import crop_job

run = TunedEngine(2, decode_memory=10_000).new_runner()

def decode(kind):
    job = crop_job([encoded(picture(0, 40, 50), kind)] * 8, lambda s: (0, 0, *s), ops.Decode())
    run(job, {"": job.views[""].allocate(np.empty)})

list(ThreadPoolExecutor(4).map(decode, ["JPEG", "PNG", "JPEG"] * 50))
"""
    tests = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", program], cwd=tests, timeout=60, check=True)


def test_a_thread_does_not_keep_the_memory_of_a_large_photo():
    def resident_bytes():
        ctypes.CDLL(None).malloc_trim(0)
        return psutil.Process().memory_info().rss

    photo = encoded(picture(0, 30, 40).resize((3600, 2700)))
    job = crop_job([photo], lambda size: (0, 0, *size), ops.Decode())
    output, run = job.views[""].allocate(np.ones), TunedEngine(1).new_runner()
    before = resident_bytes()
    run(job, {"": output})
    assert resident_bytes() - before < output.nbytes / 2


@pytest.mark.parametrize("engine", ["tuned", "dali"])
def test_a_small_limit_changes_no_value(photos, server, graph_server, engine):
    recipe = presets.imagenet_train(photos, batch_size=12, size=32, augment="trivialaugment")
    expected = fingerprints(Loader(recipe, server if engine == "tuned" else graph_server))
    with Server("/", "--engine", engine, "--decode-memory", "90KB") as small:
        assert fingerprints(Loader(recipe, small.address)) == expected
