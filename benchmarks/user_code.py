"""Native decoding and cropping followed by albumentations, against PyTorch's DataLoader.

Usage: python benchmarks/user_code.py PHOTOS. The exit status is 1 if a ratio is under the target.
The DataLoader runs the whole pipeline in albumentations, on images that OpenCV decodes. Feedline
decodes and crops natively, and runs the rest in `ops.Call`: once with albumentations' Normalize,
and once with its own. Both sides make float32 batches on the same cores, and neither caches.
"""

import warnings
from typing import Any

import albumentations as A
import cv2
from albumentations.pytorch import ToTensorV2
from harness import exit_with, rounds_parser, scratch_folder
from speed import beats
from torch.utils.data import DataLoader

from feedline import Field, Recipe, ops, presets
from feedline_server.cli.bench.baselines.pytorch import Baseline
from feedline_server.cli.bench.workload import Workload, workload_for

TARGET = 1.3
BATCH_SIZE = 64
SIZE = 224


def augmentations() -> list[Any]:
    return [
        A.HorizontalFlip(),
        A.Affine(scale=(0.9, 1.1), translate_percent=(-0.06, 0.06), rotate=(-15, 15), p=0.5),
        A.RandomBrightnessContrast(),
        A.HueSaturationValue(),
        A.CoarseDropout(),
    ]


def recipe_for(photos: str, normalizes_natively: bool) -> Recipe:
    steps: list[Any] = [ops.Decode(), ops.RandomResizedCrop(SIZE, interpolation="bilinear_opencv")]
    if normalizes_natively:
        normalize = ops.Normalize(presets.IMAGENET_MEAN, presets.IMAGENET_STD)
        steps += [ops.Call(A.Compose(augmentations())), normalize, ops.Layout("CHW")]
    else:
        steps.append(ops.Call(A.Compose([*augmentations(), A.Normalize(), ToTensorV2()])))
    return Recipe(photos, [Field("image", steps), Field("label")], BATCH_SIZE, shuffle=True)


class AlbumentationsDataset:
    def __init__(self, workload: Workload) -> None:
        self._files = workload.require_files("torch")
        crop = A.RandomResizedCrop((SIZE, SIZE))
        self._transform = A.Compose([crop, *augmentations(), A.Normalize(), ToTensorV2()])

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = cv2.imread(self._files.paths[index], cv2.IMREAD_COLOR_RGB)
        return self._transform(image=image)["image"], self._files.labels[index]


class AlbumentationsBaseline(Baseline):
    def make_loader(self, **options: Any) -> DataLoader[Any]:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        cv2.setNumThreads(0)  # As albumentations advises for a DataLoader.
        dataset: Any = AlbumentationsDataset(self._workload)
        return DataLoader(dataset, sampler=super().make_loader().sampler, **options)


def main() -> int:
    flags = rounds_parser(__doc__, rounds=5).parse_args()
    with scratch_folder() as scratch:
        plain = presets.imagenet_train(flags.photos, batch_size=BATCH_SIZE, size=SIZE)
        workload, baseline = workload_for(plain, scratch), ("torch", AlbumentationsBaseline)
        passed = [
            beats(title, recipe_for(flags.photos, is_native), baseline, workload, flags, TARGET)
            for title, is_native in (("Normalize in Call", False), ("Native Normalize", True))
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    exit_with(main)
