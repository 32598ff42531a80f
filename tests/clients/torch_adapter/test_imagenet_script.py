"""The ImageNet example, whose only Feedline line is an import, alone and under torchrun."""

import os
import re
import runpy
import subprocess
import sys
from functools import partial

import pytest
import torch

from support.images import write_learnable_folders
from support.shared import REPOSITORY

SCRIPT = REPOSITORY / "examples/train_imagenet.py"
FLAGS = ["--arch=shufflenet_v2_x0_5", "--epochs=2", "--batch-size=6", "--size=32", "--lr=0.01"]
EPOCH = re.compile(r"epoch \d: loss [\d.]+ on (\d+) images, \d+ of (\d+) right")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imagenet")
    write_learnable_folders(folder / "train", per_class=4)
    write_learnable_folders(folder / "val", per_class=3)
    return folder


def test_only_the_import_names_feedline():
    lines = [line for line in SCRIPT.read_text().splitlines() if "feedline" in line]
    assert lines == ["from feedline.torch import DataLoader"]


@pytest.mark.slow
def test_alone(folder, server, monkeypatch, capsys, request):
    # On a busy machine, PyTorch's threads spend seconds spinning.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    monkeypatch.setenv("FEEDLINE_SERVER", server)
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(folder), *FLAGS])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    output = capsys.readouterr()
    assert EPOCH.findall(output.out) == [("12", "9")] * 2
    assert (output.err.count("is read natively"), output.err.count("In Python")) == (2, 0)


@pytest.mark.slow
def test_under_torchrun(folder, server):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *launcher, "--nproc-per-node=2", SCRIPT, folder, *FLAGS],
        env={**os.environ, "FEEDLINE_SERVER": server, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert EPOCH.findall(done.stdout) == [("6", "9")] * 2
    assert done.stderr.count("is read natively") == 2
