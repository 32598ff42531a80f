"""Each stage is made the bottleneck by a wide margin, and the verdict must name it."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from feedline import Field, Loader, Recipe, ops, presets, sources
from feedline._stats import find_bottleneck
from feedline_protocol.finishing import Finishing
from support.batches import fingerprints
from support.images import picture
from support.relay import Relay
from support.servers import Server
from support.shared import REPOSITORY

pytestmark = pytest.mark.slow


def bottleneck(loader, pause=0.0):
    with loader:
        for _ in loader:
            time.sleep(pause)
    return loader.stats()["bottleneck"], loader.stats()["verdict"]


@pytest.fixture
def light(photos):
    return presets.imagenet_train(photos, batch_size=6, size=8)


def test_the_trainer(light, server):
    loader = Loader(light.replace(batch_size=24), server, repeat=4)
    assert loader.stats()["bottleneck"] is None
    assert bottleneck(loader, pause=1.0)[0] == "trainer"


def test_decoding(tmp_path, server):
    picture(0, 1500, 1500).save(tmp_path / "a.jpg", progressive=True, quality=95)
    recipe = presets.imagenet_train(sources.Items([tmp_path / "a.jpg"] * 8), batch_size=4, size=8)
    stage, advice = bottleneck(Loader(recipe, server))
    assert (stage, "--cache" in advice) == ("decode", True)


def test_the_ops(photos, server):
    steps = [ops.Decode(), *[ops.Resize((side, side), "bicubic") for side in (1500, 1400, 8)]]
    recipe = Recipe(sources.Folder(photos), [Field("image", steps)], 6)
    assert bottleneck(Loader(recipe, server))[0] == "transform"


def test_the_network(light, server):
    with Relay(server, seconds=0.3) as slow:
        assert bottleneck(Loader(light, slow.address))[0] == "network"


def test_work_in_the_client(light, server):
    loader = Loader(light, server, transform=lambda batch: time.sleep(0.3))
    assert bottleneck(loader)[0] == "client"


def test_converting_to_floats(light, server, monkeypatch):
    apply = Finishing.apply
    monkeypatch.setattr(Finishing, "apply", lambda *given: time.sleep(0.3) or apply(*given))
    stage, advice = bottleneck(Loader(light, server, compact=True))
    assert (stage, "compact=False" in advice) == ("normalize", True)


def test_storage_which_is_then_read_on_many_threads_to_the_same_batches(light, server, tmp_path):
    library, source = tmp_path / "slow.so", REPOSITORY / "benchmarks" / "slow_open.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    with Server("/", prefix=["env", f"LD_PRELOAD={library}", "SLOW_OPEN_MS=60"]) as slow:
        loader = Loader(light, slow.address, repeat=3)
        assert fingerprints(loader) == fingerprints(Loader(light, server, repeat=3))
        assert loader.stats()["bottleneck"] == "storage"
        assert "feedline pack" in loader.stats()["verdict"]


def test_data_in_memory_is_not_blamed_on_a_server_that_is_short_of_cores_and_the_gil(tmp_path):
    picture(0, 8, 8).save(tmp_path / "a.png")
    source = sources.Items([tmp_path / "a.png"] * 2048)
    recipe = Recipe(source, [Field("image")], 256)  # No ops, so reading is all the work.
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    rival = subprocess.Popen([*one_core, "sh", "-c", "while :; do :; done"])
    try:
        with Server("/", prefix=one_core) as busy, ThreadPoolExecutor() as jobs:
            loaders = [Loader(recipe.replace(seed=seed), busy.address) for seed in range(3)]
            assert "storage" not in [stage for stage, _ in jobs.map(bottleneck, loaders)]
    finally:
        rival.kill()
        rival.wait()
    for seconds in (loader.stats()["seconds"] for loader in loaders):
        assert seconds["storage"] < seconds["read"]


def test_the_tuned_engine_is_not_taken_for_dali_when_arrays_need_no_decoding():
    stage, _ = find_bottleneck({"waiting": 9, "engine": 9, "decode": 0, "transform": 2})
    assert stage == "transform"
