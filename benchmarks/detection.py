"""COCO-style detection against torchvision's CocoDetection and v2 transforms in a DataLoader.

Usage: python benchmarks/detection.py PHOTOS. The exit status is 1 if the ratio is under the target.
Each photo gets seven random boxes, which is COCO's mean. Both sides resize to 512 x 512, flip, and
give float32 images with their boxes. They use the same cores, and neither caches decoded images.
"""

import argparse
import json
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import scratch_folder
from PIL import Image
from speed import report

from feedline import presets, sources
from feedline_server.cli.bench.feedline_client import FeedlineLoader, ServerSettings
from feedline_server.cli.bench.results import Setting, summarize
from feedline_server.cli.bench.rounds import RoundLength, RoundRunner, TimedLoader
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="length of a round")
    flags = parser.parse_args()
    length = RoundLength(flags.seconds)
    with scratch_folder() as scratch, RoundRunner(flags.rounds, length) as runner:
        write_annotations(flags.photos, annotations := scratch / "coco.json")
        source = sources.COCO(annotations, images=flags.photos)
        recipe = presets.detection(source, batch_size=BATCH_SIZE, size=SIZE)
        server = ServerSettings(options={"device": "cpu"})
        ours = runner.add("feedline", partial(FeedlineLoader, recipe, server))
        plain = workload_for(presets.imagenet_train(flags.photos, batch_size=BATCH_SIZE), scratch)
        baseline = (flags.photos, annotations, plain.match_server(ours.details))
        theirs = runner.add("torchvision", partial(torchvision_loader, *baseline))
        runner.run()
    setting = Setting(BATCH_SIZE)
    results = [summarize(ours, setting), summarize(theirs, setting, ours)]
    return 0 if report("detection", results, flags.rounds, TARGET) else 1


if __name__ == "__main__":
    sys.exit(main())
