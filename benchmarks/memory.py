"""The memory (PSS) of a client and its server over many epochs of `imagenet_train`.

Usage: python benchmarks/memory.py PHOTOS. The exit status is 1 if it is too high or grows.
With --large it measures the server alone (RSS) on 12-megapixel photos, half of them in portrait
orientation: its peak, and what is left two minutes after the client has gone.
"""

import argparse
import statistics
import time
from contextlib import closing
from pathlib import Path

import psutil
from harness import Server, exit_with, scratch_folder
from photo_sets import find_jpegs, write_copies, write_mosaics

from feedline import Loader, presets

LIMIT_MB = 1000
GROWTH_ALLOWED = 0.05
BATCH_SIZE = 64
LARGE_BATCH_SIZE = 128
IDLE_LIMIT_MB = 300
IDLE_SECONDS = 120


def pss_mb() -> float:
    """The memory of this process and its private server. Shared pages count once."""
    client = psutil.Process()
    processes = [client, *client.children(recursive=True)]
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def peaks_by_epoch(photos: str, epochs: int, engine: str) -> list[float]:
    recipe = presets.imagenet_train(photos, batch_size=BATCH_SIZE)
    peaks = []
    with Loader(recipe, server_options={"device": "cpu", "engine": engine}) as loader:
        for epoch in range(1, epochs + 1):
            peak = 0.0
            for batch in loader:
                # A trainer reads every page.
                batch["image"].max()
                peak = max(peak, pss_mb())
            peaks.append(peak)
            if epoch == 1 or epoch % 5 == 0:
                print(f"epoch {epoch:3}: {peak:5.0f} MB", flush=True)
    return peaks


def status_mb(server: Server, name: str) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition(f"{name}:")[2].split()[0]) * 1024 / 1e6


def check_large(photos: str, scratch: Path, engine: str) -> dict[str, bool]:
    mosaics = find_jpegs(write_mosaics(find_jpegs(photos), scratch / "mosaics", turned=8))
    folder = write_copies(mosaics, scratch / "large", 2 * LARGE_BATCH_SIZE)
    checks = {}
    flags = ("--threads", "2", "--engine", engine)
    with closing(Server(scratch, "tcp://127.0.0.1:*", *flags)) as server:
        for preset in (presets.imagenet_train, presets.imagenet_eval):
            recipe = preset(folder, batch_size=LARGE_BATCH_SIZE)
            with Loader(recipe, server.address, repeat=2) as loader:
                for _ in loader:
                    pass
            # The kernel keeps the peak, so no short spike is missed.
            peak = status_mb(server, "VmHWM")
            claim = f"the peak after {preset.__name__} is {peak:.0f} MB; the limit is {LIMIT_MB}"
            checks[claim] = peak <= LIMIT_MB
        print(f"The peak is {peak:.0f} MB. Waiting for {IDLE_SECONDS} seconds.", flush=True)
        time.sleep(IDLE_SECONDS)
        left = status_mb(server, "VmRSS")
    claim = f"{left:.0f} MB are left after {IDLE_SECONDS} s; the limit is {IDLE_LIMIT_MB}"
    return checks | {claim: left <= IDLE_LIMIT_MB}


def check_growth(photos: str, epochs: int, engine: str) -> dict[str, bool]:
    peaks = peaks_by_epoch(photos, epochs, engine)
    # Buffers grow during the first fifth of the epochs, so compare the last fifth with the second.
    fifth = epochs // 5
    early, late = statistics.median(peaks[fifth : 2 * fifth]), statistics.median(peaks[-fifth:])
    growth = late / early - 1
    return {
        f"the peak is {max(peaks):.0f} MB; the limit is {LIMIT_MB}": max(peaks) < LIMIT_MB,
        f"from {early:.0f} MB in the second fifth of the epochs to {late:.0f} MB in the last "
        f"({growth:+.1%}); flat is at most {GROWTH_ALLOWED:+.0%}": growth <= GROWTH_ALLOWED,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--large", action="store_true", help="12 megapixels, batch 128, 2 threads")
    flags = parser.parse_args()
    if flags.epochs < 5:
        parser.error("--epochs must be at least 5")
    with scratch_folder() as scratch:
        if flags.large:
            checks = check_large(flags.photos, scratch, flags.engine)
        else:
            checks = check_growth(flags.photos, flags.epochs, flags.engine)
    for claim, passed in checks.items():
        print(f"{'PASS' if passed else 'FAIL'}: {claim}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    exit_with(main)
