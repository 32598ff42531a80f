"""Finding out which decoder ran, from the log of nvImageCodec, the library that DALI decodes with.

nvImageCodec silently passes an image to the next decoder if the first cannot take it, and has no
other way to report that.
"""

import re
from collections import Counter

VERBOSE = {"DALI_NVIMGCODEC_LOG_LEVEL": "4"}
"""The environment variable that makes a process print the log."""

_HARDWARE_DECODER = "nvjpeg_hw_decoder"


def count_decoders(log: str) -> Counter[str]:
    """How many images each decoder produced. Batches must have been decoded one after another."""
    counts = Counter[str]()
    _, *batches = re.split(r"\] decode num_samples=(\d+)", log)
    for size, lines in zip(batches[::2], batches[1::2], strict=True):
        # An image that a decoder fails on is logged again, by the next decoder.
        attempts = re.findall(r"(\w+_decoder) (?:decode|process) #(\d+)", lines)
        by_row = {row: decoder for decoder, row in attempts}
        counts.update(by_row.values())
        # The hardware decoder takes its images all at once, and logs none of them.
        counts[_HARDWARE_DECODER] += int(size) - len(by_row)
    return +counts


def share_on_cpu(decoders: Counter[str]) -> float:
    on_cpu = sum(count for name, count in decoders.items() if not name.startswith("nvjpeg"))
    return on_cpu / max(1, decoders.total())
