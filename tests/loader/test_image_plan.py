import itertools

import numpy as np

from feedline_loader.planning.image_plan import ImagePlan

CHANGES = (
    lambda plan: plan.crop(plan.size // 4, plan.size // 2),
    lambda plan: plan.resize(plan.size * 2 // 3, "bilinear"),
    lambda plan: plan.resize(plan.size * 3 // 2, "nearest"),
    lambda plan: plan.flip(np.array([True, False]), 1),
)


def test_every_window_is_minimal_after_any_crops_resizes_and_flips():
    for changes in itertools.product(CHANGES, repeat=4):
        plan = ImagePlan(np.array([[400, 600], [333, 251]]), 3)
        for change in changes:
            change(plan)
        for step in plan.view().steps:
            assert np.array_equal(step.window, step.with_minimal_window().window)
