"""PyTorch's DataLoader over Pillow and torchvision's v2 transforms, with tuned workers."""

import sys
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

from feedline_loader.cores import available_cores
from feedline_server.cli.bench.contestant import Contestant
from feedline_server.cli.bench.rounds import Length, run_round
from feedline_server.cli.bench.work import Work

_BATCHES_AHEAD_A_WORKER = 2
_TRIAL = Length(seconds=1.0)


class Peer(Contestant):
    def __init__(self, work: Work) -> None:
        self._photos = _Photos(work)
        self._work = work
        # With fewer threads than cores, more workers would also take more cores.
        spare = (1, work.threads) if work.threads >= available_cores() else ()
        choices = sorted({work.threads + extra for extra in (0, *spare)})
        self._start(max(choices, key=self._try) if len(choices) > 1 else work.threads)

    def next_batch(self) -> Any:
        return next(self._batches)[0]

    def facts(self) -> dict[str, Any]:
        return {"engine": f"cpu, {self.stride} workers", "threads": self._work.threads}

    def close(self) -> None:
        del self._batches

    def _try(self, workers: int) -> float:
        self._start(workers)
        return run_round(self, _TRIAL, pace=0).images_per_second

    def _start(self, workers: int) -> None:
        self.stride, self.ahead = workers, _BATCHES_AHEAD_A_WORKER * workers
        # One endless epoch, so that it never pays for an epoch's start.
        endless = range(sys.maxsize)
        shuffled = RandomSampler(range(self._work.samples), num_samples=len(endless))
        loader = DataLoader(
            self._photos,
            self._work.batch_size,
            sampler=shuffled if self._work.is_training else endless,
            num_workers=workers,
            prefetch_factor=_BATCHES_AHEAD_A_WORKER,
            multiprocessing_context="fork",
        )
        self._batches = iter(loader)


class _Photos(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, work: Work) -> None:
        self._files = work.files_for("torch")
        if work.is_training:
            steps = [v2.RandomResizedCrop(work.size), v2.RandomHorizontalFlip()]
        else:
            steps = [v2.Resize(work.resize), v2.CenterCrop(work.size)]
        steps.append(v2.PILToTensor())
        if work.dtype != "uint8":
            steps += [v2.ToDtype(torch.float32), v2.Normalize(work.mean, work.std, inplace=True)]
        if work.dtype == "float16":
            steps.append(v2.ToDtype(torch.float16))
        self._transform = v2.Compose(steps)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        index %= len(self._files.paths)
        return self._transform(pil_loader(self._files.paths[index])), self._files.labels[index]
