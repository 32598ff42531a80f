"""`imagenet_train` through a server against SPDL, which needs `pip install spdl` and FFmpeg.

Usage: python benchmarks/spdl_peer.py PHOTOS. The exit status is 1 unless Feedline is ahead.
"""

import argparse
import importlib.util
import random
import sys
from collections.abc import Iterator
from typing import Any

from feedline import FeedlineError, presets
from feedline_server.cli.bench.compare import compare
from feedline_server.cli.bench.contestant import Contestant
from feedline_server.cli.bench.results import Setting
from feedline_server.cli.bench.rounds import Length
from feedline_server.cli.bench.served import ServerChoice
from feedline_server.cli.bench.table import print_results
from feedline_server.cli.bench.work import Work

BATCH_SIZE = 64


class Spdl(Contestant):
    """A thread pool in which FFmpeg decodes, crops, scales and flips; PyTorch normalizes."""

    ahead = 3

    def __init__(self, work: Work) -> None:
        import spdl.io
        import torch
        from spdl.pipeline import PipelineBuilder
        from torchvision.transforms import RandomResizedCrop

        torch.set_num_threads(1)
        self._work = work
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (work.mean, work.std))

        def decode(path: str) -> Any:
            packets = spdl.io.demux_image(path)
            shape = torch.empty(packets.height, packets.width, device="meta")
            top, left, height, width = RandomResizedCrop.get_params(
                shape, [0.08, 1.0], [3 / 4, 4 / 3]
            )
            filters = [
                f"crop={width}:{height}:{left}:{top}",
                f"scale={work.size}:{work.size}:flags=bilinear",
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
            .pipe(decode, concurrency=work.threads)
            .aggregate(work.batch_size)
            .pipe(collate)
            .add_sink(self.ahead)
            .build(num_threads=work.threads + 1, max_failures=0)
        )
        self._pipeline.start()

    def next_batch(self) -> Any:
        return self._pipeline.get_item(timeout=60)

    def facts(self) -> dict[str, Any]:
        return {"engine": "cpu", "threads": self._work.threads}

    def close(self) -> None:
        self._pipeline.stop()

    def _paths(self) -> Iterator[str]:
        paths = self._work.files_for("SPDL").paths
        while True:
            yield from random.sample(paths, len(paths))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=1.0, help="of one round")
    flags = parser.parse_args()
    if importlib.util.find_spec("spdl") is None:
        parser.error("SPDL is not installed. Run: pip install spdl")
    results = compare(
        presets.imagenet_train(flags.photos, batch_size=BATCH_SIZE),
        {"spdl": Spdl},
        [Setting(BATCH_SIZE)],
        ServerChoice(options={"device": "cpu"}),
        flags.rounds,
        Length(flags.seconds),
    )
    print_results(results)
    ratio = results[1].feedline_ratio
    passed = ratio is not None and ratio.median > 1
    print(f"{'PASS' if passed else 'FAIL'}: the target is to be ahead")
    return 0 if passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except FeedlineError as error:
        sys.exit(str(error))
