"""A data set's pickle must not grow far beyond what the data set holds in memory."""

import pickle

import numpy as np
import pytest
import torch

from feedline_protocol.code import digest_of, pickle_object


@pytest.mark.parametrize("part", [np.s_[:], np.s_[5:, ::-2], np.s_[7]])
def test_a_memory_mapped_array_stays_in_its_file(tmp_path, part):
    np.save(tmp_path / "x.npy", np.arange(100_000).reshape(100, -1))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")[part]
    data = pickle_object(mapped).data
    assert len(data) < 1000
    assert np.array_equal(pickle.loads(data), mapped)
    assert np.array_equal(pickle.loads(pickle_object(mapped + 1).data), mapped + 1)


def test_rows_of_one_tensor_share_its_storage():
    images = torch.rand(50, 1000)
    samples = list(zip(images, torch.arange(50), images.T, strict=False))
    pickled = pickle_object(samples)
    assert len(pickled.data) < 1.1 * images.nbytes
    torch.testing.assert_close(pickle.loads(pickled.data), samples, rtol=0, atol=0)
    assert digest_of(samples) == pickled.digest
    images[3, 3] = 2
    assert digest_of(samples) != pickled.digest
