import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from feedline import sources
from feedline_loader.sources.shards import blocks
from support.file_sources import open_local
from support.tars import numbered, tar_bytes

SHARD = bytes(range(95))


def new_cache(capacity, before_fetch=lambda: None):
    """A cache of 10-byte blocks, and the list of the offsets that it fetches."""
    fetched = []

    def fetch(span):
        before_fetch()
        fetched.append(span[1])
        return SHARD[span[1] :][: span[2]]

    return blocks.BlockCache(fetch, [len(SHARD)], 10, capacity), fetched


def test_any_span_is_right_and_each_block_is_fetched_once():
    cache, fetched = new_cache(100)
    spans = [(0, start, size) for start in range(96) for size in range(96 - start)]
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(cache.read, [spans] * 4):
            assert results == [SHARD[start : start + size] for _, start, size in spans]
    assert sorted(fetched) == list(range(0, 100, 10))


def test_the_least_recently_used_block_is_evicted():
    cache, fetched = new_cache(20)
    for start in (0, 10, 0, 20, 0, 10):
        cache.read([(0, start, 1)])
    assert fetched == [0, 10, 20, 10]


def test_a_failed_fetch_is_tried_again():
    is_up = threading.Event()

    def fail_while_down():
        if not is_up.is_set():
            raise ConnectionError

    cache, _ = new_cache(100, fail_while_down)
    with pytest.raises(ConnectionError):
        cache.read([(0, 5, 20)])
    is_up.set()
    assert cache.read([(0, 5, 20)]) == [SHARD[5:25]]


def test_caches_share_the_limit_and_an_idle_one_gives_way(monkeypatch):
    monkeypatch.setattr(blocks, "_reserved", type(blocks._reserved)())
    (first, fetched), (second, _) = new_cache(60), new_cache(60)
    assert (first.reserve(100), second.reserve(100)) == (True, False)
    first.read([(0, 0, 1)])
    monkeypatch.setattr(blocks, "_IDLE_SECONDS", -1)
    assert second.reserve(100)
    first.read([(0, 0, 1)])
    assert fetched == [0, 0]


def test_the_kernel_is_asked_once_for_each_block_of_a_local_shard(data, monkeypatch):
    size = (data / "a.tar").write_bytes(tar_bytes(numbered(120, size=2000)))
    advised = []
    monkeypatch.setattr(os, "posix_fadvise", lambda fd, start, size, _: advised.append(start))
    source = open_local(sources.WebDataset("a.tar"), data)
    source.read(np.arange(120), ["image"])
    assert advised == []
    windowed = source.with_window(10)
    for ids in np.split(np.arange(120), 20):
        assert windowed.read(ids, ["image"]).columns == source.read(ids, ["image"]).columns
    assert advised == list(range(0, size, blocks.block_size(size)))
