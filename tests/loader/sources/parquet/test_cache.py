import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from feedline_loader.sources.parquet.cache import ChunkCache, Loadable

MB = 1 << 20


def chunk(load=lambda: ("value", MB), rows=100):
    return Loadable(load, MB, rows)


def test_threads_that_need_a_chunk_share_one_read():
    cache, loads, all_asked = ChunkCache(), [], threading.Barrier(4)

    def load():
        loads.append(1)
        return "value", MB

    def ask(_):
        all_asked.wait()
        return cache.load(("a",), 1, chunk(load), 100 * MB)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == ["value"] * 4
    assert len(loads) == 1


def test_a_failed_read_is_tried_again():
    def fail():
        raise OSError("offline")

    cache = ChunkCache()
    with pytest.raises(OSError, match="offline"):
        cache.load(("a",), 1, chunk(fail), 4 * MB)
    assert (cache.get(("a",), 1), cache.nbytes) == (None, 0)
    assert cache.load(("a",), 1, chunk(), 4 * MB) == "value"


def test_idle_chunks_are_evicted_long_before_the_limit(caplog):
    cache = ChunkCache()
    for number in range(200):
        cache.load((cache, number), 100, chunk(), 100 * MB)
    assert 20 * MB < cache.nbytes <= 25 * MB
    assert not caplog.records
    cache.drop(cache)
    assert cache.nbytes == 0


def test_chunks_that_do_not_fit_keep_to_the_limit_with_one_warning(caplog):
    cache = ChunkCache()
    for number in range(200):
        cache.load(("a", number % 20), 1, chunk(), 10 * MB)
        assert cache.nbytes <= 10 * MB
    (record,) = caplog.records
    assert "--window-memory" in record.message
