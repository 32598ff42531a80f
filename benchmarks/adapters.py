"""Each adapter's images/s on `imagenet_train`, as a ratio to the NumPy loader's.

Usage: python benchmarks/adapters.py PHOTOS. The exit status is 1 if one is below 90%.
"""

import argparse
import importlib
import statistics
import time
from functools import partial
from typing import Any

import numpy as np
from harness import exit_with, scratch_folder

from feedline import presets
from feedline._transport.grouping import MAX_GROUP_BATCHES
from feedline_loader.cores import available_cores
from feedline_server.cli.bench.results import Quartiles
from feedline_server.cli.bench.rounds import RoundLength, RoundRunner, TimedLoader

TARGET = 0.9
BATCH_SIZE = 64
FACTORIES = {
    "numpy": ("feedline", "Loader"),
    "torch": ("feedline.torch", "Loader"),
    "tensorflow": ("feedline.tensorflow", "dataset"),
    "mindspore": ("feedline.mindspore", "dataset"),
    "jax": ("feedline.jax", "Loader"),
    "paddle": ("feedline.paddle", "Loader"),
}


class Adapter(TimedLoader):
    threads = available_cores()
    burst_size = MAX_GROUP_BATCHES

    def __init__(self, name: str, photos: str, server: str | None) -> None:
        module, factory = FACTORIES[name]
        # Loaders with one seed would share a server's work, and only the first would wait for it.
        seed = list(FACTORIES).index(name)
        recipe = presets.imagenet_train(photos, batch_size=BATCH_SIZE, seed=seed)
        make = getattr(importlib.import_module(module), factory)
        self._batches = iter(make(recipe, server, output=("image", "label"), repeat=None))

    def next_batch(self) -> Any:
        return next(self._batches)[0]


def main() -> int:
    adapters = list(FACTORIES)[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--server", help="by default, each loader has a private one")
    parser.add_argument("--adapters", nargs="+", choices=adapters, default=adapters)
    # A group ends with its epoch, so a few photos can give bursts of 3 or 6 batches. A round that
    # ended inside a burst would count batches without their time.
    parser.add_argument("--batches", type=int, default=48, help="timed in each round")
    parser.add_argument("--seconds", type=float, default=110, help="start rounds for this long")
    flags = parser.parse_args()
    if flags.batches < 1:
        parser.error("--batches must be at least 1")
    # Each `run` is two rounds, one in each order.
    with scratch_folder(), RoundRunner(2, RoundLength(batches=flags.batches)) as runner:
        processes = [
            runner.add(name, partial(Adapter, name, flags.photos, flags.server))
            for name in ("numpy", *flags.adapters)
        ]
        deadline = time.monotonic() + flags.seconds
        while not processes[0].rounds or time.monotonic() < deadline:
            runner.run()
    rates = {each.name: [r.images_per_second for r in each.rounds] for each in processes}
    passed = True
    for name in flags.adapters:
        ratio = Quartiles.of(np.divide(rates[name], rates["numpy"]).tolist())
        passed &= ratio.median >= TARGET
        print(
            f"{'PASS' if ratio.median >= TARGET else 'FAIL'}  {name} / numpy: {ratio.median:.2f}x "
            f"(quartiles {ratio.low:.2f}-{ratio.high:.2f}; target {TARGET}x; "
            f"{statistics.median(rates[name]):,.0f} images/s)"
        )
    return 0 if passed else 1


if __name__ == "__main__":
    exit_with(main)
