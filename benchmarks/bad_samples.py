"""What 1% of bad images costs: python benchmarks/bad_samples.py PHOTOS [files] [tables] [data]

PHOTOS is a folder with JPEGs at any depth. Rounds alternate between clean data and the same data
with every hundredth file corrupted. Each round starts a server with an empty cache folder. The exit
status is 1 if a ratio is under the target, or if a bad image is not reported in every epoch.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harness import scratch_folder
from photo_sets import find_jpegs, write_copies
from PIL import Image

from feedline import FeedlineWarning, Loader, presets, sources

COUNT = 1000
BATCH_SIZE = 64

Corruption = Callable[[bytes], bytes | None]


class Fault(NamedTuple):
    description: str
    target: float
    corruptions: list[Corruption]


def with_broken_tables(jpeg: bytes) -> bytes:
    """Corrupt the last Huffman table, which belongs to the image and not to a thumbnail."""
    at = jpeg.rindex(b"\xff\xc4") + 5
    return jpeg[:at] + b"\xff" * 16 + jpeg[at + 16 :]


def middle_of_coded_data(jpeg: bytes) -> int:
    """An offset that does not split a 0xFF byte from the byte after it."""
    at = (jpeg.rindex(b"\xff\xda") + len(jpeg)) // 2
    return at + (jpeg[at - 1] == 0xFF)


def ending_early(jpeg: bytes) -> bytes:
    """Half of the coded data is missing, but the end marker is there."""
    return jpeg[: middle_of_coded_data(jpeg)] + b"\xff\xd9"


def with_invalid_code(jpeg: bytes) -> bytes:
    """Insert a run of 1 bits. JPEG allows no Huffman code that consists only of those."""
    at = middle_of_coded_data(jpeg)
    return jpeg[:at] + b"\xff\x00" * 16 + jpeg[at:]


FAULTS = {
    "files": Fault(
        "empty, truncated, missing or not an image",
        0.85,
        [
            lambda jpeg: b"",
            lambda jpeg: jpeg[: len(jpeg) // 2],
            lambda jpeg: None,
            lambda jpeg: b"<html>Not found</html>",
        ],
    ),
    "tables": Fault("a broken Huffman table", 0.95, [with_broken_tables]),
    "data": Fault(
        "coded data that ends early or is invalid", 0.95, [ending_early, with_invalid_code]
    ),
}


def corrupt_one_percent(
    paths: list[Path], corruptions: list[Corruption], folder: Path
) -> list[Path]:
    folder.mkdir()
    changed = list(paths)
    # The corruptions are written for JPEGs with a single scan.
    baseline = [at for at, path in enumerate(paths) if "progressive" not in Image.open(path).info]
    count = len(paths) // 100
    chosen = [baseline[number * len(baseline) // count] for number in range(count)]
    for at, corrupt in zip(chosen, itertools.cycle(corruptions)):
        changed[at] = folder / f"{at}.jpg"
        if (data := corrupt(paths[at].read_bytes())) is not None:
            changed[at].write_bytes(data)
    return changed


def measure(
    paths: list[Path], scratch: Path, engine: str, epoch: int, epochs: int
) -> tuple[float, int]:
    """Images per second, and the number of bad samples."""
    recipe = presets.imagenet_train(
        sources.Items(paths), batch_size=BATCH_SIZE, last_batch="partial", error_budget=0.02
    )
    options = {"device": "cpu", "engine": engine, "cache_dir": tempfile.mkdtemp(dir=scratch)}
    with Loader(recipe, server_options=options, start_epoch=epoch, repeat=epochs) as loader:
        len(loader)
        began = time.perf_counter()
        images = sum(len(batch.ids) for batch in loader)
        return images / (time.perf_counter() - began), loader.stats()["bad_samples"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("faults", nargs="*", help=f"any of {', '.join(FAULTS)}; by default all")
    parser.add_argument("--engine", choices=["tuned", "dali"], default="tuned")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--epochs", type=int, default=3, help="epochs per round")
    arguments = parser.parse_intermixed_args()
    names, epochs = arguments.faults or list(FAULTS), arguments.epochs
    if unknown := [name for name in names if name not in FAULTS]:
        parser.error(f"the faults are {', '.join(FAULTS)}, but not {', '.join(unknown)}")
    warnings.simplefilter("ignore", FeedlineWarning)
    with scratch_folder() as scratch:
        clean = find_jpegs(write_copies(find_jpegs(arguments.photos), scratch / "clean", COUNT))
        data = {"clean": clean} | {
            name: corrupt_one_percent(clean, FAULTS[name].corruptions, scratch / name)
            for name in names
        }
        rounds: dict[str, list[tuple[float, int]]] = {name: [] for name in data}
        for number in range(arguments.rounds):
            for name in reversed(data) if number % 2 else data:
                measured = measure(data[name], scratch, arguments.engine, number * epochs, epochs)
                rounds[name].append(measured)
    if any(bad for _, bad in rounds["clean"]):
        sys.exit(f"Some of the photos in {arguments.photos} are already bad.")
    print(f"Throughput over {epochs} epochs with 1% bad images, relative to none:")
    expected, missed = epochs * COUNT // 100, False
    for name in names:
        rates, counts = zip(*rounds[name], strict=True)
        ratios = [a / b for a, (b, _) in zip(rates, rounds["clean"], strict=True)]
        ratio, (description, target, _) = statistics.median(ratios), FAULTS[name]
        passed = ratio >= target and set(counts) == {expected}
        missed |= not passed
        print(
            f"{'PASS' if passed else 'FAIL'}  {description}: {ratio:.2f}x ({min(ratios):.2f} to "
            f"{max(ratios):.2f}; target {target}x), with {min(counts)} to {max(counts)} of "
            f"{expected} bad samples reported"
        )
    sys.exit(missed)


if __name__ == "__main__":
    main()
