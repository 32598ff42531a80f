"""COCO-style detection against torchvision's CocoDetection and v2 transforms in a DataLoader.

Usage: python benchmarks/detection.py PHOTOS. The exit status is 1 if the ratio is under the target.
Each photo gets seven random boxes, which is COCO's mean. Both sides resize to 512 x 512, flip, and
give float32 images with their boxes. They use the same cores, and neither caches decoded images.
"""

import json
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import exit_with, rounds_parser, scratch_folder
from PIL import Image
from speed import beats

from feedline import presets, sources
from feedline_server.cli.bench.rounds import TimedLoader
from feedline_server.cli.bench.workload import Workload, workload_for

TARGET = 2.0
BATCH_SIZE, SIZE, BOXES_PER_IMAGE, CLASSES = 16, 512, 7, 80


def write_annotations(photos: Path, path: Path) -> None:
    random, images, annotations = np.random.default_rng(0), [], []
    for id, file in enumerate(sorted(photos.glob("*/*"))):
        with Image.open(file) as image:
            width, height = image.size
        images.append({"id": id, "file_name": str(file.relative_to(photos))})
        for box in random.uniform(0.05, 0.5, (BOXES_PER_IMAGE, 4)) * ((width, height) * 2):
            label = {"category_id": int(random.integers(CLASSES)), "bbox": box.tolist()}
            annotations.append({"id": len(annotations), "image_id": id, **label})
    categories = [{"id": id, "name": f"class {id}"} for id in range(CLASSES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(content))


def torchvision_loader(photos: Path, annotations: Path, workload: Workload) -> TimedLoader:
    import torch
    from torch.utils.data import DataLoader, RandomSampler
    from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
    from torchvision.transforms import v2

    from feedline_server.cli.bench.baselines.pytorch import Baseline

    warnings.filterwarnings("ignore", "This DataLoader will create")
    steps = [
        v2.ToImage(),
        v2.Resize((SIZE, SIZE)),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
        v2.ToDtype(torch.float32, scale=True),
    ]
    coco = CocoDetection(photos, str(annotations), transforms=v2.Compose(steps))
    data = wrap_dataset_for_transforms_v2(coco)

    def collate(samples: list[Any]) -> Any:
        # Plain tensors in few pieces cross from the workers faster than a dict for each image.
        images = torch.utils.data.default_collate([image.data for image, _ in samples])
        return images, [{k: np.asarray(v) for k, v in target.items()} for _, target in samples]

    class Torchvision(Baseline):
        def make_loader(self, **options: Any) -> Any:
            sampler = RandomSampler(data, num_samples=sys.maxsize)
            return DataLoader(data, sampler=sampler, collate_fn=collate, **options)

    return Torchvision(workload)


def main() -> int:
    flags = rounds_parser(__doc__, rounds=5).parse_args()
    photos = Path(flags.photos)
    with scratch_folder() as scratch:
        write_annotations(photos, annotations := scratch / "coco.json")
        source = sources.COCO(annotations, images=photos)
        recipe = presets.detection(source, batch_size=BATCH_SIZE, size=SIZE)
        plain = workload_for(presets.imagenet_train(photos, batch_size=BATCH_SIZE), scratch)
        baseline = "torchvision", partial(torchvision_loader, photos, annotations)
        return 0 if beats("detection", recipe, baseline, plain, flags, TARGET) else 1


if __name__ == "__main__":
    exit_with(main)
