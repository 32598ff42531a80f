"""The TrivialAugment and SimCLR recipes against PyTorch's DataLoader with torchvision v2.

Usage: python benchmarks/augmentations.py PHOTOS. The exit status is 1 if a ratio is under the
target. Both sides make float32 batches on the same cores, and neither caches decoded images.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from harness import exit_with, rounds_parser, scratch_folder
from speed import beats

from feedline import presets
from feedline_server.cli.bench.rounds import TimedLoader
from feedline_server.cli.bench.workload import Workload, workload_for

TARGET = 1.5
# A round lasts several batches per worker, and the DataLoader is slow on SimCLR batches.
BATCH_SIZES = {"TrivialAugment": 32, "SimCLR": 16}
RECIPES = {
    "TrivialAugment": partial(presets.imagenet_train, augment="trivialaugment"),
    "SimCLR": presets.simclr,
}


def torchvision_transform(name: str, workload: Workload) -> Callable[[Any], Any]:
    import torch
    from torchvision.transforms import v2

    start = [v2.RandomResizedCrop(workload.size), v2.RandomHorizontalFlip()]
    to_float = [v2.PILToTensor(), v2.ToDtype(torch.float32)]
    normalize = v2.Normalize(workload.mean, workload.std, inplace=True)
    if name == "TrivialAugment":
        one_view: Callable[[Any], Any]
        one_view = v2.Compose([*start, v2.TrivialAugmentWide(), *to_float, normalize])
        return one_view
    colour = [v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8), v2.RandomGrayscale(0.2)]
    # torchvision blurs in float32 anyway, so this order saves two conversions.
    blur = v2.RandomApply([v2.GaussianBlur(23)], 0.5)
    view = v2.Compose([*start, *colour, *to_float, blur, normalize])
    return lambda image: (view(image), view(image))


def data_loader(name: str, workload: Workload) -> TimedLoader:
    from feedline_server.cli.bench.baselines.pytorch import Baseline

    warnings.filterwarnings("ignore", "This DataLoader will create")

    class Augmenting(Baseline):
        def make_loader(self, **options: Any) -> Any:
            loader: Any = super().make_loader(**options)
            loader.dataset._transform = torchvision_transform(name, workload)
            return loader

        def next_batch(self) -> Any:
            images = super().next_batch()
            return images[0] if isinstance(images, list) else images

    return Augmenting(workload)


def meets_target(name: str, workload: Workload, flags: argparse.Namespace) -> bool:
    workload = replace(workload, batch_size=BATCH_SIZES[name])
    recipe = RECIPES[name](flags.photos, batch_size=workload.batch_size)
    return beats(name, recipe, ("torch", partial(data_loader, name)), workload, flags, TARGET)


def main() -> int:
    flags = rounds_parser(__doc__, rounds=5).parse_args()
    with scratch_folder() as scratch:
        workload = workload_for(presets.imagenet_train(flags.photos, batch_size=1), scratch)
        passed = [meets_target(name, workload, flags) for name in RECIPES]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    exit_with(main)
