import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline_protocol.keyed import key_of, permute
from feedline_protocol.selection import Selection
from feedline_protocol.sources import Split

KEYS = st.integers(0, 2**64 - 1)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 300) | st.integers(1, 70_000), KEYS)
def test_every_epoch_is_a_permutation(size, key):
    assert np.array_equal(np.sort(permute(np.arange(size), size, key)), np.arange(size))


@pytest.mark.parametrize("size", [1, 2, 3, 63, 64, 65, 65_535, 65_536, 65_537, 131_073])
def test_sizes_around_powers_of_two_are_permuted(size):
    assert np.array_equal(np.sort(permute(np.arange(size), size, 7)), np.arange(size))


def test_a_position_does_not_depend_on_its_neighbours():
    whole = permute(np.arange(1000), 1000, 5)
    assert [permute(at, 1000, 5)[0] for at in (0, 17, 999)] == whole[[0, 17, 999]].tolist()


def test_all_orders_of_a_small_set_are_about_equally_likely():
    orders = [permute(range(3), 3, key_of(seed)).tolist() for seed in range(600)]
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 6
    assert counts.min() > 70


def test_shuffling_mixes_the_whole_data_set():
    size = 1_281_167
    batch = permute(np.arange(4096), size, key_of("order", 0, 0))
    tenths = np.bincount(batch * 10 // size)
    assert tenths.min() > 340
    assert abs(np.corrcoef(batch[1:], batch[:-1])[0, 1]) < 0.05


def test_the_parts_of_a_split_are_disjoint_and_complete():
    train, test = (Selection(103, Split(part, 0.2, seed=3)) for part in ("train", "test"))
    assert (train.count, test.count) == (83, 20)
    members = [side.in_order(np.arange(side.count)).tolist() for side in (train, test)]
    assert sorted(members[0] + members[1]) == list(range(103))
    assert members[1] == sorted(test.pick(np.arange(20)).tolist())


@pytest.mark.parametrize("size", [1, 65, 1000])
def test_each_position_may_have_its_own_key(size):
    keys = np.array([key_of(number) for number in range(10)], np.uint64)
    positions = np.arange(10) % size
    alone = [permute(at, size, int(key))[0] for at, key in zip(positions, keys, strict=True)]
    assert permute(positions, size, keys).tolist() == alone
