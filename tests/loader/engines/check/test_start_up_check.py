"""The start-up check, with the CPU's DALI engine in place of a GPU's."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import psutil
import pytest
import simplejpeg

from feedline_loader.engines.check import fallbacks, trial
from feedline_loader.engines.check.decoder_log import count_decoders, share_on_cpu
from feedline_loader.engines.check.fallbacks import check_config
from feedline_loader.engines.check.jpegs import FORMS, make_jpeg
from feedline_loader.engines.check.pixels import Difference
from feedline_loader.engines.dali.pipelines import DeviceConfig
from feedline_loader.images.splicing import scan, splice
from feedline_protocol.errors import ServerError
from support import fake_faults
from support.fake_gpu import OUT_OF_MEMORY, install_fake_gpu

ALL_ON = DeviceConfig(threads=1)
ALL_OFF = replace(ALL_ON, decodes_crops=False, splices=False, registers_slots=False)


def test_an_optimization_that_crashes_is_dropped_and_the_next_is_kept(monkeypatch, tmp_path):
    fake_faults.inject(monkeypatch, tmp_path, "crash", "decodes_crops")
    config, (warning,) = check_config(replace(ALL_OFF, decodes_crops=True, splices=True))
    assert config == replace(ALL_OFF, splices=True)
    assert re.match(r"Crop-only decoding is off.*crashed \(Segmentation fault\)", warning)


@pytest.mark.parametrize(
    ("switch", "fault", "words"),
    [
        ("splices", "wrong pixels", "Spliced input is off.*pixels differ from the CPU's by"),
        ("registers_slots", "exception", "Registered shared memory is off.*nvImageCodec failure"),
    ],
)
def test_an_optimization_that_fails_is_dropped(monkeypatch, tmp_path, switch, fault, words):
    fake_faults.inject(monkeypatch, tmp_path, fault, switch)
    config, (warning,) = check_config(replace(ALL_OFF, **{switch: True}))
    assert config == ALL_OFF
    assert re.match(words, warning)


def test_an_optimization_that_hangs_is_dropped_and_its_process_ends(monkeypatch, tmp_path):
    def run_trial(config, batches):
        # Only the trial that hangs gets a short limit, so that a busy machine fails no other.
        monkeypatch.setattr(trial, "TIME_LIMIT_SECONDS", 1.5 if config.decodes_crops else 60)
        return trial.run_trial(config, batches)

    fake_faults.inject(monkeypatch, tmp_path, "hang", "decodes_crops")
    monkeypatch.setattr(fallbacks, "run_trial", run_trial)
    children = set(psutil.Process().children())
    config, (warning,) = check_config(replace(ALL_OFF, decodes_crops=True))
    assert config == ALL_OFF
    assert "did not finish within 1.5 seconds" in warning
    assert set(psutil.Process().children()) <= children


def test_a_slow_first_trial_costs_no_optimization(monkeypatch):
    limits = [0.001]

    def run_trial(config, batches):
        monkeypatch.setattr(trial, "TIME_LIMIT_SECONDS", limits.pop() if limits else 60)
        return trial.run_trial(config, batches)

    monkeypatch.setattr(fallbacks, "run_trial", run_trial)
    config = replace(ALL_OFF, splices=True)
    assert check_config(config) == (config, [])


def test_wrong_pixels_get_no_second_try(monkeypatch):
    differences = [Difference(50, 50)]

    def fake_trial(config, batches):
        return [trial.TrialResult(differences.pop() if differences else Difference(), Counter())]

    monkeypatch.setattr(fallbacks, "run_trial", fake_trial)
    assert check_config(replace(ALL_OFF, splices=True))[0] == ALL_OFF


def test_a_trial_on_a_fake_gpu_goes_through_a_registered_slot(monkeypatch):
    driver = install_fake_gpu(monkeypatch)
    (difference,) = trial._compare_batches(replace(ALL_ON, gpu=0), [list(FORMS)])
    assert difference.is_small
    assert [is_registered for _, _, is_registered in driver.copies] == [True, True]


def test_a_trial_fails_if_the_driver_refuses_to_register_the_slot(monkeypatch):
    install_fake_gpu(monkeypatch).failures["cuMemHostRegister_v2"] = OUT_OF_MEMORY
    with pytest.raises(ServerError, match="cuMemHostRegister_v2 failed"):
        trial._compare_batches(replace(ALL_ON, gpu=0), [["grey"]])


def test_an_optimization_that_moves_decoding_to_the_cpu_is_dropped(monkeypatch):
    def fake_trial(config, batches):
        on_cpu = 48 if config.decodes_crops else 8
        decoders = Counter(libjpeg_turbo_decoder=on_cpu, nvjpeg_cuda_decoder=64 - on_cpu)
        return [trial.TrialResult(Difference(), decoders)]

    monkeypatch.setattr(fallbacks, "run_trial", fake_trial)
    config, (warning,) = check_config(replace(ALL_ON, gpu=0))
    assert config == replace(ALL_ON, gpu=0, decodes_crops=False)
    assert "left most of the images to the CPU" in warning


def test_images_that_the_log_does_not_name_count_for_a_hardware_decoder_if_there_is_one():
    fake_log = """
    next
    [nvimgcodec] create nvjpeg_hw_decoder load_hint 0.65
    [nvimgcodec] ImageGenericDecoder::decode num_samples=5
    [nvimgcodec] decode num_samples=5
    [nvimgcodec] [nvimgcodec] 0: nvjpeg_cuda_decoder process #11: nvjpeg_cuda_decoder process #4
    next
    [nvimgcodec] decode num_samples=1
    [nvimgcodec] 0: libjpeg_turbo_decoder decode #0
    """
    assert count_decoders(fake_log, "next") == [
        {"nvjpeg_hw_decoder": 3, "nvjpeg_cuda_decoder": 2},
        {"libjpeg_turbo_decoder": 1},
    ]
    assert count_decoders(fake_log.replace("create", ""), "next")[0] == {"nvjpeg_cuda_decoder": 2}


@pytest.mark.parametrize("start", ["", "create nvjpeg_hw_decoder"])
def test_an_image_that_nvjpeg_fails_on_counts_only_for_the_cpu(start):
    fake_log = (
        f"{start} next decode num_samples=4\n"
        + "0: nvjpeg_cuda_decoder process #0\n" * 4
        + "0: libjpeg_turbo_decoder process #0\n" * 3
    )
    (decoders,) = count_decoders(fake_log, "next")
    assert decoders == {"nvjpeg_cuda_decoder": 1, "libjpeg_turbo_decoder": 3}
    assert share_on_cpu(decoders) == 0.75


def test_a_coarser_decoder_passes_and_one_wrong_block_or_a_nan_does_not():
    file = make_jpeg("4:2:0", seed=0)
    exact = simplejpeg.decode_jpeg(file)[None]
    coarse = simplejpeg.decode_jpeg(file, fastdct=True, fastupsample=True)[None]
    assert Difference.between(coarse, exact).image > 0
    assert Difference.between(coarse, exact).is_small
    for wrong in (exact[:, 24:32, 16:24], np.nan):
        flawed = exact.astype(np.float32)
        flawed[:, 16:24, 16:24] = wrong
        assert not Difference.between(flawed, exact).is_small


@pytest.mark.parametrize("form", ["4:2:0", "4:2:2", "4:4:4", "grey"])
def test_the_built_in_jpegs_are_ones_that_get_spliced(form):
    files = [make_jpeg(form, seed=0)]
    size = np.array([simplejpeg.decode_jpeg_header(files[0])[:2]])
    spliced = splice(files, scan(files).entry_points, size, np.array([[50, 50, 146, 146]]), True)
    assert len(spliced.files[0]) < len(files[0])
