import numpy as np
import pytest

from feedline_loader.planning import draws
from feedline_loader.planning.draws import Draws


def draw_some(seed, rows):
    stream = Draws(seed, rows[:, 0], rows[:, 1]).substream("image", "op", 1)
    return [stream.uniforms(10), stream.seeds(), stream.uniforms(0), stream.for_row(0).uniform()]


@pytest.mark.parametrize("seed", range(5))
def test_the_values_are_the_same_without_the_extension(monkeypatch, seed):
    assert draws.HAS_EXTENSION
    rows = np.random.default_rng(seed).integers(0, 2 ** (3 + 15 * seed), (1 + 20 * seed, 3))
    native = draw_some(seed, rows)
    monkeypatch.setattr(draws, "HAS_EXTENSION", False)
    for ours, expected in zip(native, draw_some(seed, rows), strict=True):
        np.testing.assert_array_equal(ours, expected, strict=True)
