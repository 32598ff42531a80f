import itertools
import json
import subprocess
import sys
from collections import Counter

import pytest

from feedline import Field, Recipe, presets, sources
from feedline_loader.engines import select
from feedline_loader.engines.check.jpegs import make_jpeg
from feedline_loader.engines.check.pixels import Difference
from feedline_loader.engines.check.trial import TrialResult
from feedline_loader.images.prepare import prepare
from feedline_loader.images.splicing import scan
from feedline_server.cli.doctor import acceptance, command, installation, serving
from feedline_server.cli.doctor.finding import Finding
from feedline_server.cli.doctor.speed import judge_speed
from support.fake_gpu import install_fake_gpu

# An entry of None is Python's own way to make a package absent.
WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
from feedline_server.__main__ import main
main()
"""


def run_without(packages, *arguments):
    command = [sys.executable, "-c", WITHOUT, packages, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def by_topic(report):
    return {finding["topic"]: finding for finding in report["findings"]}


def test_it_names_the_engine_and_why(feedline):
    report = feedline("doctor", "--device", "cpu", "--json")
    assert report["ok"]
    assert by_topic(report)["Engine"]["detail"].endswith("since the CPU was asked for")
    assert by_topic(report)["Shared memory"]["status"] == "ok"
    assert by_topic(report)["C extensions"]["status"] == "ok"


def test_a_device_that_is_not_there_is_a_problem(feedline):
    assert "--device gpu:99 cannot be used" in feedline("doctor", "--device", "gpu:99", status=1)


def test_it_starts_an_engine_for_each_gpu_of_a_list(monkeypatch):
    install_fake_gpu(monkeypatch, gpus=2)
    monkeypatch.setattr(select, "check_config", lambda config: (config, [f"of GPU {config.gpu}"]))
    name, _, warnings = installation._start_engine("gpu:all")
    assert (name, warnings) == ("dali-gpu:0+dali-gpu:1", ("of GPU 0", "of GPU 1"))


def test_without_the_server_extra_it_says_what_to_install():
    absent = "nvidia simplejpeg crc32c platformdirs google xxhash"
    result = run_without(absent, "doctor", "--json")
    findings = by_topic(json.loads(result.stdout))
    assert result.returncode == 1
    assert 'pip install ".[server' in findings["DALI"]["cure"]
    assert "simplejpeg" in findings["Libraries"]["detail"]


def test_a_client_only_install_says_which_extra_its_command_needs():
    result = run_without("nvidia PIL typer", "serve")
    assert result.returncode == 2
    assert 'pip install ".[server]"' in result.stderr


def test_check_needs_no_dali(photos):
    assert "0 bad of 24 samples" in run_without("nvidia", "check", photos).stdout


@pytest.mark.slow
def test_it_checks_the_cache_folder_that_a_server_would_use(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for folder, status in [(tmp_path / "cache", "ok"), (tmp_path / "file" / "cache", "note")]:
        monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(folder))
        cache = by_topic(json.loads(run_without("nvidia", "doctor", "--json").stdout))["Cache"]
        assert (cache["status"], str(folder) in cache["detail"]) == (status, True)


def test_the_acceptance_run_fails_without_a_card(feedline, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = feedline("doctor", "--gpu", "--json", status=1)
    assert not report["ok"]
    assert "--device gpu:0 cannot be used" in by_topic(report)["Engine"]["detail"]
    assert "tests one GPU" in feedline("doctor", "--gpu", "--device", "cpu", status=2)


@pytest.mark.parametrize(
    ("status", "code", "verdict"), [("note", 0, "The GPU passed."), ("problem", 1, "did not pass")]
)
def test_the_acceptance_runs_findings_decide_the_exit_code(
    feedline, monkeypatch, status, code, verdict
):
    def fake_run(gpu, show_progress):
        return [Finding("Speed", status, f"measured on GPU {gpu}")]

    monkeypatch.setattr(command, "check_installation", lambda device: [])
    monkeypatch.setattr(acceptance, "run_acceptance", fake_run)
    output = feedline("doctor", "--gpu", "--device", "gpu:3", status=code)
    assert "measured on GPU 3" in output
    assert verdict in output


@pytest.mark.parametrize(
    ("form", "decoders", "levels", "status"),
    [
        ("4:2:0", {"nvjpeg_hw_decoder": 40, "nvjpeg_cuda_decoder": 24}, 1, "ok"),
        ("4:2:0", {"nvjpeg_hw_decoder": 63, "libjpeg_turbo_decoder": 1}, 0, "problem"),
        ("4:2:0", {}, 0, "problem"),
        ("4:2:0", {"nvjpeg_cuda_decoder": 64}, 3, "problem"),
        ("CMYK", {"opencv_pnm_decoder": 64}, 0, "ok"),
    ],
)
def test_a_jpeg_must_be_decoded_on_the_gpu_and_correctly(form, decoders, levels, status):
    result = TrialResult(Difference(levels, levels), Counter(decoders))
    assert acceptance.judge_form(form, result, on_gpu=True).status == status


@pytest.mark.parametrize(("rate", "status"), [(49, "problem"), (50, "note"), (95, "ok")])
def test_speed_has_a_floor_and_a_target(rate, status):
    assert judge_speed(rate, 100, "").status == status


def test_memory_is_a_problem_if_it_is_large_or_keeps_growing(photos, server, monkeypatch):
    install_fake_gpu(monkeypatch)
    steady = serving._gpu_memory_meter(0)
    # The meters are read once per pass.
    growing = itertools.count(0, 64 << 20).__next__
    one_step = itertools.chain([0], itertools.repeat(64 << 20)).__next__
    recipe = presets.imagenet_eval(photos, batch_size=24, size=8, resize=8)
    meters = (steady, one_step, growing, lambda: 5 << 30)
    findings = [serving._check_memory(recipe, server, meter) for meter in meters]
    assert [finding.status for finding in findings] == ["ok", "ok", "problem", "problem"]
    assert findings[0].detail.startswith("1 GiB on the device")


def test_a_check_that_fails_in_its_subprocess_is_a_problem():
    (finding,) = acceptance._check_in_child("Speed", judge_speed, [1, 0, ""])
    assert (finding.status, finding.detail.split(":")[0]) == ("problem", "ZeroDivisionError")


def test_the_damaged_progressive_image_gets_as_far_as_the_decoder():
    files = [serving._with_invalid_table(make_jpeg("progressive", 0))]
    assert not prepare(files, channels=3, exif=True, max_pixels=10**6).errors
    assert not scan(files).errors()


@pytest.mark.parametrize(("library", "status"), [("libc.so.6", "ok"), ("libabsent.so.1", "note")])
def test_with_a_driver_it_checks_that_the_video_library_loads(monkeypatch, library, status):
    monkeypatch.setattr(installation, "_VIDEO_LIBRARY", library)
    (finding,) = (f for f in installation._check_gpu((13, 0)) if f.topic == "Video library")
    assert finding.status == status
    assert status == "ok" or "NVIDIA_DRIVER_CAPABILITIES=compute,utility,video" in finding.fix


@pytest.mark.parametrize(
    ("mebibytes", "status"),
    [
        ([900, 900], "ok"),
        ([900, 964, 964], "ok"),
        ([900, 964, 1028, 1092], "problem"),
        ([5000, 5000], "problem"),
    ],
)
def test_one_late_step_of_a_memory_pool_passes_and_a_leak_does_not(
    photos, server, mebibytes, status
):
    labels = Recipe(sources.Folder(photos), [Field("label")], batch_size=24)
    fake_meter = (size << 20 for size in mebibytes).__next__
    assert serving._check_memory(labels, server, fake_meter).status == status
