"""The GPU's tests: `pytest -m gpu`. Most also run with DALI on the CPU in place of the GPU."""

from pathlib import Path

import numpy as np
import pytest

import compatibility
from compatibility.recipes import PRESETS, first_batch
from feedline import Loader, presets
from feedline_loader.engines.check.jpegs import FORMS
from feedline_server.cli.doctor.acceptance import Effort, run_acceptance
from support.batches import levels
from support.images import picture, write_class_folders
from support.servers import Server

RELEASE = Path(compatibility.__path__[0]) / "231d092"
with np.load(RELEASE / "batches-dali.npz") as file:
    STORED = dict(file)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(None, id="cpu", marks=pytest.mark.slow),
        pytest.param(0, id="gpu", marks=pytest.mark.gpu),
    ],
)
def gpu(request):
    return request.param


@pytest.fixture(scope="module")
def dali_server(gpu):
    engine = ("--engine", "dali") if gpu is None else ("--device", "gpu")
    with Server(RELEASE, "--root", "/", *engine) as running:
        yield running.address


@pytest.fixture
def repeatable_server(gpu, dali_server):
    """Which of a GPU's two decoders gets an image can change between runs, so this has only one."""
    if gpu is None:
        yield dali_server
        return
    with Server("/", "--device", "gpu", "--hw-decoder-load", 0) as running:
        yield running.address


@pytest.fixture(scope="module")
def report(gpu):
    """The findings of `feedline doctor --gpu`, by topic."""
    effort = Effort(batch_size=2, rounds=1, seconds_per_round=0) if gpu is None else Effort()
    findings = run_acceptance(gpu, lambda *progress: None, effort)
    print(*findings, sep="\n")
    return {finding.topic: finding for finding in findings}


def test_the_start_up_check_keeps_every_optimization(report):
    assert report["Start-up check"].status == "ok"


@pytest.mark.parametrize("form", [*FORMS, "mixed"])
def test_each_form_of_jpeg_gets_the_right_decoder_and_the_cpus_pixels(report, gpu, form):
    finding = report[f"JPEG, {form}"]
    assert finding.status == "ok"
    if gpu is None:
        assert "nvjpeg" not in finding.detail
    if form == "4:2:0":
        assert ("64 by libjpeg_turbo_decoder" if gpu is None else "by nvjpeg") in finding.detail


@pytest.mark.parametrize("topic", ["Training batch", "Damaged images", "Memory"])
def test_a_server_passes(report, topic):
    assert report[topic].status == "ok"


def test_an_image_is_the_same_in_different_batches(report, gpu):
    # A note means that it is the same except for rounding, which only a GPU is allowed.
    assert report["Batch size"].status in (("ok",) if gpu is None else ("ok", "note"))


def test_throughput_is_above_the_floor(report, gpu):
    assert "% of plain DALI's" in report["Speed"].detail
    assert ("dali-cpu" if gpu is None else "dali-gpu:0") in report["Speed"].detail
    # The CPU's run is too short for its speed to mean anything.
    assert gpu is None or report["Speed"].status != "problem"


@pytest.mark.parametrize("preset", [presets.imagenet_train, presets.imagenet_eval])
def test_every_orientation_agrees_with_the_cpu_engine(tmp_path, server, dali_server, preset):
    for orientation, path in enumerate(write_class_folders(tmp_path)[:8], 1):
        image = picture(orientation)
        exif = image.getexif()
        exif[0x0112] = orientation
        image.save(path, exif=exif)
    recipe = preset(tmp_path, batch_size=24)
    (expected,), (actual,) = Loader(recipe, server), Loader(recipe, dali_server)
    assert actual.names == expected.names
    assert (
        np.abs(levels(actual["image"]) - levels(expected["image"])).mean(axis=(1, 2, 3)).max() < 1
    )


@pytest.mark.parametrize("name", [name for name in PRESETS if f"{name}:.ids" in STORED])
def test_every_preset_agrees_with_the_stored_batch_of_the_cpu(dali_server, name):
    for field, actual in first_batch(PRESETS[name], dali_server).items():
        expected = STORED[f"{name}:{field}"]
        if expected.ndim == 4:
            # Images: two levels of 255 on average, measured on the range of the stored values.
            assert np.abs(1.0 * actual - expected).mean() < 2 / 255 * np.ptp(expected), field
        elif expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, atol=1e-5, err_msg=field)
        else:
            np.testing.assert_array_equal(actual, expected, err_msg=field)


def test_uploaded_batches_equal_those_on_the_host(photos, gpu, repeatable_server):
    torch = pytest.importorskip("torch")
    if gpu is not None and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch cannot use the GPU")
    import feedline.torch

    device = "cpu" if gpu is None else "cuda"
    recipe = presets.imagenet_train(photos, batch_size=4)
    uploaded = list(feedline.torch.Loader(recipe, repeatable_server, device=device, repeat=5))
    plain = Loader(recipe, repeatable_server, repeat=5)
    for on_device, on_host in zip(uploaded, plain, strict=True):
        assert on_device["image"].device.type == device
        assert np.array_equal(on_device["image"].cpu(), on_host["image"])
