"""The image-text example, killed on two ranks and resumed on three."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import webdataset
from PIL import Image

from support.shared import REPOSITORY

SAMPLES, EPOCHS, SAVED_AT, KILLED_AT = 101, 4, 4, 6
COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220), "grey": (99,) * 3}

# Runs the example with a log for each rank. If asked, rank 1 gets SIGKILL as it logs a step.
RANK = """
import os, signal, sys
import train_image_text

rank = os.environ["RANK"]

class Log:
    file = open(f"{os.environ['WORLD_SIZE']}-{rank}.log", "w")
    flush = file.flush

    def write(self, text):
        if rank == "1" and f'"step": {os.environ["KILL_AT"]},' in text:
            os.kill(os.getpid(), signal.SIGKILL)
        self.file.write(text)

sys.stdout = Log()
train_image_text.main()
"""


# torchrun forks the ranks from this process, which spares each rank seconds of imports.
TORCHRUN = "import torch._dynamo, torch.distributed.run as run, train_image_text; run.main()"


def caption_of(number):
    return f"A {list(COLOURS)[number % 4]} picture, number {number}"


def torchrun(folder, server, ranks, kill_at=None):
    """The launcher's result, and the steps that all the ranks logged."""
    launcher = ["-c", TORCHRUN, "--standalone", "--local-addr=127.0.0.1"]
    launcher += ["--start-method=fork", "--monitor-interval=0.1", "--run-path"]
    flags = [f"--server={server}", f"--epochs={EPOCHS}", "--batch-size=6", "--size=16", "--trace"]
    flags += [f"--save-every={SAVED_AT}", "--shuffle-window=32", folder / "train-{0..3}.tar"]
    variables = {"PYTHONPATH": str(REPOSITORY / "examples"), "KILL_AT": str(kill_at)}
    result = subprocess.run(
        [sys.executable, *launcher, f"--nproc-per-node={ranks}", "rank.py", *flags],
        cwd=folder,
        env=os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    logs = "".join(path.read_text() for path in folder.glob(f"{ranks}-*.log"))
    return result, [json.loads(line) for line in logs.splitlines() if line.startswith("{")]


@pytest.mark.slow
def test_each_sample_is_trained_on_once_across_a_kill_and_a_change_of_world_size(tmp_path, server):
    (tmp_path / "rank.py").write_text(RANK)
    with webdataset.ShardWriter(str(tmp_path / "train-%d.tar"), maxcount=30, verbose=0) as writer:
        for number in range(SAMPLES):
            image = Image.new("RGB", (24, 20), list(COLOURS.values())[number % 4])
            writer.write({"__key__": f"{number:04}", "jpg": image, "txt": caption_of(number)})

    killed, before = torchrun(tmp_path, server, 2, KILLED_AT)
    assert "SIGKILL" in killed.stderr, killed.stderr
    assert SAVED_AT < max(step["step"] for step in before) <= KILLED_AT
    resumed, after = torchrun(tmp_path, server, 3)
    assert resumed.returncode == 0, resumed.stderr

    # The steps after the last checkpoint were lost, along with what the model learned from them.
    steps = [step for step in before if step["step"] <= SAVED_AT] + after
    assert min(step["step"] for step in after) == SAVED_AT + 1
    epochs = [[step for step in steps if step["epoch"] == epoch] for epoch in range(EPOCHS)]
    for epoch in epochs:
        captions = [caption for step in epoch for caption in step["captions"]]
        assert sorted(captions) == sorted(map(caption_of, range(SAMPLES)))
    first, *_, last = (np.mean([step["loss"] for step in epoch]) for epoch in epochs)
    assert last < 0.8 * first
