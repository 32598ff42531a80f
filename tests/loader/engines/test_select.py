import sys
from dataclasses import replace

import pytest

from feedline import FeedlineWarning, Loader, presets
from feedline_loader.engines import select
from feedline_protocol.errors import ServerError


@pytest.fixture
def fake_gpu(monkeypatch):
    """The driver reports one GPU, and the check hands back the CPU in its place, with a warning."""

    def check_config(config):
        return replace(config, gpu=None, splices=False), ["Spliced input is off"]

    monkeypatch.setattr(select, "count_gpus", lambda: 1)
    monkeypatch.setattr(select, "check_config", check_config)


@pytest.mark.parametrize(
    ("has_device", "visible", "warns"), [(True, "0", True), (True, "", False), (False, "0", False)]
)
def test_a_gpu_without_a_working_driver_is_warned_of(
    tmp_path, monkeypatch, has_device, visible, warns
):
    def no_driver():
        raise ServerError("no NVIDIA driver")

    monkeypatch.setattr(select, "count_gpus", no_driver)
    monkeypatch.setattr(select, "_GPU_DEVICES", str(tmp_path / "nvidia[0-9]*"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (tmp_path / ("nvidia0" if has_device else "nvidiactl")).touch()
    engine, _ = select.choose_engine("auto", "auto", 1)
    assert engine.name.startswith("tuned")
    expected = "Running on the CPU, though this machine has a GPU: no NVIDIA driver"
    assert engine.warnings == (expected,) * warns


def test_the_engine_gets_the_settings_that_passed_and_names_what_it_lacks(fake_gpu):
    engine, _ = select.choose_engine("gpu", "tuned", 1, hw_decoder_load=0.5, cache=1 << 20)
    assert (engine.config.splices, engine.config.hw_decoder_load) == (False, 0.5)
    assert [warning.split(",")[0] for warning in engine.warnings] == [
        "Spliced input is off",
        "--engine tuned is ignored",
        "--cache is ignored",
    ]


def test_a_gpu_on_which_nothing_works_is_an_error_if_it_was_asked_for(monkeypatch):
    # The real check runs, in subprocesses that see no GPU.
    monkeypatch.setattr(select, "count_gpus", lambda: 1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ServerError, match=r"cannot be used: the start-up check failed.*device cpu"):
        select.choose_engine("gpu", "auto", 1)


@pytest.mark.parametrize(
    ("device", "engine", "words"),
    [("gpu", "auto", "C extensions"), ("cpu", "dali", "C extensions"), ("cpu", "auto", "C kernel")],
)
def test_an_install_without_a_compiler_is_one_warning(monkeypatch, fake_gpu, device, engine, words):
    before = select.choose_engine(device, engine, 1)[0].warnings
    for name in ("engines.cpu._kernel", "images._headers", "storage._read"):
        monkeypatch.setitem(sys.modules, f"feedline_loader.{name}", None)
    (added,) = set(select.choose_engine(device, engine, 1)[0].warnings) - set(before)
    assert words in added


@pytest.mark.filterwarnings("error::feedline.FeedlineWarning")
def test_only_an_engine_that_ignores_reduced_decode_warns_of_it(photos, server, graph_server):
    recipe = presets.imagenet_eval(photos, batch_size=8, reduced_decode=True)
    assert len(Loader(recipe, server)) == 3
    with pytest.warns(FeedlineWarning, match="reduced_decode is ignored, because the dali-cpu"):
        assert len(Loader(recipe, graph_server)) == 3
