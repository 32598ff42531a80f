"""Which of a source's samples a recipe uses. Clients and servers must compute the same result."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.errors import RecipeError
from feedline_protocol.keyed import Ids, key_of, permute
from feedline_protocol.recipe import Recipe
from feedline_protocol.sampling import Sampling
from feedline_protocol.sources import Mix, Source, Split


class Selection:
    """The `count` samples that a recipe uses: the whole source, or one part of a split."""

    def __init__(self, source_count: int, split: Split | None) -> None:
        self._source_count = source_count
        self._split = split
        self._first, self.count = 0, source_count
        if split is None:
            return
        if split.reads_data:
            raise ValueError("Only a server can work out this split. Pass its result to `select`.")
        if split.folds is None:
            start, stop = 0, int((split.test_rate or 0) * source_count)
        else:
            start, stop = (source_count * n // split.folds for n in (split.fold, split.fold + 1))
        # The test part is a range of a permutation, and the training part wraps around it.
        if split.part == "test":
            self._first, self.count = start, stop - start
        else:
            self._first, self.count = stop, source_count - (stop - start)
        if self.count == 0:
            raise split.empty_error(f"{source_count} samples")

    def pick(self, indices: Ids) -> Ids:
        """Sample ids for indices below `count`, in a fixed but arbitrary order.

        Unlike `in_order`, this does not have to sort the ids of a split.
        """
        if self._split is None:
            return indices
        places = (indices + self._first) % self._source_count
        return permute(places, self._source_count, key_of("split", self._split.seed))

    def in_order(self, indices: Ids) -> Ids:
        """Sample ids for indices below `count`, in the source's order."""
        return indices if self._split is None else self._sorted_ids[indices]

    def all_ids(self) -> Ids:
        """The ids of all selected samples, in the source's order."""
        return self.in_order(np.arange(self.count))

    @functools.cached_property
    def _sorted_ids(self) -> Ids:
        return np.sort(self.pick(np.arange(self.count)))


class _IdSelection(Selection):
    """A selection given as a sorted array of sample ids."""

    def __init__(self, ids: Ids) -> None:
        self._ids = ids
        self.count = len(ids)

    def pick(self, indices: Ids) -> Ids:
        return self._ids[indices]

    in_order = pick


def select(
    recipe: Recipe,
    source_count: int,
    part_counts: Sequence[int] = (),
    members: bytes = b"",
    weights: bytes = b"",
) -> Selection:
    """Apply a recipe's splits and subset. The other arguments are from `DatasetInfo`."""
    selection = select_split(recipe.source, source_count, part_counts, members)
    if recipe.sampling is None:
        return selection
    return _subset(selection, recipe.sampling, source_count, weights)


def select_split(
    source: Source, source_count: int, part_counts: Sequence[int], members: bytes
) -> Selection:
    """Apply a source's split, or the splits of a Mix's sources."""

    def select_part(split: Split | None, start: int, count: int) -> Selection:
        if split is None or not split.reads_data or not members:
            return Selection(count, split)
        bits = np.unpackbits(np.frombuffer(members, np.uint8))
        return _IdSelection(np.flatnonzero(bits[start : start + count]))

    if not isinstance(source, Mix):
        return select_part(source.split, 0, source_count)
    starts = itertools.accumulate(part_counts, initial=0)
    shares = source.weights or (1,) * len(part_counts)
    parts = zip(source.sources, part_counts, starts, shares, strict=False)
    ids = [
        start + select_part(part.split, start, count).all_ids()
        for part, count, start, share in parts
        if share and count  # `keep_classes` may leave a source empty.
    ]
    return _IdSelection(np.concatenate(ids))


def sample_weights(sampling: Sampling, stored: bytes) -> NDArray[np.float64]:
    """The weight of each sample id, from the recipe or from a column. Empty if there are none."""
    if isinstance(sampling.weights, tuple):
        return np.array(sampling.weights, float)
    return np.frombuffer(stored, "<f8")


def _subset(
    selection: Selection, sampling: Sampling, source_count: int, stored_weights: bytes
) -> Selection:
    weights = sample_weights(sampling, stored_weights)
    is_whole = sampling.ids is None and sampling.fraction is None
    if is_whole and len(weights) in (0, source_count) and weights.all():
        return selection
    ids = selection.all_ids()
    if sampling.ids is not None:
        if max(sampling.ids) >= source_count:
            sampling.refuse("ids", f"must each be below {source_count}, the source's size")
        ids = np.intersect1d(ids, sampling.ids)
    if len(weights):
        if len(weights) <= ids.max(initial=0) or (is_whole and len(weights) != source_count):
            sampling.refuse("weights", f"must hold a number for each of the {source_count} samples")
        ids = ids[weights[ids] > 0]
    if sampling.fraction is not None and len(ids):
        kept = np.arange(round(sampling.fraction * len(ids)))
        ids = np.sort(ids[permute(kept, len(ids), key_of("fraction", sampling.fraction_seed))])
    if not len(ids):
        raise RecipeError(
            f"Sampling leaves none of the {selection.count} samples. Widen ids or fraction, or "
            "give some of the samples a weight above 0."
        )
    return _IdSelection(ids)
