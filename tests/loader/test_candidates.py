import numpy as np
import pytest

from feedline_loader.planning import candidates
from feedline_loader.planning.candidates import Candidates, draw_candidates
from feedline_loader.planning.draws import Draws


@pytest.mark.parametrize("has_extension", [True, False])
def test_the_first_candidate_that_fits_is_taken(monkeypatch, has_extension):
    monkeypatch.setattr(candidates, "HAS_EXTENSION", has_extension)
    shares = np.array([[1.0, 1e-9, 0.25, 1.0], [1.0, 1.0, 1.0, 1e-9]])
    aspects = np.array([[4.0, 1.0, 4.0, 1.0], [1.0, 2.0, 0.5, 1.0]])
    sizes = Candidates(shares, aspects).first_that_fits(np.array([[10, 10], [2, 50]]))
    assert sizes.tolist() == [[2, 10], [0, 0]]  # The height 2.5 is rounded to even.


@pytest.mark.parametrize("ratio", [(3 / 4, 4 / 3), (4, 4), (1e-9, 1e9)])
@pytest.mark.parametrize("scale", [(0.08, 1), (1, 1), (0, 1e-3)])
def test_the_sizes_are_the_same_without_the_extension(monkeypatch, scale, ratio):
    assert candidates.HAS_EXTENSION
    image = (2 ** np.random.default_rng(0).uniform(0, 16, (2, 2000))).astype(np.int64).T
    drawn = draw_candidates(scale, ratio, Draws(0, np.zeros(2000, int), np.arange(2000)))
    native = drawn.first_that_fits(image)
    monkeypatch.setattr(candidates, "HAS_EXTENSION", False)
    np.testing.assert_array_equal(native, drawn.first_that_fits(image), strict=True)
