"""Whether a recipe is shuffled in windows, and over which shards or row groups."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline_protocol.keyed import Ids
from feedline_protocol.messages import DatasetInfo
from feedline_protocol.recipe import Recipe

# The order of recipes that set no window depends on this, so it must never change.
DEFAULT_WINDOW = 10_000


@dataclass(frozen=True)
class Storage:
    """How one source is stored. A `Mix` has one of these for each of its sources."""

    bounds: Ids
    """The first id of each run, and then the end of the last run."""
    sizes: Ids
    """The number of samples stored in each run, with any that `keep_classes` leaves out."""
    reads_whole_runs: bool
    is_windowed: bool
    """False for a source that is shuffled completely, beside others in a `Mix` that are not."""


@dataclass(frozen=True)
class Window:
    size: int
    sources: Sequence[Storage]


def find_window(recipe: Recipe, info: DatasetInfo) -> Window | None:
    """The window that the recipe is shuffled in. None if it is shuffled completely, or not."""
    requested = recipe.sampling.shuffle_window if recipe.sampling else None
    if not recipe.shuffle or not info.runs or requested == 0:
        return None
    sources, first, stored = [], 0, 0
    for runs, count in zip(info.runs, info.part_counts or (info.source_count,), strict=True):
        bounds = first + np.append(np.frombuffer(runs.starts, "<i8"), count)
        is_windowed = bool(requested) or runs.are_read_whole
        sizes = np.frombuffer(runs.sizes, "<i8") if runs.sizes else np.diff(bounds)
        sources.append(Storage(bounds, sizes, runs.are_read_whole, is_windowed))
        first += count
        stored += int(sizes.sum()) * is_windowed
    limits = filter(None, (runs.max_default_window for runs in info.runs))
    size = requested or min([DEFAULT_WINDOW, *limits])
    return Window(size, sources) if size < stored else None
