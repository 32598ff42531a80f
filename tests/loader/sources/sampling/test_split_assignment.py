"""How stratified, grouped and stable splits assign samples, without any source."""

import numpy as np
import pytest

from feedline_loader.sources.sampling.splits import hold_out_by_key, hold_out_evenly
from feedline_protocol.selection import Selection
from feedline_protocol.sources import Split


def folds_of(strata, groups, folds=5, seed=0):
    """Each sample's fold. Fails unless each sample is in exactly one."""
    splits = [Split("test", seed=seed, folds=folds, fold=fold) for fold in range(folds)]
    masks = np.array([hold_out_evenly(split, strata, groups) for split in splits])
    assert (masks.sum(0) == 1).all()
    return masks.argmax(0)


@pytest.mark.parametrize("rate", [0.1, 0.29, 1 / 3, 0.9])
def test_every_class_gives_its_share(rate):
    sizes = np.array([700, 100, 100, 33, 7, 2, *[1] * 58])
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    is_test = hold_out_evenly(Split("test", rate), labels, None)
    assert is_test.sum() == round(rate * 1000)
    assert np.abs(np.bincount(labels, is_test) - rate * sizes).max() < 1
    assert (is_test != hold_out_evenly(Split("test", rate, seed=1), labels, None)).any()


def test_stratified_folds_are_even_in_each_class_and_in_all():
    labels = np.repeat(np.arange(6), [53, 17, 11, 5, 3, 1])
    table = np.zeros((6, 5))
    np.add.at(table, (labels, folds_of(labels, None)), 1)
    assert np.ptp(table, axis=1).max() == 1
    assert table.sum(0).tolist() == [18] * 5


@pytest.mark.parametrize("seed", range(5))
def test_groups_of_unequal_sizes_stay_whole_and_fill_the_parts_evenly(seed):
    groups = np.repeat(np.arange(100), np.random.default_rng(seed).integers(1, 200, 100))
    folds = folds_of(None, groups, seed=seed)
    assert len(set(zip(groups, folds, strict=True))) == 100
    assert np.bincount(folds) / len(groups) == pytest.approx(0.2, abs=0.02)
    is_test = hold_out_evenly(Split("test", 0.2, seed), None, groups)
    assert is_test.mean() == pytest.approx(0.2, abs=0.02)
    assert not set(groups[is_test]) & set(groups[~is_test])


def test_as_many_folds_as_groups_leave_one_group_out():
    groups = np.repeat(np.arange(5), [500, 3, 40, 1, 1])
    assert sorted(np.bincount(folds_of(None, groups))) == [1, 1, 3, 40, 500]


def test_a_class_that_is_a_minority_in_every_group_is_spread_evenly():
    groups = np.repeat(np.arange(200), 20)
    labels = ((groups % 10 == 0) & (np.arange(4000) % 20 < 2)).astype(np.int64)
    folds = folds_of(labels, groups)
    assert np.bincount(folds, labels).tolist() == [8] * 5
    assert np.bincount(folds).tolist() == [800] * 5


@pytest.mark.parametrize("groups", [None, np.arange(90) // 2])
def test_the_numbering_of_the_classes_does_not_matter(groups):
    labels, split = np.arange(90) // 7, Split("test", 0.3)
    renumbered = np.random.default_rng(0).permutation(13)[labels]
    assert np.array_equal(*(hold_out_evenly(split, each, groups) for each in (labels, renumbered)))


def test_plain_folds_cover_the_data_once_and_the_first_is_the_plain_split():
    def ids(part, **options):
        return Selection(103, Split(part, seed=3, **options)).all_ids().tolist()

    tests = [ids("test", folds=5, fold=fold) for fold in range(5)]
    assert sorted(np.concatenate(tests)) == list(range(103))
    assert {len(test) for test in tests} == {20, 21}
    for fold, test in enumerate(tests):
        assert sorted(test + ids("train", folds=5, fold=fold)) == list(range(103))
    assert tests[0] == ids("test", test_rate=0.2)


def test_a_stable_test_part_only_grows_with_its_rate():
    keys = np.arange(20_000)
    small, large = (hold_out_by_key(Split("test", rate), keys) for rate in (0.1, 0.2))
    assert (small.mean(), large.mean()) == pytest.approx((0.1, 0.2), abs=0.01)
    assert large[small].all()
    folds = [hold_out_by_key(Split("test", folds=3, fold=fold), keys) for fold in range(3)]
    assert (np.sum(folds, axis=0) == 1).all()
