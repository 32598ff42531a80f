import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from feedline import Loader, presets
from feedline_loader.engines.decode_memory import DecodeMemory, split_rows
from support.batches import fingerprints
from support.servers import Server


def test_chunks_keep_both_limits_and_a_large_row_goes_alone():
    chunks = split_rows(np.array([4, 6, 1, 50, 0, 0, 0, 0, 3]), max_bytes=10, max_rows=3)
    found = [(rows.start, rows.stop, size) for rows, size in chunks]
    assert found == [(0, 2, 10), (2, 3, 1), (3, 4, 50), (4, 7, 0), (7, 9, 3)]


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


@pytest.mark.parametrize("engine", ["tuned", "dali"])
def test_a_small_limit_changes_no_value(photos, server, graph_server, engine):
    recipe = presets.imagenet_train(photos, batch_size=12, size=32, augment="trivialaugment")
    expected = fingerprints(Loader(recipe, server if engine == "tuned" else graph_server))
    with Server("/", "--engine", engine, "--decode-memory", "90KB") as small:
        assert fingerprints(Loader(recipe, small.address)) == expected
