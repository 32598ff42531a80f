"""Assigns every sample to an aspect-ratio bucket, when a recipe is opened."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np
from numpy.typing import NDArray

from feedline_loader.batch.pixels import DecodeOp, load_images
from feedline_loader.batch.reading import AdaptiveReader
from feedline_loader.planning.draws import Draws
from feedline_loader.planning.steps import Sizes
from feedline_loader.row_errors import BadRows
from feedline_loader.sources.base import Column, short_digest
from feedline_loader.sources.sampling.values import WEIGHT, ValueReader
from feedline_loader.storage.object_store.client import map_concurrently
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.roots import Roots
from feedline_loader.storage.versions import current_version
from feedline_protocol.errors import AccessError, SourceError
from feedline_protocol.keyed import Ids
from feedline_protocol.ops import AspectBuckets, Decode, RawPixels
from feedline_protocol.recipe import Field, Recipe

_ROWS_PER_READ = 64


def assign_buckets(reader: ValueReader, recipe: Recipe) -> NDArray[np.uint8] | None:
    """For each sample, the index of its size in the recipe's `AspectBuckets`, if there is one."""
    for field in recipe.fields:
        for op in field.ops:
            if isinstance(op, AspectBuckets):
                sizes = [_image_sizes(part, field, op) for part in reader.parts()]
                return nearest_buckets(np.concatenate(sizes), np.array(op.sizes))
    return None


def nearest_buckets(images: Sizes, sizes: Sizes) -> NDArray[np.uint8]:
    """An image of size 0, which could not be read, joins the largest bucket."""
    ratios = sizes[:, 1] / sizes[:, 0]
    ascending = np.argsort(ratios).astype(np.uint8)
    # Not logarithms, whose rounding differs between machines: all servers must agree.
    bounds = np.sqrt(ratios[ascending[:-1]] * ratios[ascending[1:]])
    buckets = ascending[np.searchsorted(bounds, images[:, 1] / np.maximum(images[:, 0], 1))]
    is_known = images.all(axis=1)
    buckets[~is_known] = np.bincount(buckets[is_known], minlength=1).argmax()
    return np.asarray(buckets)


def _image_sizes(reader: ValueReader, field: Field, op: AspectBuckets) -> Sizes:
    source, column, decode = reader.source, field.column or field.name, field.ops[0]
    assert isinstance(decode, Decode | RawPixels)
    for name in (column, *decode.extra_columns()):
        source.require(name)
    if op.size_columns:
        sides = [reader.read(name, WEIGHT, "size_columns") for name in op.size_columns]
        sizes: Sizes = np.nan_to_num(np.stack(sides, axis=1)).clip(0, 2**31).astype(np.int64)
    elif source.runs_code:  # Nothing tells whether the code still gives the same images.
        return _measure(reader, column, decode, np.arange(source.count))
    else:
        sizes = _measure_or_load(reader, column, decode)
    # A column may have gaps, and the cache may hold a read that failed only once.
    unknown = np.flatnonzero(~sizes.all(axis=1))
    sizes[unknown] = _measure(reader, column, decode, unknown)
    return sizes


def _measure_or_load(reader: ValueReader, column: str, decode: DecodeOp) -> Sizes:
    """The sizes of all images, which are cached until any of the source's files changes."""
    source, ids = reader.source, np.arange(reader.source.count)
    spec = msgspec.structs.replace(reader.spec, split=None)
    key = msgspec.json.encode([spec, column, decode, source.listing_digest, source.content_digest])
    paths = source.image_paths(ids) or list(map(str, source.shard_paths()))
    stamp = np.array(_digest_of_versions(reader.context.roots, paths), "S")
    stored = reader.context.cached(
        f"image sizes 1 {short_digest(key)}",
        lambda: {"stamp": stamp, "sizes": _measure(reader, column, decode, ids).astype(np.int32)},
        is_valid=lambda stored: bool(stored["stamp"] == stamp),
    )
    return stored["sizes"].astype(np.int64)


def _digest_of_versions(roots: Roots, paths: list[str]) -> str:
    roots = roots.snapshot()

    def cache_listing(folder: str) -> None:
        # A bucket may allow reading objects but not listing them.
        with suppress(OSError, AccessError, SourceError):
            roots.listdir(folder)

    # One listing gives the versions of a thousand objects, which would take two requests each.
    folders = list({os.path.dirname(path) for path in paths if is_url(path)})
    map_concurrently(cache_listing, folders)
    versions = (map_concurrently if folders else map)(partial(current_version, roots), paths)
    return short_digest(*(repr(each).encode() for each in versions))


def _measure(reader: ValueReader, column: str, decode: DecodeOp, all_ids: Ids) -> Sizes:
    """Each image's height and width as `decode` gives them, or zeros for a bad sample."""
    sizes = np.zeros((len(all_ids), 2), np.int64)
    storage = AdaptiveReader(reader.source, [column, *decode.extra_columns()])
    max_pixels = reader.context.limits.max_pixels
    for first in range(0, len(all_ids), _ROWS_PER_READ):
        reader.context.progress("Reading the images' sizes", first, len(all_ids))
        ids = all_ids[first : first + _ROWS_PER_READ]
        stored = storage.read(ids, Draws(0, np.zeros_like(ids), ids), defaultdict(float))
        rows = np.delete(np.arange(len(ids)), list(stored.errors))
        while rows.size:
            columns: dict[str, Column] = {
                name: [each[row] for row in rows] for name, each in stored.columns.items()
            }
            try:
                sizes[first + rows] = load_images(decode, column, columns, max_pixels).sizes
                break
            except BadRows as failure:
                rows = np.delete(rows, list(failure.reasons))
    return sizes
