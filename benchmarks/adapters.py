"""Each adapter's images/s on `imagenet_train`, as a ratio to the NumPy loader's.

Usage: python benchmarks/adapters.py PHOTOS. The exit status is 1 if one is below 90%.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from harness import exit_with, scratch_folder

from feedline import presets

TARGET = 0.9
BATCH_SIZE = 64
FACTORIES = {
    "numpy": ("feedline", "Loader"),
    "torch": ("feedline.torch", "Loader"),
    "tensorflow": ("feedline.tensorflow", "dataset"),
    "mindspore": ("feedline.mindspore", "dataset"),
    "jax": ("feedline.jax", "Loader"),
    # Last, because MindSpore does not load after it.
    "paddle": ("feedline.paddle", "Loader"),
}
MAX_PREFETCHED = 32
WAIT_SECONDS = 0.01
SETTLE_SECONDS = 0.2


class Timing(NamedTuple):
    images_per_second: float
    cpu_ms_per_batch: float
    """CPU time of the client, over all its threads."""


def endless_batches(name: str, photos: str, server: str | None) -> Iterable[Any]:
    module, factory = FACTORIES[name]
    # Loaders with one seed would share the server's work, and only the first would wait for it.
    recipe = presets.imagenet_train(photos, batch_size=BATCH_SIZE, seed=list(FACTORIES).index(name))
    make = getattr(importlib.import_module(module), factory)
    batches: Iterable[Any] = make(recipe, server, output=("image", "label"), repeat=None)
    return batches


def drain(batches: Iterator[Any]) -> None:
    """Read batches until one is not ready yet, so that no prefetched batch is timed."""
    next(batches)
    for _ in range(MAX_PREFETCHED):
        began = time.perf_counter()
        next(batches)
        if time.perf_counter() - began > WAIT_SECONDS:
            return


def time_batches(source: Iterable[Any], count: int) -> Timing:
    # The server may still be making batches for the iterator that was dropped before.
    time.sleep(SETTLE_SECONDS)
    batches = iter(source)
    drain(batches)
    began, cpu_began = time.perf_counter(), time.process_time()
    images = sum(next(batches)[0].shape[0] for _ in range(count))
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
    return Timing(images / seconds, 1000 * cpu_seconds / count)


def run_rounds(
    sources: dict[str, Iterable[Any]], count: int, deadline: float
) -> list[dict[str, Timing]]:
    """Run rounds until the deadline. The order rotates, so that drift in speed cancels out."""
    names, longest = list(sources), 0.0
    rounds: list[dict[str, Timing]] = []
    while not rounds or time.monotonic() + longest < deadline:
        began = time.monotonic()
        rounds.append({name: time_batches(sources[name], count) for name in names})
        names = names[1:] + names[:1]
        longest = max(longest, time.monotonic() - began)
    return rounds


def report(rounds: list[dict[str, Timing]]) -> bool:
    print(f"Medians of {len(rounds)} round(s); the target is {TARGET:.0%} of NumPy's speed.")
    print(f"{'':<11}{'images/s':>9}{'client CPU ms per batch':>23}{'ratio':>7}  range")
    passed = True
    for name in rounds[0]:
        speeds, costs = zip(*(timings[name] for timings in rounds), strict=True)
        line = f"{name:<11}{statistics.median(speeds):9.0f}{statistics.median(costs):23.1f}"
        if name != "numpy":
            ratios = [
                timings[name].images_per_second / timings["numpy"].images_per_second
                for timings in rounds
            ]
            ratio = statistics.median(ratios)
            passed &= ratio >= TARGET
            verdict = "PASS" if ratio >= TARGET else "FAIL"
            line += f"{ratio:7.2f}  {min(ratios):.2f} to {max(ratios):.2f}  {verdict}"
        print(line)
    return passed


def main() -> int:
    adapters = list(FACTORIES)[1:]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--server", help="by default a private one, which all the loaders share")
    parser.add_argument("--adapters", nargs="+", choices=adapters, default=adapters)
    parser.add_argument("--batches", type=int, default=15, help="timed in each round")
    parser.add_argument("--seconds", type=float, default=110, help="for the whole run")
    flags = parser.parse_args()
    if flags.batches < 1:
        parser.error("--batches must be at least 1")
    deadline = time.monotonic() + flags.seconds
    names = [name for name in FACTORIES if name in ("numpy", *flags.adapters)]
    sources = {name: endless_batches(name, flags.photos, flags.server) for name in names}
    for source in sources.values():
        time_batches(source, 1)
    return 0 if report(run_rounds(sources, flags.batches, deadline)) else 1


if __name__ == "__main__":
    with scratch_folder():
        exit_with(main)
