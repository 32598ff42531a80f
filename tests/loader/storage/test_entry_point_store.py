import os
import resource
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from feedline import Loader, presets
from feedline_loader.engines.scanner import Scanner
from feedline_loader.images.splicing import Outcome, scan
from feedline_loader.storage.entry_point_store import EntryPointStore
from support.batches import fingerprints
from support.images import encoded, picture
from support.servers import Server

FILES = [encoded(picture(seed, 200, 260), quality=90) for seed in range(40)]
POINTS = list(scan(FILES).entry_points)
LIMIT = 1 << 20


def fill(store, files=FILES):
    with ThreadPoolExecutor(2) as workers:
        return list(Scanner(store, workers).entry_points(files))


def hits(store, files=FILES):
    found = scan(files, store.prepare_to_write(), may_scan=False)
    return found.outcomes.count(Outcome.INTACT)


def file_in(cache_dir):
    (path,) = (cache_dir / "entry-points-1").iterdir()
    return path


def test_entry_points_are_found_by_content_after_a_restart(tmp_path):
    assert fill(EntryPointStore(tmp_path, LIMIT)) == POINTS
    size, restarted = file_in(tmp_path).stat().st_size, EntryPointStore(tmp_path, LIMIT)
    assert fill(restarted, FILES[::-1]) == POINTS[::-1]
    assert file_in(tmp_path).stat().st_size == size
    assert hits(restarted) == len(FILES)
    assert hits(restarted, [FILES[0].replace(b"JFIF", b"jfif")]) == 0


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_store_changes_no_entry_point_and_is_refilled(tmp_path, seed):
    fill(store := EntryPointStore(tmp_path, LIMIT))
    random, data = np.random.default_rng(seed), bytearray(file_in(tmp_path).read_bytes())
    start, size = int(random.integers(len(data) // 2)) * (seed > 3), len(data) // 2
    patch = [bytes(size), random.bytes(size), data[:size], b""][seed % 4]
    data[start : start + size] = patch
    file_in(tmp_path).write_bytes(data)
    assert fill(store) == fill(store) == POINTS
    assert hits(store) >= 0.8 * len(FILES)  # A bucket full of garbage is overwritten at random.


def test_the_folder_stays_within_the_limit_and_a_long_full_store_starts_again(tmp_path):
    fill(EntryPointStore(tmp_path, LIMIT))
    many = [file.replace(b"JFIF", b"JFI%c" % letter) for letter in b"abcd" for file in FILES]
    store = EntryPointStore(tmp_path, 160_000)
    assert fill(store, many) == POINTS * 4
    assert 150_000 < file_in(tmp_path).stat().st_size <= 160_000
    fill(store)
    assert hits(store) == 0
    os.utime(file_in(tmp_path), (0, 0))
    fill(store)
    assert hits(store) > 30


def test_a_limit_of_zero_writes_nothing(tmp_path):
    assert fill(EntryPointStore(tmp_path, 0)) == POINTS
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("problem", ["network", "unwritable"])
def test_a_temporary_file_replaces_an_unsuitable_folder(tmp_path, monkeypatch, problem):
    if problem == "network":
        mounts = [SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype="nfs4")]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    else:
        (tmp_path / "cache").touch()
    fill(store := EntryPointStore(tmp_path / "cache", LIMIT))
    assert hits(store) == len(FILES)
    assert not (tmp_path / "cache").is_dir()


def test_failed_writes_cause_one_warning(tmp_path, caplog):
    (store := EntryPointStore(tmp_path, LIMIT)).prepare_to_write()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_in(tmp_path).stat().st_size + 3000, limits[1]))
    try:
        found = fill(store), fill(store)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert found == (POINTS, POINTS)
    (message,) = caplog.messages
    assert "--entry-points" in message


@pytest.mark.slow
def test_a_server_keeps_entry_points_by_default_and_they_change_no_pixel(tmp_path):
    (data := tmp_path / "data").mkdir()
    for index, file in enumerate(FILES):
        (data / f"{index}.jpg").write_bytes(file)
    recipe, seen = presets.imagenet_train(data, batch_size=8, size=32), []
    for flags in [(), (), ("--entry-points", 0, "--decode-memory", "100KB")]:
        with Server(data, "--cache-dir", tmp_path, *flags) as server:
            seen.append(fingerprints(Loader(recipe, server.address, repeat=2)))
    assert seen[0] == seen[1] == seen[2]
    assert hits(EntryPointStore(tmp_path, 10 << 30)) == len(FILES)
    assert len(list(data.iterdir())) == len(FILES)
