import sys

import pytest

from feedline_loader.engines import select
from feedline_protocol.errors import ServerError
from support.fake_gpu import install_fake_gpu


@pytest.mark.parametrize(
    ("has_device", "visible", "warns"), [(True, "0", True), (True, "", False), (False, "0", False)]
)
def test_a_gpu_without_a_working_driver_is_warned_of(
    tmp_path, monkeypatch, caplog, has_device, visible, warns
):
    def no_driver():
        raise ServerError("no NVIDIA driver")

    monkeypatch.setattr(select, "count_gpus", no_driver)
    monkeypatch.setattr(select, "_GPU_DEVICES", str(tmp_path / "nvidia[0-9]*"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (tmp_path / ("nvidia0" if has_device else "nvidiactl")).touch()
    engine, _ = select.choose_engine("auto", "auto", 1)
    assert engine.name.startswith("tuned")
    assert ("this machine has a GPU: no NVIDIA driver" in caplog.text) == warns


@pytest.mark.parametrize(
    ("device", "engine", "words"),
    [("gpu", "auto", "C extensions"), ("cpu", "dali", "C extensions"), ("cpu", "auto", "C kernel")],
)
def test_an_install_without_a_compiler_is_one_warning(monkeypatch, caplog, device, engine, words):
    install_fake_gpu(monkeypatch)
    monkeypatch.setattr(select, "count_gpus", lambda: 1)
    monkeypatch.setattr(select, "_check_dali_runs", lambda config: None)
    select.choose_engine(device, engine, 1)
    assert not caplog.messages
    for name in ("engines.cpu._kernel", "images._headers", "storage._read"):
        monkeypatch.setitem(sys.modules, f"feedline_loader.{name}", None)
    select.choose_engine(device, engine, 1)
    (message,) = caplog.messages
    assert words in message
