"""Fuzz the JPEG scanner and splicer under the address and undefined-behaviour sanitizers.

A mutated file that the scanner calls intact must splice to the pixels of a whole decode. One whose
tables it calls invalid, or whose data it says ends early, must fail libjpeg-turbo's strict decode.
Wrong entry points and wrong windows must cause no invalid memory access.

    python benchmarks/fuzz/jpeg.py --seconds 60 --seed 0
"""

import sys
import time
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import sanitizers
import simplejpeg

from feedline_loader.images import splicing
from feedline_loader.images.splicing import Outcome

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.jpegs import random_jpeg, random_window
from support.mutation import corrupt_bytes

MUTATIONS_PER_FILE = 50
MAX_DECODED_PIXELS = 1 << 20


def mutated(jpeg: bytes, random: Random) -> bytes:
    """Changes one place in the tables, the frame, the scan's header or the coded data."""
    start = jpeg.rindex(b"\xff" + random.choice([b"\xdb", b"\xc0", b"\xc4", b"\xda", b"\xda"]))
    stop = start + random.choice([20, 200, len(jpeg)])
    changed = jpeg[:start] + corrupt_bytes(jpeg[start:stop], random) + jpeg[stop:]
    is_cut = random.random() < 0.05
    return changed[: random.randint(start, len(jpeg))] + b"\xff\xd9" if is_cut else changed


def decoded(file: Any) -> Any:
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(file)
        return simplejpeg.decode_jpeg(file) if height * width < MAX_DECODED_PIXELS else None
    except (ValueError, KeyError):
        return None


def check(data: bytes, random: np.random.Generator) -> str:
    # Memory of the exact size, so that AddressSanitizer sees a read of one byte too many.
    file = np.frombuffer(data, np.uint8).copy()
    (points,), (outcome,), _ = splicing.scan([file])
    whole = decoded(data)
    if outcome in (Outcome.BAD_TABLE, Outcome.ENDS_EARLY):
        assert whole is None, data
    if not points:
        return Outcome(outcome).name
    top, left, bottom, right = random_window(random, (99, 99) if whole is None else whole.shape[:2])
    window = np.array([[top, left, bottom, right]])
    (spliced,), ((y, x, *_),) = splicing.splice([file], [points], 0, window, False)
    if whole is not None and spliced is not file:
        crop = simplejpeg.decode_jpeg(spliced)[top - y : bottom - y, left - x : right - x]
        assert np.array_equal(crop, whole[top:bottom, left:right]), (data, window)

    noise = np.frombuffer(random.bytes(len(points)), np.uint64) >> int(random.choice([0, 16, 31]))
    wrong = (np.frombuffer(points, np.uint64) ^ noise).tobytes()
    splicing.splice([file] * 2, [wrong, points], 0, np.vstack([window, window[:, ::-1] - 1]), True)
    return "INTACT and compared" if whole is not None and spliced is not file else "INTACT"


def fuzz(native: Any, seed: int, seconds: float) -> None:
    vars(splicing).update(_splice=native, HAS_EXTENSION=True)
    generator, random, outcomes = np.random.default_rng(seed), Random(seed), Counter[str]()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        jpeg = random_jpeg(generator)
        files = [jpeg, *(mutated(jpeg, random) for _ in range(MUTATIONS_PER_FILE))]
        outcomes.update(check(file, generator) for file in files)
        native.digest([np.zeros(random.randrange(200), np.uint8)], seed)
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:>10,} {outcome}")


if __name__ == "__main__":
    sanitizers.run(fuzz, "_splice", "splice/*.c", "headers/jpeg.c")
