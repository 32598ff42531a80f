"""Runs the training loop of docs/slurm.md under torchrun, and logs what each rank is given.

Usage: slurm_trainer.py FOLDER {finish,pause,fail}. FOLDER holds the loop as `loop.py`.
"""

import os
import runpy
import sys
import time
import zlib
from pathlib import Path

import torch
from torch import distributed

from feedline import Loader, presets

PAUSE_STEP = 8

folder, mode = Path(sys.argv[1]), sys.argv[2]
loop = runpy.run_path(folder / "loop.py")
distributed.init_process_group("gloo")
rank = distributed.get_rank()
recipe = presets.imagenet_train(".", batch_size=2, size=16)
model = torch.nn.BatchNorm2d(3)


def train_step(batch):
    model(batch["image"])
    step = int(model.num_batches_tracked)
    with (folder / f"samples-{rank}").open("a") as log:
        print(step, batch.ids.tolist(), zlib.crc32(batch["image"].numpy().tobytes()), file=log)
    if step == PAUSE_STEP and mode == "fail" and rank == 1:
        sys.exit(7)
    if step == PAUSE_STEP and mode == "pause":
        (folder / f"paused-{rank}").touch()
        while not loop["received"]:
            time.sleep(0.1)
        # Give a server that got the signal time to stop, and then read a whole epoch from it.
        time.sleep(2)
        with Loader(recipe, rank=0, world_size=1, timeout=10) as loader:
            count = sum(len(batch.ids) for batch in loader)
        (folder / f"signal-{rank}").write_text(f"{loop['received'][0]} {count}")


assert "FEEDLINE_SERVER" in os.environ
loop["train"](recipe, model, train_step, 3, folder / "checkpoint")
distributed.destroy_process_group()
