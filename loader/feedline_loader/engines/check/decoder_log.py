"""Finding out which decoder ran, from the log of nvImageCodec, the library that DALI decodes with.

nvImageCodec silently passes an image to the next decoder if the first cannot take it, and has no
other way to report that.
"""

import re
from collections import Counter

VERBOSE = {"DALI_NVIMGCODEC_LOG_LEVEL": "4"}
"""The environment variable that makes a process print the log."""

HARDWARE_DECODER = "nvjpeg_hw_decoder"
_CUDA_DECODER = "nvjpeg_cuda_decoder"


def count_decoders(log: str, separator: str) -> list[Counter[str]]:
    """How many images each decoder decoded, for the part of the log after each separator."""
    has_hardware = f"create {HARDWARE_DECODER}" in log
    counts = []
    for part in log.split(separator)[1:]:
        # The lines of several threads run into each other, so the images' numbers are unreliable.
        decoders = Counter(re.findall(r": (\w+_decoder) (?:decode|process) #", part))
        images = sum(map(int, re.findall(r"(?<!:)decode num_samples=(\d+)", part)))
        unlogged = images - decoders.total()
        if images and unlogged < 0:
            # An image that the CUDA decoder fails on is logged again by the CPU's decoder.
            decoders[_CUDA_DECODER] += unlogged
        elif has_hardware:
            # The hardware decoder takes its images all at once, and logs none of them.
            decoders[HARDWARE_DECODER] += unlogged
        counts.append(+decoders)
    return counts


def share_on_cpu(decoders: Counter[str]) -> float:
    on_cpu = sum(count for name, count in decoders.items() if not name.startswith("nvjpeg"))
    return on_cpu / max(1, decoders.total())
