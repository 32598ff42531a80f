"""`imagenet_train` through a server against the loaders that `feedline bench` does not include.

Usage: python benchmarks/speed.py PHOTOS [spdl] [turboloader]. The exit status is 1 if Feedline is
behind. Install each with pip; SPDL also needs FFmpeg's libraries.
"""

import argparse
import importlib.util
import itertools
import random
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from harness import exit_with, rounds_parser, scratch_folder
from photo_sets import find_jpegs, write_copies

from feedline import Recipe, presets
from feedline_loader.cores import available_cores
from feedline_server.cli.bench.feedline_client import FeedlineLoader, ServerSettings
from feedline_server.cli.bench.report import print_results
from feedline_server.cli.bench.results import Result, Setting, summarize
from feedline_server.cli.bench.rounds import RoundLength, RoundRunner, TimedLoader
from feedline_server.cli.bench.sweep import compare
from feedline_server.cli.bench.workload import Workload

BATCH_SIZE = 64
COUNT = 1000


class Spdl(TimedLoader):
    """A thread pool in which FFmpeg decodes, crops, scales and flips; PyTorch normalizes."""

    prefetched = 3

    def __init__(self, workload: Workload) -> None:
        import spdl.io
        import torch
        from spdl.pipeline import PipelineBuilder
        from torchvision.transforms import RandomResizedCrop

        torch.set_num_threads(1)
        self._workload = workload
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (workload.mean, workload.std))

        def decode(path: str) -> Any:
            packets = spdl.io.demux_image(path)
            shape = torch.empty(packets.height, packets.width, device="meta")
            top, left, height, width = RandomResizedCrop.get_params(
                shape, [0.08, 1.0], [3 / 4, 4 / 3]
            )
            filters = [
                f"crop={width}:{height}:{left}:{top}",
                f"scale={workload.size}:{workload.size}:flags=bilinear",
                *(["hflip"] if random.random() < 0.5 else []),
                "format=rgb24",
            ]
            return spdl.io.decode_packets(packets, filter_desc=",".join(filters))

        def collate(frames: list[Any]) -> Any:
            pixels = spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)
            return pixels.contiguous().float().sub_(mean).div_(std)

        self._pipeline = (
            PipelineBuilder()
            .add_source(self._paths())
            .pipe(decode, concurrency=workload.threads)
            .aggregate(workload.batch_size)
            .pipe(collate)
            .add_sink(self.prefetched)
            .build(num_threads=workload.threads + 1, max_failures=0)
        )
        self._pipeline.start()

    def next_batch(self) -> Any:
        return self._pipeline.get_item(timeout=60)

    def details(self) -> dict[str, Any]:
        return {"engine": "cpu", "threads": self._workload.threads}

    def close(self) -> None:
        self._pipeline.stop()

    def _paths(self) -> Iterator[str]:
        paths = self._workload.require_files("SPDL").paths
        while True:
            yield from random.sample(paths, len(paths))


class TurboLoader(TimedLoader):
    """Its fused C++ path, which reads a tar file and decodes only the crop.

    It antialiases only when asked to, and it may decode a large crop at a reduced size.
    """

    prefetched = 4

    def __init__(self, workload: Workload, antialias: bool) -> None:
        import turboloader

        # It has no setting for the size of its thread pool.
        self.threads = available_cores()
        self.engine = "cpu, antialiased" if antialias else "cpu, not antialiased"
        archive = workload.scratch / "photos.tar"
        if not archive.exists():
            with tarfile.open(archive, "w", format=tarfile.USTAR_FORMAT) as tar:
                # It does not prefetch across epochs, so make the epochs long.
                for number, path in enumerate(4 * workload.require_files("TurboLoader").paths):
                    tar.add(path, f"{number:06}.jpg")
        self._loader = turboloader.DataLoader(
            str(archive),
            batch_size=workload.batch_size,
            image_size=workload.size,
            output_format="pytorch",
            transform=turboloader.ImageNetNormalize(),
            shuffle=True,
            drop_last=True,
            train_aug=True,
            antialias=antialias,
            prefetch_batches=self.prefetched,
        )
        self._batches = self._epochs()

    def next_batch(self) -> Any:
        return next(self._batches)[0]

    def close(self) -> None:
        self._batches.close()

    def _epochs(self) -> Iterator[Any]:
        for epoch in itertools.count():
            self._loader.set_epoch(epoch)
            yield from self._loader


# For each package, the ways in which it is timed.
PEERS = {
    "spdl": {"spdl": Spdl},
    "turboloader": {
        "turboloader": partial(TurboLoader, antialias=False),
        "turboloader-aa": partial(TurboLoader, antialias=True),
    },
}


def report(title: str, results: list[Result], rounds: int, target: float) -> bool:
    """Print Feedline's result and the others', and return whether every ratio meets the target."""
    ours, *others = results
    print(f"{title}: {ours.samples:,} photos, {ours.threads} threads, {rounds} rounds")
    print_results(results)
    passed = all(other.feedline_ratio.median >= target for other in others)
    print(f"{'PASS' if passed else 'FAIL'}: the target is {target}x\n", flush=True)
    return passed


def beats(
    title: str,
    recipe: Recipe,
    baseline: tuple[str, Callable[[Workload], TimedLoader]],
    workload: Workload,
    flags: argparse.Namespace,
    target: float,
) -> bool:
    """Time the recipe against a named baseline on the same cores, and `report` the result."""
    name, make_loader = baseline
    server = ServerSettings(options={"device": "cpu"})
    with RoundRunner(flags.rounds, RoundLength(flags.seconds)) as runner:
        ours = runner.add("feedline", partial(FeedlineLoader, recipe, server))
        theirs = runner.add(name, partial(make_loader, workload.match_server(ours.details)))
        runner.run()
    setting = Setting(workload.batch_size)
    results = [summarize(ours, setting), summarize(theirs, setting, ours)]
    return report(title, results, flags.rounds, target)


def main() -> int:
    parser = rounds_parser(__doc__, rounds=9)
    parser.add_argument("peers", nargs="*", help=f"any of {', '.join(PEERS)}; by default all")
    flags = parser.parse_intermixed_args()
    peers = {}
    for package in flags.peers or PEERS:
        if package not in PEERS:
            parser.error(f"the peers are {', '.join(PEERS)}, but not {package}")
        if importlib.util.find_spec(package) is None:
            parser.error(f"{package} is not installed. Run: pip install {package}")
        peers |= PEERS[package]
    with scratch_folder() as scratch:
        photos = write_copies(find_jpegs(flags.photos), scratch / "photos", COUNT)
        results = compare(
            presets.imagenet_train(photos, batch_size=BATCH_SIZE),
            peers,
            [Setting(BATCH_SIZE)],
            ServerSettings(options={"device": "cpu"}),
            flags.rounds,
            RoundLength(flags.seconds),
        )
    return 0 if report("imagenet_train", results, flags.rounds, 1.0) else 1


if __name__ == "__main__":
    exit_with(main)
