"""Weighted epochs, by systematic sampling.

An epoch takes evenly spaced points on the samples' cumulative weights. The count of each sample,
class and source then differs from its expected value by at most 1, unlike with independent draws.
"""

import numpy as np
from numpy.typing import NDArray

from feedline_protocol.errors import RecipeError
from feedline_protocol.keyed import Ids, key_of, mix, unit_floats
from feedline_protocol.messages import NO_LABEL, DatasetInfo
from feedline_protocol.recipe import Recipe
from feedline_protocol.sampling import Sampling
from feedline_protocol.selection import sample_weights
from feedline_protocol.sources import Mix


class WeightedSampler:
    def __init__(self, recipe: Recipe, ids: Ids, info: DatasetInfo) -> None:
        self._seed = recipe.seed
        self._ids = ids
        self._cached_epoch: tuple[int, Ids, NDArray[np.float64]] | None = None
        parts = np.searchsorted(np.cumsum(info.part_counts), ids, side="right")
        self._groups = parts
        self._weights = np.ones(len(ids))
        sampling = recipe.sampling or Sampling()
        if sampling.weights == "balanced":
            labels = np.frombuffer(info.labels, "<i8")[ids]
            _, classes = np.unique(labels, return_inverse=True)
            self._groups = parts * (classes.max() + 1) + classes
            strata = self._groups if recipe.has_source_weights else classes
            self._weights = (labels != NO_LABEL) / np.bincount(strata)[strata]
        elif sampling.weights is not None:
            self._weights = sample_weights(sampling, info.per_sample.weights)[ids]
            # Scaled by a power of two, which is exact, so that the sum cannot overflow.
            self._weights = np.ldexp(self._weights, -np.frexp(self._weights.max())[1])
        if isinstance(recipe.source, Mix) and recipe.source.weights:
            totals = np.maximum(np.bincount(parts, self._weights), np.finfo(float).tiny)
            self._weights = self._weights / totals[parts] * np.array(recipe.source.weights)[parts]
        if not self._weights.any():
            raise RecipeError(
                f'weights="balanced" needs labels, but none of the {len(ids)} samples has a '
                "readable label. Run `feedline check` on the data."
            )

    def ids(self, epoch: int, points: Ids, count: int) -> Ids:
        """The sample ids at `points`, which index the epoch's `count` evenly spaced points."""
        key = np.array([key_of("weighted", self._seed, epoch)], np.uint64)
        if self._cached_epoch is None or self._cached_epoch[0] != epoch:
            # Shuffle within each group, so that rounding favours different samples in each epoch.
            order = np.lexsort((mix(key, self._ids + 1), self._groups))
            order = order[self._weights[order] > 0]
            self._cached_epoch = (epoch, self._ids[order], np.cumsum(self._weights[order]))
        _, ids, cumulative = self._cached_epoch
        offsets = (points + unit_floats(mix(key, 0))) * (cumulative[-1] / count)
        found: Ids = ids.take(np.searchsorted(cumulative, offsets, side="right"), mode="clip")
        return found
