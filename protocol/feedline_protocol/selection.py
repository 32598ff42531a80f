"""Which of a source's samples a recipe uses. Clients and servers must compute the same result."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from feedline_protocol.errors import RecipeError
from feedline_protocol.keyed import Ids, key_of, permute
from feedline_protocol.recipe import Recipe
from feedline_protocol.sampling import Sampling
from feedline_protocol.sources import Mix, Split


class Selection:
    """The `count` samples that a recipe uses: the whole source, or one part of a split."""

    def __init__(self, source_count: int, split: Split | None) -> None:
        self._source_count = source_count
        self._split = split
        self._first, self.count = 0, source_count
        if split is None:
            return
        held_out = int(split.test_rate * source_count)
        if split.part == "test":
            self.count = held_out
        else:
            self._first, self.count = held_out, source_count - held_out
        if self.count == 0:
            raise RecipeError(
                f"The {split.part} split of {source_count} samples is empty at "
                f"test_rate={split.test_rate}. Change test_rate."
            )

    def pick(self, indices: Ids) -> Ids:
        """Sample ids for indices below `count`, in a fixed but arbitrary order.

        Unlike `in_order`, this does not have to sort the ids of a split.
        """
        if self._split is None:
            return indices
        return permute(indices + self._first, self._source_count, key_of("split", self._split.seed))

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


def select(recipe: Recipe, source_count: int, part_counts: Sequence[int] = ()) -> Selection:
    """Apply a recipe's splits and subset. `part_counts` are the sizes of a Mix's sources."""
    source = recipe.source
    if isinstance(source, Mix):
        starts = itertools.accumulate(part_counts, initial=0)
        weights = source.weights or (1,) * len(part_counts)
        parts = zip(source.sources, part_counts, starts, weights, strict=False)
        ids = [
            start + Selection(count, part.split).all_ids()
            for part, count, start, weight in parts
            if weight
        ]
        selection: Selection = _IdSelection(np.concatenate(ids))
    else:
        selection = Selection(source_count, source.split)
    return _subset(selection, recipe.sampling, source_count) if recipe.sampling else selection


def _subset(selection: Selection, sampling: Sampling, source_count: int) -> Selection:
    weights = sampling.weights if isinstance(sampling.weights, tuple) else ()
    is_whole = sampling.ids is None and sampling.fraction is None
    if is_whole and len(weights) in (0, source_count) and all(weights):
        return selection
    ids = selection.all_ids()
    if sampling.ids is not None:
        if max(sampling.ids) >= source_count:
            sampling.refuse("ids", f"must each be below {source_count}, the source's size")
        ids = np.intersect1d(ids, sampling.ids)
    if weights:
        if len(weights) <= ids.max(initial=0) or (is_whole and len(weights) != source_count):
            sampling.refuse("weights", f"must hold a number for each of the {source_count} samples")
        ids = ids[np.array(weights)[ids] > 0]
    if sampling.fraction is not None and len(ids):
        kept = np.arange(round(sampling.fraction * len(ids)))
        ids = np.sort(ids[permute(kept, len(ids), key_of("fraction", sampling.fraction_seed))])
    if not len(ids):
        raise RecipeError(
            f"Sampling leaves none of the {selection.count} samples. Widen ids or fraction."
        )
    return _IdSelection(ids)
