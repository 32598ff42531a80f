"""Getting a job's pixels for the tuned CPU engine: from the cache, or by decoding only the crops.

libjpeg-turbo decodes the baseline JPEGs. DALI decodes all other images.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from feedline_loader.engines.cpu.cache import CacheOwner, ImageCache
from feedline_loader.engines.cpu.libjpeg import decode_and_resample
from feedline_loader.engines.cpu.reduced import decode_reduced, reduction_factors, scale_down
from feedline_loader.engines.cpu.transform import KernelPass, resample_to_uint8
from feedline_loader.engines.dali.decoding import decode_windows
from feedline_loader.engines.dali.pipelines import PipelinePool
from feedline_loader.engines.decode_memory import window_bytes
from feedline_loader.engines.scanner import Scanner
from feedline_loader.images.jpeg import pixels_depend_on_window
from feedline_loader.images.splicing import EntryPoints, splice
from feedline_loader.planning.steps import (
    Array,
    ImageJob,
    OutputFormat,
    Points,
    Rects,
    Resample,
    areas,
    rects,
)
from feedline_loader.row_errors import BadRows
from feedline_protocol.ops import Decode


@dataclass
class DecodePlan:
    """Where each image of a job comes from. Every list and array has one item per row."""

    job: ImageJob
    op: Decode
    images: list[Any]
    """From the cache, or None until decoded."""
    is_missing: NDArray[np.bool_]
    windows: Rects
    """The part of each image to decode."""
    factors: Array
    """By how much to shrink each image while decoding."""
    will_cache: NDArray[np.bool_]
    keys: list[bytes]
    entry_points: list[Any]

    def decoded_bytes(self) -> Array:
        return window_bytes(self.windows, self.op.channels) * self.is_missing

    def job_if_all_cached(self) -> ImageJob | None:
        """An equivalent job on the cached arrays, unless some image has to be decoded."""
        if self.is_missing.any():
            return None
        if step := _cacheable_crop(self.job):
            return _job_on_crops(self.job, self.images, step)
        return ImageJob(self.images, None, self.job.views, self.job.sizes)


class CachedDecoder:
    """Turns one recipe's jobs on encoded files into equivalent jobs on decoded arrays."""

    def __init__(self, pool: PipelinePool, scanner: Scanner, cache: ImageCache | None) -> None:
        self._pool = pool
        self.scanner = scanner
        self.cache = cache
        self._owner = cache.new_owner() if cache else CacheOwner()

    def plan(self, job: ImageJob, op: Decode, points: EntryPoints | None = None) -> DecodePlan:
        """Look up the whole job in the cache, and scan the other files. Raises BadRows.

        `points` are the files' entry points, if the job has been scanned already.
        """
        count = len(job)
        plan = DecodePlan(
            job,
            op,
            images=[None] * count,
            is_missing=np.ones(count, bool),
            windows=job.window_to_decode(),
            factors=reduction_factors(job) if op.reduced else np.ones(count, np.int64),
            will_cache=np.zeros(count, bool),
            keys=[],
            entry_points=list(points or [None] * count),
        )
        if self.cache is not None:
            self._look_up(plan, job.images, self.cache)
        if not (rows := np.flatnonzero(plan.is_missing).tolist()):
            return plan  # A cached image passed the scan before it was decoded.
        # Decoding picks single rows, which is faster from a list than from `Blobs`.
        plan.job = replace(job, images=(files := list(job.images)))
        if not points:
            try:
                _scatter(self.scanner.entry_points(_take(files, rows)), plan.entry_points, rows)
            except BadRows as bad:
                raise BadRows({rows[at]: reason for at, reason in bad.reasons.items()}) from None
        return plan

    def _look_up(self, plan: DecodePlan, files: Sequence[Any], cache: ImageCache) -> None:
        job, op = plan.job, plan.op
        if step := _cacheable_crop(job):
            plan.keys = cache.keys(files, (op, step.filter), step.window, step.box, step.size)
            plan.images, found = cache.get(plan.keys, self._owner)
            plan.is_missing = ~found
            return
        plan.keys = cache.keys(files, op)
        # A reduced decode has other pixels than the whole image, so it bypasses the cache.
        rows = np.flatnonzero(plan.factors == 1).tolist()
        images, found = cache.get(_take(plan.keys, rows), self._owner)
        _scatter(images, plan.images, rows)
        plan.is_missing[rows] = ~found
        has_room = cache.has_room(areas(job.sizes) * op.channels)
        for row in np.flatnonzero(plan.is_missing & has_room & (plan.factors == 1)).tolist():
            if not pixels_depend_on_window(files[row]):
                plan.will_cache[row] = True
                plan.windows[row] = (0, 0, *job.sizes[row])

    def decode(self, plan: DecodePlan, chunk: slice) -> ImageJob:
        """The job for some rows of the plan. Threads may decode different chunks at once."""
        job, images = plan.job.select(chunk), plan.images[chunk]
        missing = np.flatnonzero(plan.is_missing[chunk])
        origins, factors = np.zeros((len(job), 2), np.int64), plan.factors[chunk]
        if missing.size:
            decoded, origins[missing] = self._decode_rows(plan, missing + chunk.start)
            _scatter(decoded, images, missing.tolist())

        def adapt(step: Resample) -> Resample:
            return scale_down(step.relative_to(origins), factors)

        if self.cache is None:
            return _job_on_arrays(job, images, adapt)
        keys = plan.keys[chunk]
        if not (step := _cacheable_crop(job)):
            if rows := np.flatnonzero(plan.will_cache[chunk]).tolist():
                self.cache.add([(keys[row], images[row].copy()) for row in rows], self._owner)
            return _job_on_arrays(job, images, adapt)
        # Cache the resized crops, not whole images. Flips may be random, so apply them later.
        if rows := missing.tolist():
            unflipped = replace(adapt(step).select(rows), flips=None)
            crops = resample_to_uint8(_take(images, rows), unflipped)
            self.cache.add(zip(_take(keys, rows), crops, strict=True), self._owner)
            _scatter(crops, images, rows)
        return _job_on_crops(job, images, step)

    def _decode_rows(self, plan: DecodePlan, rows: Array) -> tuple[list[Any], Points]:
        """The rows' pixels, and where the top left corner of each lies in its whole image."""
        images: list[Any] = [None] * len(rows)
        origins = np.zeros((len(rows), 2), np.int64)
        for at in np.flatnonzero(plan.factors[rows] > 1).tolist():
            row = rows[at]
            if reduced := decode_reduced(plan.job.images[row], plan.op, int(plan.factors[row])):
                images[at], origins[at] = reduced
            else:
                plan.factors[row] = 1
        if (rest := np.flatnonzero(plan.factors[rows] == 1)).size:
            _scatter(self._decode_crops(plan, rows[rest]), images, rest.tolist())
            origins[rest] = plan.windows[rows[rest], :2]
        return images, origins

    def _decode_crops(self, plan: DecodePlan, chosen: Array) -> list[Any]:
        op, windows, rows = plan.op, plan.windows[chosen], chosen.tolist()
        files, points = _take(plan.job.images, rows), _take(plan.entry_points, rows)
        images: list[Any] = [None] * len(files)
        rows = list(range(len(files)))
        if points.count(None) < len(points):
            crop = Resample(windows, windows.astype(np.float64), windows[:, 2:] - windows[:, :2])
            images = [np.empty((*size, op.channels), np.uint8) for size in crop.size.tolist()]
            uint8 = OutputFormat.uint8(op.channels)
            rows, _ = decode_and_resample(files, points, op.exif, KernelPass(crop), uint8, images)
        if rows:  # DALI also decides whether a file that libjpeg refused is a bad sample.
            sizes, windows = plan.job.sizes[chosen[rows]], windows[rows]
            files, kept = splice(_take(files, rows), _take(points, rows), sizes, windows, op.exif)
            inside = windows - rects(kept[:, :2], kept[:, :2])
            _scatter(decode_windows(self._pool, op, files, inside), images, rows)
        return images


def _take(items: Sequence[Any], rows: list[int]) -> list[Any]:
    """The items at `rows`, which are in order and distinct."""
    return list(items) if len(rows) == len(items) else [items[row] for row in rows]


def _scatter(values: Sequence[Any], target: list[Any], rows: list[int]) -> None:
    """The inverse of `_take`."""
    if len(rows) == len(target):
        target[:] = values
        return
    for row, value in zip(rows, values, strict=True):
        target[row] = value


def _cacheable_crop(job: ImageJob) -> Resample | None:
    """The first step of the job's only view, if it is a non-random resize to uint8."""
    step, *others = (view.first_resample for view in job.views.values())
    return None if others or step.is_random or step.gives_floats or step.filter is None else step


def _job_on_crops(job: ImageJob, crops: list[Any], step: Resample) -> ImageJob:
    only_flips = replace(Resample.whole(step.size), flips=step.flips)
    return _job_on_arrays(job, crops, lambda _: only_flips)


def _job_on_arrays(
    job: ImageJob, images: list[Any], adapt_first_step: Callable[[Resample], Resample]
) -> ImageJob:
    views = {
        name: replace(view, steps=(adapt_first_step(view.first_resample), *view.steps[1:]))
        for name, view in job.views.items()
    }
    return ImageJob(images, None, views, job.sizes)
