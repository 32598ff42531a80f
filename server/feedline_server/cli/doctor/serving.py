"""Acceptance checks on a real server: its pixels, its handling of damaged images, its memory."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from feedline import FeedlineWarning, Loader, Recipe, presets, sources
from feedline_loader.engines.check.jpegs import FORMS, make_jpeg
from feedline_loader.engines.check.pixels import Difference
from feedline_loader.engines.cuda_driver import Gpu
from feedline_loader.planning.steps import Array
from feedline_server.cli.common.terminal import format_bytes
from feedline_server.cli.doctor.finding import Finding, Status

_MAX_MEMORY, _MAX_MEMORY_GROWTH = 4 << 30, 64 << 20
_REPEATS_PER_PASS, _MAX_PASSES = 20, 4
_HUFFMAN_TABLE = b"\xff\xc4"


def server_options(gpu: int | None) -> dict[str, Any]:
    return {"device": "cpu", "engine": "dali"} if gpu is None else {"device": f"gpu:{gpu}"}


def check_serving(gpu: int | None, photos: str, batch_size: int, scratch: str) -> list[Finding]:
    used_memory = _host_memory if gpu is None else _gpu_memory_meter(gpu)
    memory_before = used_memory()
    training = presets.imagenet_train(photos, batch_size=batch_size)
    # Without a share window, the server computes a repeated batch again.
    common = {"cache_dir": f"{scratch}/cache", "share_window": 0}
    with _private_server(training, server_options(gpu) | common) as server:
        memory = _check_memory(training, server, lambda: used_memory() - memory_before)
        files = _write_files(Path(scratch), [make_jpeg(f, seed) for seed in (0, 1) for f in FORMS])
        with _private_server(_recipe(files), {"device": "cpu"} | common) as cpu_server:
            pixels = _check_pixels(files, server, cpu_server)
        return [pixels, _check_batch_sizes(files, server), _check_damage(files, server), memory]


@contextmanager
def _private_server(recipe: Recipe, options: dict[str, Any]) -> Iterator[str]:
    """The server's address."""
    with Loader(recipe, server_options=options) as loader:
        next(iter(loader))
        yield next(iter(loader.stats()["batches_by_server"]))


def _check_pixels(files: list[Path], server: str, cpu_server: str) -> Finding:
    recipe = _recipe(files)
    difference = Difference.between(_images(recipe, server), _images(recipe, cpu_server))
    return Finding("Training batch", _status(difference.is_small), str(difference))


def _check_batch_sizes(files: list[Path], server: str) -> Finding:
    """A GPU divides each batch between two decoders, which need not agree bit for bit."""
    alone, together = (_images(_recipe(files, size), server) for size in (1, len(files)))
    difference = Difference.between(alone, together)
    if difference.image == 0:
        return Finding("Batch size", "ok", "an image has the same pixels alone and in a batch")
    detail = f"an image alone differs from itself in a batch by {difference.image:.2f} levels"
    return Finding("Batch size", "note" if difference.is_small else "problem", detail)


def _check_damage(files: list[Path], server: str) -> Finding:
    """Damaged images must be skipped, and must leave the rest of their batch alone."""
    baseline, progressive = make_jpeg("4:2:0", 0), make_jpeg("progressive", 0)
    damaged = [
        baseline[: len(baseline) // 2],
        _with_invalid_table(baseline),
        # The server reads only the start of a progressive file, so this one reaches the decoder.
        _with_invalid_table(progressive),
    ]
    all_files = files + _write_files(files[0].parent / "damaged", damaged)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FeedlineWarning)
        with Loader(_recipe(all_files), server) as loader:
            (batch,) = loader
    if batch.ids.tolist() != list(range(len(files))):
        detail = f"a batch of {len(files)} good and {len(damaged)} damaged images kept"
        return Finding("Damaged images", "problem", f"{detail} the rows {batch.ids.tolist()}")
    difference = Difference.between(batch["image"], _images(_recipe(files), server))
    detail = f"{len(damaged)} skipped; the others change by {difference.image:.2f} levels"
    return Finding("Damaged images", _status(difference.is_small), detail)


def _check_memory(recipe: Recipe, server: str, used_memory: Callable[[], int]) -> Finding:
    """A leak adds memory in every pass, but the server's buffers stop growing.

    DALI's pool grows by up to 64 MiB at a time, whenever more batches overlap than ever before. So
    one late step is no leak, and the check goes on until a pass adds less than that.
    """
    used = []
    with Loader(recipe, server, repeat=_REPEATS_PER_PASS) as loader:
        for _ in range(_MAX_PASSES):
            loader.set_epoch(0)
            batches = sum(1 for _ in loader)
            used.append(used_memory())
            if len(used) > 1 and used[-1] - used[-2] < _MAX_MEMORY_GROWTH:
                break
    growth = max(0, used[-1] - used[-2])
    detail = (
        f"{format_bytes(max(used))} on the device (limit: {format_bytes(_MAX_MEMORY)}), which grew "
        f"by {format_bytes(growth)} in {batches} batches; {format_bytes(_host_memory())} on "
        "the host"
    )
    if max(used) <= _MAX_MEMORY and growth < _MAX_MEMORY_GROWTH:
        return Finding("Memory", "ok", detail)
    fix = "Other programs' GPU memory counts too, so repeat the run on an idle GPU."
    return Finding("Memory", "problem", detail, fix)


def _gpu_memory_meter(index: int) -> Callable[[], int]:
    gpu = Gpu(index)
    return lambda: gpu.total_memory - gpu.free_memory()


def _host_memory() -> int:
    """The resident memory of the servers that this process has started."""
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))


def _with_invalid_table(jpeg: bytes) -> bytes:
    """The last Huffman table claims 255 codes of one bit."""
    count_at = jpeg.rindex(_HUFFMAN_TABLE) + 5
    return jpeg[:count_at] + b"\xff" + jpeg[count_at + 1 :]


def _write_files(folder: Path, contents: list[bytes]) -> list[Path]:
    folder.mkdir(exist_ok=True)
    paths = [folder / f"{number}.jpg" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    return paths


def _recipe(files: list[Path], batch_size: int | None = None) -> Recipe:
    """Training crops of the files, in order. By default, all are in one batch."""
    return presets.imagenet_train(
        sources.Items(tuple(map(str, files)), (0,) * len(files)),
        batch_size=batch_size or len(files),
        dtype="uint8",
        layout="HWC",
        shuffle=False,
        on_error="skip",
    )


def _images(recipe: Recipe, server: str) -> Array:
    with Loader(recipe, server) as loader:
        return np.concatenate([batch["image"] for batch in loader])


def _status(has_passed: bool) -> Status:
    return "ok" if has_passed else "problem"
