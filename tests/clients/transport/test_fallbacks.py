"""Whatever a private server falls back from, or ignores, is one warning in the trainer."""

import os
import signal
import warnings
from functools import partial
from itertools import chain
from pathlib import Path

import psutil
import pytest

from feedline import FeedlineWarning, Loader, presets
from feedline._transport.shared_memory import SlotTable
from support.servers import Server

NO_KERNEL = "import sys; sys.modules['feedline_loader.engines.cpu._kernel'] = None"
# A driver that reports a GPU on which DALI then fails.
BROKEN_GPU = """
from feedline_loader.engines import select
def fail(config): raise select.ServerError("DALI cannot run on the GPU")
select.count_gpus, select.check_config = lambda: 1, fail
"""
FAKE_GPU_THAT_CANNOT_REGISTER = f"""
import sys, pytest
sys.path.append({str(Path(__file__).parents[2])!r})
from feedline_loader.engines import select
from support.fake_gpu import OUT_OF_MEMORY, install_fake_gpu
install_fake_gpu(pytest.MonkeyPatch()).failures["cuMemHostRegister_v2"] = OUT_OF_MEMORY
select.check_config = lambda config: (config, [])
"""
NO_MEMFD = "from feedline_server.shared_memory import memfd; memfd._MFD_CLOEXEC = -1"
# What conda's Python lacks.
OLD_HEADERS = """
import fcntl, os
for module in (os, fcntl):
    for name in dir(module):
        if name.startswith(("memfd", "MFD")) or "SEAL" in name:
            delattr(module, name)
"""


@pytest.fixture
def recipe(photos):
    return presets.imagenet_train(photos, batch_size=4, size=128)


@pytest.fixture
def change_server(tmp_path, monkeypatch):
    """Runs code in each private server before it starts."""

    def change(*snippets):
        (tmp_path / "sitecustomize.py").write_text("\n".join(snippets))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return change


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", FeedlineWarning)
        action()
    return [str(warning.message) for warning in caught]


def assert_one_each(messages, *phrases):
    assert [sum(phrase in text for text in messages) for phrase in phrases] == [1] * len(phrases)
    assert len(messages) == len(phrases), messages


@pytest.mark.slow
def test_each_fallback_warns_once_for_all_loaders_and_restarts(
    recipe, change_server, monkeypatch, capfd
):
    change_server(NO_KERNEL, BROKEN_GPU, NO_MEMFD)
    monkeypatch.setenv("FEEDLINE_THREADS", "1")
    # An ignored cache takes no memory, so its size causes no second warning.
    options = {"cache": "1000TB", "hw_decoder_load": 0.9, "bind": "tcp://127.0.0.1:*"}
    others = psutil.Process().children()
    with Loader(recipe, server_options=options) as first, Loader(recipe) as second:
        assert_one_each(
            warnings_of(lambda: len(first)),
            "Running on the CPU, though this machine has a GPU: DALI cannot run",
            "the C kernel is not built",
            "--cache is ignored",
            "--hw-decoder-load is ignored",
            "No shared memory",
            "bind is ignored",
            "Ignoring FEEDLINE_THREADS",
        )
        assert warnings_of(lambda: list(second)) == []
        (server,) = set(psutil.Process().children()) - set(others)
        server.send_signal(signal.SIGKILL)
        later = warnings_of(lambda: list(first))
        assert sum("started again" in message for message in later) == 1
        assert not any(message.startswith("Private server:") for message in later)
    assert "feedline server" not in capfd.readouterr().err


@pytest.mark.slow
def test_warnings_that_come_later_arrive_once_too(recipe, tmp_path):
    (tmp_path / "file").touch()
    options = {"shared_memory": "1MB", "cache_dir": tmp_path / "file" / "cache", "device": "cpu"}
    with Loader(recipe, server_options=options) as loader:
        assert_one_each(warnings_of(lambda: list(loader)), "Shared memory is short", "index")


@pytest.mark.slow
def test_a_cache_that_is_larger_than_the_memory(recipe):
    options = {"cache": psutil.virtual_memory().total, "device": "cpu"}
    with Loader(recipe, server_options=options) as loader:
        assert_one_each(warnings_of(lambda: list(loader)), "may be killed as the cache fills")


@pytest.mark.slow
def test_a_gpus_fallback_after_the_start_reaches_each_trainer_once(recipe, photos, change_server):
    change_server(FAKE_GPU_THAT_CANNOT_REGISTER)
    with (
        Server(photos, "--device", "gpu") as shared,
        Loader(recipe, shared.address) as first,
        Loader(recipe, shared.address) as second,
        Loader(recipe, server_options={"device": "gpu"}) as private,
    ):
        assert warnings_of(lambda: (len(first), len(private))) == []
        for loader in (first, second, private):
            messages = warnings_of(partial(list, chain(loader, loader)))
            assert_one_each(messages, "copied from the GPU more slowly")


@pytest.mark.slow
def test_no_gpu_condas_python_and_the_docker_images_variables_are_no_fallback(
    recipe, change_server, monkeypatch, tmp_path
):
    change_server(OLD_HEADERS)
    monkeypatch.setenv("FEEDLINE_ROOT", "/data")
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with Loader(recipe, server_options={"threads": 1}) as loader:
        assert warnings_of(lambda: list(loader)) == []
        assert loader.stats()["batches_by_transport"] == {"shared memory": 6}
    assert list((tmp_path / "cache").rglob("*.index"))


@pytest.mark.slow
def test_shared_memory_that_cannot_be_reached(recipe, monkeypatch):
    monkeypatch.setattr(SlotTable, "attach", lambda address, token: None)
    with Loader(recipe, server_options={"device": "cpu"}) as loader:
        assert_one_each(warnings_of(lambda: list(loader)), "Cannot reach the private server's")


def test_server_options_that_the_variable_overrides(recipe, server, monkeypatch):
    monkeypatch.setenv("FEEDLINE_SERVER", server)
    messages = warnings_of(lambda: list(Loader(recipe, server_options={"cache": "1GB"})))
    assert_one_each(messages, "server_options (cache) are ignored, because FEEDLINE_SERVER")
