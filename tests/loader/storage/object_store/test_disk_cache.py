import random

import pytest

from feedline_loader.storage.object_store.disk_cache import DiskCache

ENTRIES = 100
ROOM = ENTRIES * 4096


def hit_rates(cache, data_set, count, epochs, jobs=1):
    """Reads `count` keys in a new order each epoch. All `jobs` read in the same order."""
    keys, rates = [f"{data_set}/{number}" for number in range(count)], []
    for epoch in range(epochs):
        random.Random(epoch).shuffle(keys)
        misses = 0
        for key in keys:
            for _ in range(jobs):
                if cache.get(key) is None:
                    cache.put(key, "v", b"content")
                    misses += 1
        rates.append(1 - misses / (jobs * count))
    return rates


@pytest.mark.parametrize("share", [1, 0.5, 0.25])
def test_the_hit_rate_is_the_share_of_the_data_that_fits(share, tmp_path):
    rates = hit_rates(DiskCache(tmp_path, ROOM), "a", int(ENTRIES / share), 7)
    assert rates == [0] + [share] * 6


def test_two_jobs_with_the_same_seed_evict_nothing_that_they_use(tmp_path):
    assert hit_rates(DiskCache(tmp_path, ROOM), "a", 2 * ENTRIES, 4, jobs=2)[1:] == [0.5] * 3


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_new_data_set_replaces_one_that_is_no_longer_read(jobs, tmp_path):
    cache = DiskCache(tmp_path, ROOM)
    hit_rates(cache, "old", 2 * ENTRIES, 2)
    assert hit_rates(cache, "new", 2 * ENTRIES, 5, jobs)[-1] == 0.5
    assert hit_rates(DiskCache(tmp_path, ROOM), "after a restart", 2 * ENTRIES, 2) == [0, 0.5]


def test_a_full_cache_drops_an_outdated_entry(tmp_path):
    cache = DiskCache(tmp_path, ROOM)
    hit_rates(cache, "a", ENTRIES, 1)
    cache.put("a/0", "new version", b"new")
    assert cache.get("a/0") in [None, ("new version", b"new")]


def test_the_cache_stays_within_its_size(tmp_path):
    for max_bytes in (400_000, 200_000):
        cache = DiskCache(tmp_path, max_bytes)
        for number in range(80):
            cache.put(f"{max_bytes}/{number}", "v", bytes(8000))
            assert sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= max_bytes
        assert cache.get(f"{max_bytes}/0") == ("v", bytes(8000))
        assert len(list(tmp_path.glob("*/*"))) * 8192 > max_bytes * 0.8


def test_an_entry_does_not_pass_for_another(tmp_path):
    cache = DiskCache(tmp_path, 1 << 20)
    for key in "ab":
        cache.put(key, "v", key.encode())
    one, other = tmp_path.glob("*/*")
    other.write_bytes(one.read_bytes())
    assert (cache.get("a"), cache.get("b")) in [(("v", b"a"), None), (None, ("v", b"b"))]


def test_a_corrupt_or_unwritable_cache_only_misses(tmp_path):
    cache = DiskCache(tmp_path, 1 << 20)
    cache.put("a", "v", b"content")
    (path,) = tmp_path.glob("*/*")
    for corrupt in (path.read_bytes()[:-1], b"", bytes(4)):
        path.write_bytes(corrupt)
        assert cache.get("a") is None
    beneath_a_file = DiskCache(path, 1 << 20)
    beneath_a_file.put("a", "v", b"content")
    assert beneath_a_file.get("a") is None
