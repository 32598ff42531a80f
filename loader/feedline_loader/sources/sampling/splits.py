"""Splits that depend on the data: stratified, by group, and stable.

A released split must keep its samples, so neither these algorithms nor their constants may change.
They must not depend on how the classes are numbered either, which `classes=` and `Mix` can change.
"""

from fractions import Fraction

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from feedline_loader.sources.base import Source
from feedline_loader.sources.sampling.values import KEY, LABEL, ValueReader, is_missing
from feedline_protocol.keyed import Ids, Words, key_of, mix, unit_floats
from feedline_protocol.sources import Split

Mask = NDArray[np.bool_]

_NAMES_PER_READ = 1 << 16


def find_members(reader: ValueReader, split: Split) -> tuple[Mask, list[str]]:
    """Whether each sample of the source is in the split's part, and warnings."""
    source, groups, strata, warnings = reader.source, None, None, []
    is_placed = np.ones(source.count, bool)
    if split.group is not None:
        option = f"Split(group={split.group!r})"
        groups = reader.read(split.group, KEY, option)
        # A sample of an unknown group could leak from one part into the other.
        is_placed = ~is_missing(groups)
        warnings = reader.left_out_warnings(groups, split.group, option)
        groups = groups[is_placed]
    if split.stratify:
        column, kind = ("label", LABEL) if split.stratify is True else (split.stratify, KEY)
        strata = reader.read(column, kind, f"Split(stratify={split.stratify!r})")[is_placed]
    members = np.zeros(source.count, bool)
    if is_placed.any():
        if split.stable:
            is_test = hold_out_by_key(split, _name_keys(source) if groups is None else groups)
        else:
            is_test = hold_out_evenly(split, strata, groups)
        members[is_placed] = is_test == (split.part == "test")
    if not members.any():
        units = "" if groups is None else f" in {len(np.unique(groups))} group(s)"
        raise split.empty_error(f"{is_placed.sum()} samples{units}")
    return members, warnings


def hold_out_by_key(split: Split, keys: Ids) -> Mask:
    """Whether each sample is in the test part. That depends on the sample's own key alone."""
    points = unit_floats(mix(_seed_key(split), keys))
    if split.folds is not None:
        return np.asarray((points * split.folds).astype(np.int64) == split.fold)
    return points < (split.test_rate or 0)


def hold_out_evenly(split: Split, strata: Ids | None, groups: Ids | None) -> Mask:
    """Whether each sample is in the test part, which gets its share of every stratum.

    The units, which are groups or else single samples, are sorted by stratum and then by size, and
    dealt out in turn. So each part gets units of all strata and all sizes.
    """
    key = _seed_key(split)
    if groups is None:
        assert strata is not None
        unit_of = names = np.arange(len(strata))
        unit_strata, sizes = _number_by_rarity(strata), np.ones(len(strata), np.int64)
    else:
        names, unit_of = np.unique(groups, return_inverse=True)
        numbers = np.zeros_like(groups) if strata is None else _number_by_rarity(strata)
        # A group belongs to its rarest stratum, and its size is its number of samples there.
        unit_strata = np.full(len(names), numbers.max())
        np.minimum.at(unit_strata, unit_of, numbers)
        sizes = np.bincount(unit_of[numbers == unit_strata[unit_of]])
    # The random factor shuffles units of similar size, so that each seed gives another split.
    shuffled_sizes = sizes * (1 + unit_floats(mix(key, names)) / 2)
    order = np.lexsort((-shuffled_sizes, mix(~key, unit_strata)))
    is_test = np.empty(len(order), bool)
    if split.folds is not None:
        is_test[order] = _deal_folds(unit_strata[order], split.folds) == split.fold
    else:
        # In integers, so that 29% of 100 samples is 29.
        rate = Fraction(split.test_rate or 0).limit_denominator(10**6)
        dealt = np.arange(len(order) + 1) * rate.numerator + rate.denominator // 2
        is_test[order] = np.diff(dealt // rate.denominator) > 0
    return is_test[unit_of]


def _deal_folds(strata: Ids, folds: int) -> Ids:
    """A fold for each unit, given the units' strata. The units of a stratum are adjacent."""
    starts = np.flatnonzero(np.diff(strata, prepend=-1))
    lengths = np.diff(starts, append=len(strata))
    start = np.repeat(starts, lengths)
    rounds, turns = np.divmod(np.arange(len(strata)) - start, folds)
    # Rounds alternate in direction, or one fold would get the largest unit of every round. A
    # stratum's incomplete last round goes forward, and the next stratum continues from there.
    is_backward = (np.repeat(lengths // folds, lengths) - rounds) % 2 == 1
    return np.asarray((start + np.where(is_backward, folds - 1 - turns, turns)) % folds)


def _number_by_rarity(values: Ids) -> Ids:
    """Number the distinct values from 0, rarest first. Ties go to the value that appears first."""
    _, firsts, inverse, counts = np.unique(
        values, return_index=True, return_inverse=True, return_counts=True
    )
    return np.argsort(np.lexsort((firsts, counts)))[inverse]


def _name_keys(source: Source) -> Ids:
    keys = np.empty(source.count, np.uint64)
    for first in range(0, source.count, _NAMES_PER_READ):
        ids = np.arange(first, min(first + _NAMES_PER_READ, source.count))
        keys[ids] = np.fromiter(map(xxh3_64_intdigest, source.names(ids)), np.uint64)
    return keys.view(np.int64)


def _seed_key(split: Split) -> Words:
    return np.array([key_of("split", split.seed)], np.uint64)
