"""timm's training recipe, with RandAugment, erasing and mixing, against timm's own loader.

Usage: python benchmarks/timm_recipe.py PHOTOS. The exit status is 1 if a ratio is under the target.
Both sides use the same cores, and neither caches decoded images. For float32, both normalize and
erase on the CPU. For uint8 neither does, which is the CPU's share of the work when there is a GPU.
"""

import argparse
import multiprocessing
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from harness import exit_with, rounds_parser, scratch_folder
from speed import beats

from feedline import presets
from feedline_server.cli.bench.rounds import TimedLoader
from feedline_server.cli.bench.workload import Workload, workload_for

TARGET = 2.5
BATCH_SIZE = 32
# DeiT's and ConvNeXt's settings.
TRANSFORM: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "is_training": True,
    "auto_augment": "rand-m9-mstd0.5-inc1",
    "interpolation": "bicubic",
}
ERASING: dict[str, Any] = {"re_prob": 0.25, "re_mode": "pixel"}
MIXING: dict[str, Any] = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "num_classes": 1000}


def timm_loader(photos: str, workload: Workload) -> TimedLoader:
    import torch
    from timm.data import FastCollateMixup, ImageDataset, create_loader

    from feedline_server.cli.bench.baselines.pytorch import Baseline

    warnings.filterwarnings("ignore", "This DataLoader will create")
    multiprocessing.set_start_method("fork", force=True)  # As in a training script on Linux.
    # The workers use all the cores already.
    torch.set_num_threads(1)

    class LongEpoch(ImageDataset):  # type: ignore[misc]
        """Repeats the photos, so that the cost of starting an epoch is never timed."""

        def __len__(self) -> int:
            return 1_000_000

        def __getitem__(self, index: int) -> Any:
            return super().__getitem__(index % len(self.reader))

    class Timm(Baseline):
        def make_loader(self, **options: Any) -> Any:
            prefetcher = create_loader(
                LongEpoch(photos),
                batch_size=options["batch_size"],
                num_workers=options["num_workers"],
                collate_fn=FastCollateMixup(**MIXING),
                device=torch.device("cpu"),
                persistent_workers=False,
                **TRANSFORM,
                **ERASING,
            )
            return prefetcher.loader if workload.dtype == "uint8" else prefetcher

    return Timm(workload)


def meets_target(workload: Workload, flags: argparse.Namespace) -> bool:
    config = TRANSFORM | MIXING | ({} if workload.dtype == "uint8" else ERASING)
    recipe = presets.timm(flags.photos, batch_size=BATCH_SIZE, dtype=workload.dtype, **config)
    baseline = "timm", partial(timm_loader, flags.photos)
    return beats(workload.dtype, recipe, baseline, workload, flags, TARGET)


def main() -> int:
    flags = rounds_parser(__doc__, rounds=5).parse_args()
    with scratch_folder() as scratch:
        plain = workload_for(presets.imagenet_train(flags.photos, batch_size=BATCH_SIZE), scratch)
        passed = [
            meets_target(workload, flags) for workload in (plain, replace(plain, dtype="uint8"))
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    exit_with(main)
