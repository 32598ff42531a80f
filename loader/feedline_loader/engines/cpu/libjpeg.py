"""Decoding JPEGs inside the kernel, with the libjpeg-turbo that comes with Pillow."""

import os
from collections.abc import Sequence
from typing import Any

from PIL import _imaging, features

from feedline_loader.engines.cpu import _kernel
from feedline_loader.engines.cpu.transform import KernelPass, Seconds, Threads, run_kernel
from feedline_loader.images.splicing import EntryPoints
from feedline_loader.planning.steps import Output, OutputFormat
from feedline_loader.storage.entry_point_store import StoreHandle

IS_AVAILABLE = bool(
    # The original libjpeg gives other pixels than libjpeg-turbo, which is also DALI's decoder.
    features.check_feature("libjpeg_turbo") and _kernel.load_libjpeg(os.fsencode(_imaging.__file__))
)


def decode_and_resample(
    files: Sequence[Any],
    entry_points: EntryPoints | None,
    exif: bool,
    kernel_pass: KernelPass,
    output_format: OutputFormat,
    output: Output,
    threads: Threads | None = None,
    store: StoreHandle | None = None,
) -> tuple[list[int], Seconds]:
    """Returns the rows that DALI must decode instead, and the time taken."""
    if not IS_AVAILABLE:
        return list(range(len(files))), (0.0, 0.0)
    return run_kernel(files, kernel_pass, output_format, output, entry_points, exif, threads, store)
