"""What 1% of bad images costs: python benchmarks/bad_samples.py PHOTOS

PHOTOS is a folder with JPEGs at any depth. Rounds alternate between clean data and the same data
with every hundredth file spoilt. The exit status is 1 if a ratio is under the target.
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

from feedline import FeedlineWarning, Loader, presets, sources

TARGET = 0.85
COUNT = 1000
BATCH_SIZE = 64

Spoil = Callable[[bytes], bytes | None]


def with_broken_tables(jpeg: bytes) -> bytes:
    """The last table is the picture's own, and not a thumbnail's."""
    at = jpeg.rindex(b"\xff\xc4") + 5
    return jpeg[:at] + b"\xff" * 16 + jpeg[at + 16 :]


FAULTS: dict[str, list[Spoil]] = {
    "empty, truncated, missing or not an image": [
        lambda jpeg: b"",
        lambda jpeg: jpeg[: len(jpeg) // 2],
        lambda jpeg: None,
        lambda jpeg: b"<html>Not found</html>",
    ],
    "damaged inside, so that the decoder fails": [with_broken_tables],
}


def spoilt(paths: list[Path], ways: list[Spoil], folder: Path) -> list[Path]:
    folder.mkdir()
    changed = list(paths)
    for at, spoil in zip(range(50, len(paths), 100), itertools.cycle(ways)):
        changed[at] = folder / f"{at}.jpg"
        if (data := spoil(paths[at].read_bytes())) is not None:
            changed[at].write_bytes(data)
    return changed


def rate(paths: list[Path], engine: str, epoch: int, epochs: int) -> tuple[float, int]:
    """Images a second, and how many were bad."""
    recipe = presets.imagenet_train(
        sources.Items(paths), batch_size=BATCH_SIZE, last_batch="partial", error_budget=0.02
    )
    options = {"device": "cpu", "engine": engine}
    with Loader(recipe, server_options=options, start_epoch=epoch, repeat=epochs) as loader:
        len(loader)
        began = time.perf_counter()
        images = sum(len(batch.ids) for batch in loader)
        return images / (time.perf_counter() - began), loader.stats()["bad_samples"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--engine", choices=["tuned", "dali"], default="tuned")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=3, help="in a round")
    arguments = parser.parse_args()
    files = sorted(arguments.photos.resolve().rglob("*"))
    photos = [path for path in files if path.suffix.lower() in (".jpg", ".jpeg")]
    if not photos:
        sys.exit(f"There are no JPEGs in {arguments.photos}.")
    clean = list(itertools.islice(itertools.cycle(photos), COUNT))
    warnings.simplefilter("ignore", FeedlineWarning)
    ratios: dict[str, list[float]] = {name: [] for name in FAULTS}
    with tempfile.TemporaryDirectory() as folder:
        data = {"clean": clean} | {
            name: spoilt(clean, ways, Path(folder, name)) for name, ways in FAULTS.items()
        }
        rate(clean, arguments.engine, 0, 1)
        for round in range(arguments.rounds):
            rates = {}
            for name in reversed(data) if round % 2 else data:
                first = round * arguments.epochs
                rates[name], bad = rate(data[name], arguments.engine, first, arguments.epochs)
                if bad != (expected := (name != "clean") * arguments.epochs * COUNT // 100):
                    sys.exit(f"{name}: {bad} samples were bad, and {expected} should have been.")
            for name in FAULTS:
                ratios[name].append(rates[name] / rates["clean"])
    print(f"Throughput with 1% bad images, over that with none (target {TARGET}):")
    for name, each in ratios.items():
        print(f"  {statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})  {name}")
    sys.exit(any(statistics.median(each) < TARGET for each in ratios.values()))


if __name__ == "__main__":
    main()
