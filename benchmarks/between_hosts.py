"""The bytes that cross a link between two hosts, against those of the float32 batches.

Usage, as root and with iproute2: python benchmarks/between_hosts.py PHOTOS.
The exit status is 1 if they are not a quarter, or if a value differs.
"""

import argparse
import sys
from pathlib import Path

import psutil
from rig import digests, run_on_two_hosts

from feedline import Loader, presets

# Headers of TCP and of the messages, and the labels.
OVERHEAD_ALLOWED = 1.02


def fetch(address: str, compact: bool | None) -> tuple[int, list[object]]:
    recipe = presets.imagenet_train(".", batch_size=64)
    before = psutil.net_io_counters(pernic=True)["wire"].bytes_recv
    with Loader(recipe, address, compact=compact, prefetch=0) as loader:
        rows: list[object] = [digests(batch) for batch in loader]
    return psutil.net_io_counters(pernic=True)["wire"].bytes_recv - before, rows


def measure(address: str) -> int:
    (lean, rows), (whole, expected) = fetch(address, None), fetch(address, False)
    print(f"by default {lean:,} bytes; as float32 {whole:,}: {lean / whole:.1%}")
    print("the values are the same" if rows == expected else "THE VALUES DIFFER")
    return int(rows != expected or lean > OVERHEAD_ALLOWED * whole / 4)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="?")
    parser.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.train:
        return measure(flags.train[0])
    if flags.photos is None:
        parser.error("name a folder of photos")
    return run_on_two_hosts(__file__, Path(flags.photos))


if __name__ == "__main__":
    sys.exit(main())
