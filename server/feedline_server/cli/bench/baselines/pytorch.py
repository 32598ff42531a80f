"""PyTorch's DataLoader with Pillow and torchvision's v2 transforms, at its best worker count."""

import sys
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

from feedline_loader.cores import available_cores
from feedline_server.cli.bench.rounds import RoundLength, TimedLoader, run_round
from feedline_server.cli.bench.workload import Workload

_PREFETCH_FACTOR = 2
_TRIAL_LENGTH = RoundLength(seconds=1.0)


class Baseline(TimedLoader):
    def __init__(self, workload: Workload) -> None:
        self._workload, self.threads = workload, workload.threads
        # Try more workers than Feedline has threads only if Feedline uses every core. Otherwise
        # the extra workers would give PyTorch more cores than Feedline.
        extras = (1, workload.threads) if workload.threads >= available_cores() else ()
        choices = sorted({workload.threads + extra for extra in (0, *extras)})
        self._start(max(choices, key=self._measure_rate) if extras else workload.threads)

    def next_batch(self) -> Any:
        return next(self._batches)[0]

    def close(self) -> None:
        del self._batches

    def make_loader(self, **options: Any) -> DataLoader[Any]:
        """One endless epoch, so that the cost of starting an epoch is never timed."""
        endless = range(sys.maxsize)
        shuffled = RandomSampler(range(self._workload.samples), num_samples=len(endless))
        sampler = shuffled if self._workload.is_training else endless
        return DataLoader(_ImageDataset(self._workload), sampler=sampler, **options)

    def _measure_rate(self, workers: int) -> float:
        self._start(workers)
        return run_round(self, _TRIAL_LENGTH, seconds_per_batch=0).images_per_second

    def _start(self, workers: int) -> None:
        self.burst_size, self.prefetched = workers, _PREFETCH_FACTOR * workers
        self.engine = f"cpu, {workers} workers"
        loader = self.make_loader(
            batch_size=self._workload.batch_size,
            num_workers=workers,
            prefetch_factor=_PREFETCH_FACTOR,
            multiprocessing_context="fork",
        )
        self._batches = iter(loader)


def transform_for(workload: Workload) -> Any:
    if workload.is_training:
        steps = [v2.RandomResizedCrop(workload.size), v2.RandomHorizontalFlip()]
    else:
        steps = [v2.Resize(workload.resize), v2.CenterCrop(workload.size)]
    steps.append(v2.PILToTensor())
    if workload.dtype != "uint8":
        steps.append(v2.ToDtype(torch.float32))
        steps.append(v2.Normalize(workload.mean, workload.std, inplace=True))
    if workload.dtype == "float16":
        steps.append(v2.ToDtype(torch.float16))
    return v2.Compose(steps)


class _ImageDataset(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, workload: Workload) -> None:
        self._files = workload.require_files("torch")
        self._transform = transform_for(workload)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        index %= len(self._files.paths)
        return self._transform(pil_loader(self._files.paths[index])), self._files.labels[index]
