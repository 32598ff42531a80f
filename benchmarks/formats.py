"""`imagenet_train` on the same photos in each format, and the libraries that usually read them.

Usage: python benchmarks/formats.py PHOTOS. The exit status is 1 if a format has less than 90% of
the folder's images/s, or less than 3 times those of `webdataset` or `datasets` with torchvision.
"""

import os
import random
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import webdataset
from harness import exit_with, rounds_parser, scratch_folder
from photo_sets import find_jpegs, write_copies
from torch.utils.data import DataLoader, RandomSampler

from feedline import Sampling, presets
from feedline_server.cli.bench.baselines import pytorch
from feedline_server.cli.bench.feedline_client import FeedlineLoader, ServerSettings
from feedline_server.cli.bench.results import Setting, summarize
from feedline_server.cli.bench.rounds import LoaderProcess, RoundLength, RoundRunner
from feedline_server.cli.bench.workload import Workload, workload_for

BATCH_SIZE, SHARDS, ROW_GROUP_SIZE = 64, 8, 100
SHARE_TARGET, LIBRARY_TARGET = 0.9, 3.0

datasets.disable_progress_bars()


class Library(pytorch.Baseline):
    """Another library's data set in a DataLoader. The base class picks the best worker count."""

    def __init__(self, open_dataset: Callable[..., Any], path: Path, workload: Workload) -> None:
        self._open = partial(open_dataset, path, pytorch.transform_for(workload))
        super().__init__(workload)

    def make_loader(self, **options: Any) -> DataLoader:
        dataset, sampler = self._open()
        return DataLoader(dataset, sampler=sampler, **options)


def open_webdataset(folder: Path, transform: Callable[[Any], Any]) -> tuple[Any, None]:
    shards = webdataset.WebDataset(
        list(map(str, folder.iterdir())), resampled=True, shardshuffle=False
    )
    samples = shards.shuffle(1000).decode("pil").to_tuple("jpg", "cls")
    return samples.map_tuple(transform, int), None


def open_datasets(folder: Path, transform: Callable[[Any], Any]) -> tuple[Any, RandomSampler]:
    """`datasets` first converts the files to Arrow and maps those. That is not timed."""

    def apply(rows: dict[str, Any]) -> dict[Any, Any]:
        return {0: [transform(image.convert("RGB")) for image in rows["image"]], 1: rows["label"]}

    dataset = datasets.Dataset.from_parquet(f"{folder}/*", cache_dir=f"{folder}-arrow")
    return dataset.with_transform(apply), RandomSampler(dataset, num_samples=sys.maxsize)


def write_formats(folder: Path) -> dict[str, Path]:
    photos = sorted(folder.glob("*/*"))
    random.Random(0).shuffle(photos)
    classes = datasets.ClassLabel(names=sorted(os.listdir(folder)))
    features = datasets.Features(image=datasets.Image(), label=classes)
    paths = {"folder": folder}
    for kind in ("tar", "zip"):
        paths[kind] = Path(shutil.make_archive(str(folder), kind, folder))
    for kind in ("shards", "parquet"):
        paths[kind] = folder.with_name(kind)
        paths[kind].mkdir()
    for number in range(SHARDS):
        part = photos[number::SHARDS]
        images = [{"bytes": path.read_bytes(), "path": path.name} for path in part]
        labels = [classes.str2int(path.parent.name) for path in part]
        table = datasets.Dataset.from_dict({"image": images, "label": labels}, features)
        table.to_parquet(paths["parquet"] / f"{number}.parquet", batch_size=ROW_GROUP_SIZE)
        with webdataset.TarWriter(f"{paths['shards']}/{number}.tar") as shard:
            for path, image, label in zip(part, images, labels, strict=True):
                shard.write({"__key__": path.stem, "jpg": image["bytes"], "cls": label})
    os.sync()
    return paths


def feedline_on(path: Path, count: int) -> Callable[[], FeedlineLoader]:
    recipe, options = presets.imagenet_train(path, batch_size=BATCH_SIZE), {"device": "cpu"}
    if path.name == "parquet":
        # The cache must not hold the data, so that every epoch reads it, as with a large data set.
        recipe = recipe.replace(sampling=Sampling(shuffle_window=count // 8))
        options["window_memory"] = sum(file.stat().st_size for file in path.iterdir()) // 2
    return partial(FeedlineLoader, recipe, ServerSettings(options=options))


def report(ours: LoaderProcess, other: LoaderProcess, target: float) -> bool:
    result = summarize(other, Setting(BATCH_SIZE), ours)
    own, ratio = summarize(ours, Setting(BATCH_SIZE)), result.feedline_ratio
    print(
        f"{'PASS' if ratio.median >= target else 'FAIL'}: {ours.name} has {ratio.median:.2f}x "
        f"({ratio.low:.2f} to {ratio.high:.2f}) the images/s of {other.name} ({result.engine}); "
        f"the target is {target}x. {own.images_per_second.median:,.0f} and "
        f"{result.images_per_second.median:,.0f} images/s, {own.cpu_ms_per_image:.2f} and "
        f"{result.cpu_ms_per_image:.2f} ms of CPU per image"
    )
    return ratio.median >= target


def main() -> int:
    parser = rounds_parser(__doc__, rounds=9)
    parser.add_argument("--count", type=int, default=4000, help="how many copies of the photos")
    flags = parser.parse_args()
    with scratch_folder() as scratch:
        folder = write_copies(find_jpegs(flags.photos), scratch / "photos", flags.count)
        paths = write_formats(folder)
        workload = workload_for(presets.imagenet_train(folder, batch_size=BATCH_SIZE), scratch)
        with RoundRunner(flags.rounds, RoundLength(flags.seconds)) as runner:
            ours = {n: runner.add(n, feedline_on(path, flags.count)) for n, path in paths.items()}
            workload = workload.match_server(ours["folder"].details)
            libraries = {
                kind: runner.add(name, partial(Library, open_dataset, paths[kind], workload))
                for name, kind, open_dataset in (
                    ("webdataset", "shards", open_webdataset),
                    ("datasets", "parquet", open_datasets),
                )
            }
            runner.run()
    on_folder = ours.pop("folder")
    passed = [report(process, on_folder, SHARE_TARGET) for process in ours.values()]
    passed += [report(ours[kind], library, LIBRARY_TARGET) for kind, library in libraries.items()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    exit_with(main)
