"""Fuzz the CPU kernel under AddressSanitizer and UndefinedBehaviorSanitizer.

Builds the kernel with GCC in a temporary folder and feeds it odd sizes, strides, windows, boxes
and addresses. The AVX2 and portable code must give the same bytes, and match Pillow on its filters
and NumPy on padding. JPEG sources, some with wrong entry points or windows, must give the pixels of
their decoded arrays or be skipped. Warps must be within one level of Pillow's, and sharpening and
spreading levels must match Pillow.

    python benchmarks/fuzz/kernel.py --seconds 60 --seed 0
"""

import io
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import sanitizers
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps, _imaging

from feedline_loader.images.splicing import NO_STORE, scan

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.jpegs import random_jpeg, random_window

PILLOW_FILTERS = {
    "nearest": Image.Resampling.NEAREST,
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
}
FILTERS = [*PILLOW_FILTERS, "bilinear_opencv"]
PADDING_MODES = ["constant", "edge", "reflect", "symmetric"]
FILL = 114


@dataclass(frozen=True)
class Case:
    source: NDArray[np.uint8] = field(repr=False)
    window: tuple[int, int, int, int]
    box: tuple[float, float, float, float]
    """Relative to the window."""
    padding: str | None
    size: tuple[int, int]
    flip: int
    filter: str
    dtype: str
    planar: bool
    scale: NDArray[np.float32]
    shift: NDArray[np.float32]
    output_offset: int


def draw_sides(random: np.random.Generator) -> tuple[int, int]:
    limits = [(4, 4), (40, 40), (40, 40), (140, 140), (400, 400), (5, 3000), (3000, 5)]
    height, width = random.integers(1, limits[random.integers(len(limits))], endpoint=True)
    return int(height), int(width)


def draw_source(random: np.random.Generator) -> NDArray[np.uint8]:
    """A view whose first and last pixels border memory that the sanitizer guards."""
    height, width = draw_sides(random)
    channels = int(random.choice([1, 3]))
    stride = width * channels + int(random.choice([0, 1, 13]))
    memory = random.integers(0, 256, (height - 1) * stride + width * channels, np.uint8)
    if random.random() < 0.3:  # Black and white drive the sums to their extremes.
        memory = memory // 128 * 255
    view = np.ndarray((height, width, channels), np.uint8, memory, 0, (stride, channels, 1))
    return view[::-1] if random.random() < 0.2 else view


def draw_interval(random: np.random.Generator, size: int, whole: bool) -> tuple[float, float]:
    if whole:
        first = int(random.integers(size))
        return first, int(random.integers(first, size)) + 1
    begin, end = sorted(random.uniform(0, size, 2))
    intervals = [(begin, end), (0, size), (-1e-6, size + 0.4), (begin, size), (0, end)]
    slivers = [(begin, begin + 1e-9), (size - 1e-9, size), (0, 1e-300)]
    choices = slivers if random.random() < 0.05 else intervals
    return choices[random.integers(len(choices))]


def draw_case(random: np.random.Generator) -> Case:
    source = draw_source(random)
    height, width, channels = source.shape
    window = (0, 0, height, width)
    if has_window := random.random() < 0.3:
        (y0, y1), (x0, x1) = draw_interval(random, height, True), draw_interval(random, width, True)
        window, height, width = (int(y0), int(x0), int(y1), int(x1)), int(y1 - y0), int(x1 - x0)
    plain_crop = random.random() < 0.3
    whole = plain_crop or has_window  # Adding the window's corner would round a fractional box.
    top, bottom = draw_interval(random, height, whole or random.random() < 0.2)
    left, right = draw_interval(random, width, whole or random.random() < 0.2)
    padding = str(random.choice(PADDING_MODES)) if plain_crop and random.random() < 0.5 else None
    if padding:
        top, left = random.integers(-40, (height + 20, width + 20)).tolist()
        bottom, right = np.add((top, left), draw_sides(random)).tolist()
    magnitude = np.float32(10 ** random.uniform(-9, 4))
    scale, shift = random.standard_normal((2, channels), np.float32) * magnitude
    offsets = [0, 4 * int(random.integers(16)), int(random.integers(64))]
    return Case(
        source=source,
        window=window,
        box=(top, left, bottom, right),
        padding=padding,
        size=(int(bottom - top), int(right - left)) if plain_crop else draw_sides(random),
        flip=int(random.integers(4)),
        filter=str(random.choice(FILTERS)),
        dtype=str(random.choice(["uint8", "float16", "float32"])),
        planar=bool(random.integers(2)),
        scale=scale,
        shift=shift,
        output_offset=int(random.choice(offsets)),
    )


def kernel_output(kernel: ModuleType, case: Case, portable: bool) -> bytes:
    channels = case.source.shape[2]
    shape = (channels, *case.size) if case.planar else (*case.size, channels)
    length = case.output_offset + int(np.prod(shape)) * np.dtype(case.dtype).itemsize
    memory = np.full(length, 0xAA, np.uint8)
    output = np.ndarray(shape, case.dtype, memory, case.output_offset)
    boxes = np.array([case.box], float) + case.window[:2] * 2
    flips = np.array([[case.flip & 2, case.flip & 1]], bool)
    images = [case.source], np.array([case.window]), boxes, flips, output[None]
    settings = case.filter, case.scale, case.shift, case.planar, case.padding, FILL
    kernel.resample(*images, *settings, portable=portable)
    assert (memory[: case.output_offset] == 0xAA).all(), "wrote before the output"
    return output.tobytes()


def resized_by_pillow(source: NDArray[np.uint8], case: Case) -> NDArray[Any] | None:
    """None where Pillow has no answer: another filter, or a box too thin for its precision."""
    height, width, channels = source.shape
    top, left, bottom, right = np.clip(case.box, 0, [height, width] * 2).tolist()
    if case.filter not in PILLOW_FILTERS or min(bottom - top, right - left) < 1e-3:
        return None
    method = PILLOW_FILTERS[case.filter]
    image = Image.fromarray(source[..., 0] if channels == 1 else source)
    # One axis at a time, because Pillow 13 takes the vertical pass first for some shapes.
    image = image.resize((case.size[1], height), method, (left, 0, right, height))
    image = image.resize(case.size[::-1], method, (0, top, image.width, bottom))
    return np.asarray(image).reshape(*case.size, channels)


def padded_by_numpy(source: NDArray[np.uint8], case: Case) -> NDArray[Any]:
    top, left, bottom, right = map(int, case.box)
    margins = np.maximum([(-top, bottom), (-left, right), (0, 0)], 0)
    options: dict[str, Any] = {"mode": case.padding}
    if case.padding == "constant":
        options["constant_values"] = FILL
    padded: NDArray[Any] = np.pad(source, margins, **options)
    return padded[max(top, 0) :, max(left, 0) :][: case.size[0], : case.size[1]]


def expected_output(case: Case) -> bytes | None:
    top, left, bottom, right = case.window
    source = case.source[top:bottom, left:right]
    pixels = padded_by_numpy(source, case) if case.padding else resized_by_pillow(source, case)
    if pixels is None:
        return None
    pixels = pixels[:: -1 if case.flip & 2 else 1, :: -1 if case.flip & 1 else 1]
    if case.dtype != "uint8":
        with np.errstate(over="ignore"):
            pixels = (pixels * case.scale + case.shift).astype(case.dtype)
    return (pixels.transpose(2, 0, 1) if case.planar else pixels).tobytes()


def check_jpeg(kernel: ModuleType, random: np.random.Generator) -> None:
    file = np.frombuffer(random_jpeg(random), np.uint8).copy()
    whole = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB"))
    (points,) = scan([file]).entry_points
    window = np.array(random_window(random, whole.shape[:2]))
    noise = np.frombuffer(random.bytes(len(points)), np.uint64) >> int(random.choice([0, 16, 31]))
    wrong = (np.frombuffer(points, np.uint64) ^ noise).tobytes()
    windows = np.array([window, window, window + whole.shape[0]])
    # Only what the filter reads is decoded, so the box is often much smaller than the window.
    is_whole = random.random() < 0.3
    box = np.transpose([draw_interval(random, side, is_whole) for side in window[2:] - window[:2]])
    boxes = np.tile(windows[:, :2], 2) + box.ravel().astype(float)
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1e-9)
    size = box[1] - box[0] if is_whole and random.random() < 0.5 else random.integers(1, 60, 2)
    actual, expected = np.zeros((3, *size, 3), np.uint8), np.zeros((1, *size, 3), np.uint8)
    settings = (str(random.choice(FILTERS)), (1, 1, 1), (0, 0, 0), False)
    flips = random.random((3, 2)) < 0.5
    kernel.resample([whole], windows[:1], boxes[:1], flips[:1], expected, *settings)
    jpegs = {"entry_points": [points, wrong, points], "exif": True}
    skipped, _ = kernel.resample([file] * 3, windows, boxes, flips, actual, *settings, **jpegs)
    assert skipped in ([2], [1, 2])
    assert np.array_equal(actual[:1], expected)
    # Without a store, a file that has entry points needs a scan, which skips the whole batch.
    actual[:] = 0
    skipped, _ = kernel.resample(
        [file] * 3, windows, boxes, flips, actual, *settings, exif=True, store=NO_STORE
    )
    assert skipped == ([0, 1, 2] if len(points) else [2])
    assert len(points) or np.array_equal(actual[:1], expected)
    grey, settings = np.zeros((3, 9, 40, 1), np.uint8), ("nearest", (1,), (0,), False)
    jpegs["exif"] = random.random() < 0.5
    kernel.resample([file] * 3, windows, boxes, None, grey, *settings, **jpegs)


def check_adjustments(kernel: ModuleType, random: np.random.Generator) -> None:
    (height, width), channels = random.integers(1, 80, 2), random.choice([1, 3])
    low, high = np.sort(random.integers(0, 256, 2))
    source = random.integers(low, high, (height, width, channels), np.uint8, endpoint=True)
    matrix, is_bicubic = random.normal(0, [1, 1, 30, 1, 1, 30]).tolist(), random.random() < 0.5
    output = np.empty_like(source)
    kernel.warp(source, output, matrix, is_bicubic, FILL)
    image = Image.fromarray(source[..., 0] if channels == 1 else source)
    method = PILLOW_FILTERS["bicubic" if is_bicubic else "bilinear"]
    fill = (FILL,) * channels
    expected = image.transform(image.size, Image.Transform.AFFINE, matrix, method, fillcolor=fill)
    assert np.abs(output.astype(int) - np.atleast_3d(expected)).max() <= 1
    matrix[random.integers(6)] = random.choice([np.nan, np.inf, -1e300, 2.0**31])
    kernel.warp(source, output, matrix, is_bicubic, FILL)
    factor = random.uniform(0, 3)
    for function, argument, expected in (
        (kernel.sharpen, factor, ImageEnhance.Sharpness(image).enhance(factor)),
        (kernel.spread_levels, False, ImageOps.autocontrast(image)),
        (kernel.spread_levels, True, ImageOps.equalize(image)),
    ):
        function(source, output, argument)
        assert output.tobytes() == expected.tobytes(), (function, argument)


def fuzz(kernel: ModuleType, seed: int, seconds: float) -> None:
    assert kernel.load_libjpeg(os.fsencode(_imaging.__file__))
    deadline, count = time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        case = draw_case(np.random.default_rng([seed, count]))
        label = f"seed {seed}, case {count}, source {case.source.shape}: {case}"
        fastest = kernel_output(kernel, case, portable=False)
        assert fastest == kernel_output(kernel, case, portable=True), (
            f"AVX2 and portable differ at {label}"
        )
        assert expected_output(case) in (None, fastest), f"Pillow or NumPy differs at {label}"
        check_adjustments(kernel, np.random.default_rng([seed, count]))
        if count % 2 == 0:
            check_jpeg(kernel, np.random.default_rng([seed, count]))
        count += 1
    print(f"{count} cases passed ({kernel.simd} against portable, seed {seed})")


if __name__ == "__main__":
    sanitizers.run(fuzz, "_kernel", "kernel/*.c", "splice/[!m]*.c", "headers/jpeg.c")
