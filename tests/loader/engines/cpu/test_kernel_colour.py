"""The kernel's colour functions reject arguments that could make them go out of bounds."""

import numpy as np
import pytest

from feedline_loader.engines.cpu import _kernel

RGB, GREY = np.ones((4, 5, 3), np.uint8), np.ones((4, 5, 1), np.uint8)
CALLS = [("blend", (1, 0.5)), ("turn_hue", (0.1,)), ("blur", (np.ones(1, np.float32),))]
CALLS += [("warp", ((1, 0, 0, 0, 1, 0), True, 0)), ("sharpen", (2,)), ("spread_levels", (True,))]


@pytest.mark.parametrize(("name", "arguments"), CALLS)
def test_images_that_do_not_fit_are_refused(name, arguments):
    output = np.zeros_like(RGB)
    for source in (RGB[:3], RGB[:0], RGB[0], RGB[:, ::-1], RGB.astype(np.int8), GREY, output):
        with pytest.raises(ValueError, match=r"must|contiguous"):
            getattr(_kernel, name)(source, output, *arguments)
    assert not output.any()


@pytest.mark.parametrize(
    ("name", "source", "arguments"),
    [
        ("blend", RGB, (3, 1.0)),
        ("blend", RGB, (0, np.nan)),
        ("sharpen", RGB, (np.nan,)),
        ("turn_hue", RGB, (0.6,)),
        ("turn_hue", GREY, (0.1,)),
        ("blur", RGB, (np.zeros(0, np.float32),)),
        ("blur", RGB, (np.zeros(129, np.float32),)),
        ("blur", RGB, (np.ones(3),)),
        ("blur", RGB, (np.full(3, np.inf, np.float32),)),
    ],
)
def test_amounts_out_of_range_are_refused(name, source, arguments):
    with pytest.raises(ValueError, match="must"):
        getattr(_kernel, name)(source, np.zeros_like(source), *arguments)


@pytest.mark.parametrize("shift", [np.nan, np.inf, -1e300, 2.0**32, 5])
def test_a_warp_from_outside_the_source_gives_the_fill(shift):
    output = np.zeros_like(RGB)
    _kernel.warp(RGB, output, (1, 0, shift, 0, 1, 0), True, (7, 8, 9))
    assert (output == (7, 8, 9)).all()
