"""Comparing nested samples and batches."""

import numpy as np
from PIL import Image


def assert_same(found, expected):
    """The same types, structure, dtypes and values, at every level."""
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for each, other in zip(found, expected, strict=True):
            assert_same(each, other)
    elif isinstance(expected, Image.Image):
        assert found == expected
    elif hasattr(expected, "dtype"):
        assert (found.dtype, tuple(found.shape)) == (expected.dtype, tuple(expected.shape))
        assert np.array_equal(found.tolist(), expected.tolist())
    else:
        assert found == expected
