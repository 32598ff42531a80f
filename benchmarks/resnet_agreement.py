"""How often a pretrained ResNet-18 gives the same answer through Feedline and torchvision.

python benchmarks/resnet_agreement.py photos.csv

The list has lines of `path,label`, with ImageNet labels and paths relative to its folder.
"""

import argparse
import csv
import sys
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from feedline import presets
from feedline.torch import Loader

MODEL = "hf-hub:timm/resnet18.a1_in1k"
TARGET = 0.99


def through_torchvision(list_file, interpolation):
    transform = transforms.Compose(
        [
            transforms.Resize(256, transforms.InterpolationMode(interpolation)),
            transforms.CenterCrop(224),
            transforms.ToTensor(),
            transforms.Normalize(presets.IMAGENET_MEAN, presets.IMAGENET_STD),
        ]
    )
    with list_file.open(newline="", encoding="utf-8") as lines:
        for path, _ in filter(None, csv.reader(lines)):
            with Image.open(list_file.parent / path) as image:
                yield transform(ImageOps.exif_transpose(image).convert("RGB"))


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("list_file", type=Path)
    parser.add_argument("--interpolation", choices=["bilinear", "bicubic"], default="bilinear")
    parser.add_argument("--server")
    args = parser.parse_args()

    model = timm.create_model(MODEL, pretrained=True).eval()
    recipe = presets.imagenet_eval(args.list_file, batch_size=16, interpolation=args.interpolation)
    reference = through_torchvision(args.list_file, args.interpolation)
    answers = []
    with Loader(recipe, args.server) as loader:
        for batch in loader:
            ours = model(batch["image"]).argmax(1)
            theirs = model(torch.stack([next(reference) for _ in batch.ids])).argmax(1)
            answers.append(torch.stack([ours, theirs, batch["label"]]))
        engine = loader.stats()["engine"]
    ours, theirs, labels = torch.cat(answers, dim=1)

    same, count = (ours == theirs).sum().item(), len(labels)
    passed = same / count >= TARGET
    print(f"right through Feedline ({engine}): {(ours == labels).sum()} of {count}")
    print(f"right through torchvision: {(theirs == labels).sum()} of {count}")
    verdict = "pass" if passed else "FAIL"
    print(f"same top-1: {same} of {count}, {same / count:.1%}; target {TARGET:.0%}: {verdict}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
