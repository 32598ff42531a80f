import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from feedline_loader.engines.cpu import _kernel
from feedline_loader.engines.cpu.thread_pool import ThreadPool


def resized(images, threads=None):
    windows = np.tile([0, 0, *images.shape[1:3]], (len(images), 1))
    output = np.zeros((len(images), 3, 9, 11), np.float32)
    settings = ("bilinear", (1, 2, 3), (0, 0, 0), True)
    _kernel.resample(
        images, windows, windows.astype(float), None, output, *settings, threads=threads
    )
    return output


def random_images(count):
    return np.random.default_rng(count).integers(0, 256, (count, 20, 30, 3), np.uint8)


def test_concurrent_kernel_calls_and_tasks_all_get_their_own_results():
    pool = ThreadPool(3)

    def check(count):
        images = random_images(count % 40)
        task = pool.submit(resized, images)
        return np.array_equal(resized(images, (pool.queue, 1 + count % 5)), task.result())

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(check, range(400)))


def test_the_kernel_shares_the_threads_with_tasks():
    pool, release, images = ThreadPool(2), threading.Event(), random_images(8)
    pool.submit(release.wait)
    assert np.array_equal(resized(images, (pool.queue, 2)), resized(images))
    pool.submit(release.wait)
    with ThreadPoolExecutor(1) as caller:
        call = caller.submit(resized, images, (pool.queue, 2))
        threading.Event().wait(0.1)
        was_waiting = not call.done()
        release.set()
        assert was_waiting
        assert np.array_equal(call.result(), resized(images))


def test_a_failed_or_cancelled_task_costs_no_thread():
    pool, release, ran = ThreadPool(1), threading.Event(), []
    pool.submit(release.wait)
    assert pool.submit(ran.append, 1).cancel()
    release.set()
    assert isinstance(pool.submit(int, "x").exception(), ValueError)
    assert (pool.submit(int, "11", base=2).result(), ran) == (3, [])


@pytest.mark.parametrize("count", [0, -1])
def test_a_kernel_call_needs_a_thread(count):
    pool = ThreadPool(1)
    with pytest.raises(ValueError, match="at least 1"):
        resized(random_images(1), (pool.queue, count))


def test_the_threads_end_with_the_pool():
    pool = ThreadPool(3)
    threads = pool._threads
    assert pool.submit(int, "1").result() == 1
    del pool
    for thread in threads:
        thread.join(30)
        assert not thread.is_alive()


def test_python_waits_for_a_task_before_it_exits():
    program = """
import time
from feedline_loader.engines.cpu.thread_pool import ThreadPool
pool = ThreadPool(2)
pool.submit(lambda: (time.sleep(0.3), print("done")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "done\n"


def test_a_forked_child_exits_although_it_lacks_the_threads():
    program = """
import os, signal, sys, time
from feedline_loader.engines.cpu.thread_pool import ThreadPool
pool = ThreadPool(4)
for _ in range(2):
    time.sleep(0.2)  # Every thread is waiting for the queue by now.
    pool.submit(int).result()
time.sleep(0.2)
if not os.fork():
    signal.alarm(20)
    sys.exit()
print(os.wait()[1], pool.submit(int, "7").result())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0 7\n"
