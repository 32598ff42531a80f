"""`feedline.torch.DataLoader`'s samples/s, as a ratio to PyTorch's at its best worker count.

Usage: python benchmarks/dataloader.py PHOTOS. The exit status is 1 if a target is missed.

Both loaders get the same data set object, and are timed over whole epochs after a first one.
PyTorch's workers are persistent, so their start is not timed.
"""

import argparse
import os
import random
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import exit_with, scratch_folder
from photo_sets import find_jpegs, write_copies
from PIL import Image
from torch.utils import data
from torchvision import transforms
from torchvision.datasets import ImageFolder

from feedline.torch import DataLoader

BATCH_SIZE = 64
SETTLE_SECONDS = 1.0
NORMALIZE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def image_folder(folder: Path) -> Any:
    crop, flip = transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()
    return ImageFolder(folder, transforms.Compose([crop, flip, transforms.ToTensor(), NORMALIZE]))


class Segmentation:
    """Decodes in Python, and returns a large image, a mask and a few small values."""

    def __init__(self, folder: Path) -> None:
        self.paths = sorted(folder.glob("*/*"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = Image.open(self.paths[index]).convert("RGB").resize((256, 256))
        left, top = random.randrange(33), random.randrange(33)
        pixels = np.array(image.crop((left, top, left + 224, top + 224)))
        return {
            "image": NORMALIZE(torch.from_numpy(pixels).permute(2, 0, 1) / 255),
            "mask": pixels[..., 0] // 64,
            "meta": {"name": self.paths[index].name, "corner": (left, top)},
        }


class InMemory:
    """Like CIFAR: small arrays in memory, where the cost of moving each sample shows."""

    def __init__(self, folder: Path) -> None:
        count = 10 * len(list(folder.glob("*/*")))
        self.images = np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8)
        crop, flip = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
        self.transform = transforms.Compose([crop, flip, transforms.ToTensor(), NORMALIZE])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), index % 10


CASES: dict[str, tuple[Callable[[Path], Any], float]] = {
    "image-folder": (image_folder, 3.0),
    "segmentation": (Segmentation, 0.95),
    "in-memory": (InMemory, 0.95),
}
"""For each case, its data set and the lowest ratio that passes."""


def time_epoch(loader: Any) -> float:
    """Samples per second."""
    # Feedline prefetches into the next epoch. Let that end, and skip the epoch.
    time.sleep(SETTLE_SECONDS)
    if isinstance(loader, DataLoader):
        loader.set_epoch(loader.epoch + 1)
    began = time.perf_counter()
    for _ in loader:
        pass
    return len(loader.dataset) / (time.perf_counter() - began)


def compare(dataset: Any, worker_counts: list[int], rounds: int) -> dict[int | None, float]:
    """PyTorch's median rate by worker count, and Feedline's under None."""
    loaders: dict[int | None, Any] = {
        count: data.DataLoader(
            dataset, BATCH_SIZE, True, num_workers=count, persistent_workers=count > 0
        )
        for count in worker_counts
    }
    with DataLoader(dataset, BATCH_SIZE, True, num_workers=max(worker_counts)) as loaders[None]:
        rates = [
            {key: time_epoch(each) for key, each in loaders.items()} for _ in range(rounds + 1)
        ]
    return {key: statistics.median(each[key] for each in rates[1:]) for key in loaders}


def main() -> int:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--images", type=int, default=1024 * cores, help="in an epoch")
    parser.add_argument("--workers", type=int, nargs="+", default=[cores, cores + 1, 2 * cores])
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if min(flags.images, flags.rounds) < 1:
        parser.error("--images and --rounds must be at least 1")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    passed = True
    with scratch_folder() as scratch:
        folder = write_copies(find_jpegs(flags.photos), scratch / "photos", flags.images)
        for name in flags.cases:
            make_dataset, target = CASES[name]
            rates = compare(make_dataset(folder), flags.workers, flags.rounds)
            ours = rates.pop(None)
            ratio = ours / max(rates.values())
            passed &= ratio >= target
            theirs = ", ".join(f"{rate:.0f} with {count} workers" for count, rate in rates.items())
            print(f"{name}: Feedline {ours:.0f} samples/s; PyTorch {theirs}")
            print(f"  ratio {ratio:.2f}, target {target}: {'PASS' if ratio >= target else 'FAIL'}")
    return 0 if passed else 1


if __name__ == "__main__":
    exit_with(main)
