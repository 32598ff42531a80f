import numpy as np
import pytest

from feedline_loader.blobs import Blobs
from feedline_loader.images import _splice

ROWS = [b"cde", None, b"", b"ab", b"abcdef"]
BLOBS = Blobs(b"abcdef", np.array([[2, 3], [-1, 0], [6, 0], [0, 2], [0, 6]]).tobytes())


def test_rows_and_slices_are_those_of_a_list():
    assert (list(BLOBS), len(BLOBS), BLOBS.nbytes) == (ROWS, 5, 11)
    assert [BLOBS[row] for row in np.arange(-5, 5)] == ROWS * 2
    for start in (None, *range(-6, 7)):
        for stop in (None, *range(-6, 7)):
            for step in (None, 2, -1):
                assert list(BLOBS[start:stop:step]) == ROWS[start:stop:step]


@pytest.mark.parametrize("row", [5, -6])
def test_a_row_beyond_either_end_is_an_index_error(row):
    with pytest.raises(IndexError):
        BLOBS[row]


def test_c_reads_the_same_bytes_as_from_a_list():
    assert _splice.digest(BLOBS, 1) == _splice.digest(ROWS, 1)
    assert _splice.digest(BLOBS[3:], 1) == _splice.digest(ROWS[3:], 1)


@pytest.mark.parametrize("row", [(0, 7), (7, 0), (2, -1), (1, 2**63 - 1), (2**63 - 1, 1)])
def test_c_refuses_a_row_outside_the_buffer(row):
    with pytest.raises(ValueError, match="row 0 lies outside"):
        _splice.digest(Blobs(b"abcdef", np.array(row).tobytes()), 1)
