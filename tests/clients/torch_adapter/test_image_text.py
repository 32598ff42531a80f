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

# Runs the example with a log for each rank. Rank 1 of 2 gets SIGKILL as it logs a step.
RANK = """
import os, signal, sys
import train_image_text

rank = f"{os.environ['WORLD_SIZE']}-{os.environ['RANK']}"

class Log:
    file = open(f"{rank}.log", "w")
    flush = file.flush

    def write(self, text):
        if rank == "2-1" and f'"step": {os.environ["KILL_AT"]},' in text:
            os.kill(os.getpid(), signal.SIGKILL)
        self.file.write(text)

sys.stdout = Log()
train_image_text.main()
"""

# Runs torchrun twice. It and the ranks are forked from this process, which imports only once.
JOBS = """
import multiprocessing, sys
import torch._dynamo, torch.distributed.run, train_image_text

for ranks in (2, 3):
    arguments = [f"--nproc-per-node={ranks}", *sys.argv[1:]]
    job = multiprocessing.get_context("fork").Process(
        target=torch.distributed.run.main, args=[arguments]
    )
    job.start()
    job.join()
sys.exit(job.exitcode)
"""


def caption_of(number):
    return f"A {list(COLOURS)[number % 4]} picture, number {number}"


def run_jobs(folder, server):
    launcher = ["-c", JOBS, "--standalone", "--local-addr=127.0.0.1"]
    launcher += ["--start-method=fork", "--monitor-interval=0.1", "--run-path"]
    flags = [f"--server={server}", f"--epochs={EPOCHS}", "--batch-size=6", "--size=16", "--trace"]
    flags += [f"--save-every={SAVED_AT}", "--shuffle-window=32", folder / "train-{0..3}.tar"]
    variables = {"PYTHONPATH": str(REPOSITORY / "examples"), "KILL_AT": str(KILLED_AT)}
    return subprocess.run(
        [sys.executable, *launcher, "rank.py", *flags],
        cwd=folder,
        env=os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )


def logged_steps(folder, pattern):
    logs = "".join(path.read_text() for path in folder.glob(pattern))
    return [json.loads(line) for line in logs.splitlines() if line.startswith("{")]


@pytest.mark.slow
def test_each_sample_is_trained_on_once_across_a_kill_and_a_change_of_world_size(tmp_path, server):
    (tmp_path / "rank.py").write_text(RANK)
    with webdataset.ShardWriter(str(tmp_path / "train-%d.tar"), maxcount=30, verbose=0) as writer:
        for number in range(SAMPLES):
            image = Image.new("RGB", (24, 20), list(COLOURS.values())[number % 4])
            writer.write({"__key__": f"{number:04}", "jpg": image, "txt": caption_of(number)})

    result = run_jobs(tmp_path, server)
    assert result.returncode == 0, result.stderr
    before, after = logged_steps(tmp_path, "2-*.log"), logged_steps(tmp_path, "3-*.log")
    # Not torchrun's report of the kill, because it may name only the rank that lost its peer.
    assert logged_steps(tmp_path, "2-1.log")[-1]["step"] == KILLED_AT - 1, result.stderr
    assert SAVED_AT < max(step["step"] for step in before) <= KILLED_AT

    # The steps after the last checkpoint were lost, along with what the model learned from them.
    steps = [step for step in before if step["step"] <= SAVED_AT] + after
    assert min(step["step"] for step in after) == SAVED_AT + 1
    epochs = [[step for step in steps if step["epoch"] == epoch] for epoch in range(EPOCHS)]
    for epoch in epochs:
        captions = [caption for step in epoch for caption in step["captions"]]
        assert sorted(captions) == sorted(map(caption_of, range(SAMPLES)))
    first, *_, last = (np.mean([step["loss"] for step in epoch]) for epoch in epochs)
    assert last < 0.8 * first
