"""Each target is its image with every pixel repeated, so the pair must stay equal."""

import runpy
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from feedline import (
    FeedlineWarning,
    Field,
    Loader,
    Recipe,
    RecipeError,
    SourceError,
    ops,
    presets,
    sources,
)
from support.images import picture
from support.shared import REPOSITORY

FLIPS = [ops.RandomHorizontalFlip(), ops.RandomVerticalFlip()]


def enlarged(pixels, scale):
    return pixels.repeat(scale, axis=-3).repeat(scale, axis=-2)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The folders 1 and 3 hold the images at those scales. 3 has some extra rows and columns."""
    root = tmp_path_factory.mktemp("pairs")
    for scale in (1, 3):
        (root / str(scale)).mkdir()
        for seed in range(8):
            pixels = enlarged(np.asarray(picture(seed, 40 + 3 * seed, 61 - 2 * seed)), scale)
            extra = ((0, seed % scale), (0, scale - 1), (0, 0))
            Image.fromarray(np.pad(pixels, extra)).save(root / f"{scale}/{seed}.png")
    shutil.copytree(root / "1", root / "images")
    return root


def recipe_of(root, scale, image_ops, target_ops):
    fields = [
        Field("image", [ops.Decode(), *image_ops]),
        Field("target", [ops.Decode(), *target_ops], "mask"),
    ]
    return Recipe(sources.Folder(root / "images", masks=root / str(scale)), fields, 8)


def pair(root, server, scale, image_ops, **options):
    same = ops.SameGeometry(scale=scale, **options)
    with Loader(recipe_of(root, scale, image_ops, [same]), server) as loader:
        return [(batch["image"], batch["target"]) for _ in range(2) for batch in loader]


@pytest.mark.parametrize(
    "steps",
    [
        [ops.RandomResizedCrop(32, interpolation="bicubic"), *FLIPS],
        [ops.Resize(30), *FLIPS, ops.RandomCrop(24), ops.Letterbox((20, 30))],
        [ops.RandomRotation(40, expand=True), ops.RandomAffine(9, (0.1, 0.2)), ops.CenterCrop(50)],
        [ops.CenterCrop(32), ops.RandomApply([ops.RandomRotation(30, "bilinear"), *FLIPS])],
    ],
)
def test_equal_images_stay_equal(root, any_server, steps):
    (first, first_targets), (second, second_targets) = pair(root, any_server, 1, steps)
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(first, first_targets)
    np.testing.assert_array_equal(second, second_targets)


@pytest.mark.parametrize(
    "steps",
    [
        [ops.RandomCrop(24), *FLIPS],
        [*FLIPS, ops.RandomCrop(56, 4, pad_if_needed=True)],
        [ops.RandomCrop(40, 5, padding_mode="edge"), ops.RandomRotation((90, 90))],
    ],
)
def test_crops_line_up_exactly_at_a_larger_scale(root, any_server, steps):
    for images, targets in pair(root, any_server, 3, steps):
        np.testing.assert_array_equal(enlarged(images, 3), targets)


def test_resizes_and_warps_line_up_at_a_larger_scale(root, server):
    steps = [
        ops.RandomResizedCrop(48, (0.3, 1)),
        ops.RandomAffine(20, (0.1, 0.1), interpolation="bilinear"),
    ]
    for images, targets in pair(root, server, 3, steps):
        errors = [
            np.abs(images - targets[:, y::3, x::3].astype(float)).mean()
            for y, x in ((1, 1), (0, 1), (2, 1), (1, 0), (1, 2))
        ]
        assert np.argmin(errors) == 0


def test_colour_changes_are_not_repeated_and_fill_is_the_targets_own(root, server):
    steps = [ops.RandomSolarize(0, p=1), ops.RandomCrop(70, pad_if_needed=True, fill=255)]
    for images, targets in pair(root, server, 1, steps, fill=0):
        np.testing.assert_array_equal(255 - images, targets)


def test_a_field_may_follow_one_of_a_later_column(root, server):
    fields = [
        Field("whole", [ops.Decode(), ops.CenterCrop(8)], "mask"),
        Field("image", [ops.Decode(), ops.RandomCrop(16)]),
        Field("target", [ops.Decode(), ops.SameGeometry()], "mask"),
    ]
    batch = next(iter(Loader(recipe_of(root, 1, [], []).replace(fields=fields), server)))
    np.testing.assert_array_equal(batch["image"], batch["target"])


def test_a_wrong_scale_names_the_right_one(root, server):
    recipe = presets.paired(
        root / "images", targets=root / "3", batch_size=8, size=16, on_error="raise"
    )
    with pytest.raises(SourceError, match="set scale=3"):
        next(iter(Loader(recipe, server)))


def test_images_that_are_cropped_apart_get_a_warning(root, server):
    crop = [ops.RandomCrop(16)]
    with pytest.warns(FeedlineWarning, match=r"SameGeometry\('image'\)"):
        next(iter(Loader(recipe_of(root, 1, crop, crop), server)))


@pytest.mark.parametrize(
    ("image_ops", "target_ops", "message"),
    [
        ([], [ops.Resize(9), ops.SameGeometry()], "directly after Decode"),
        ([], [ops.SameGeometry("target")], "needs a field 'target'"),
        ([ops.Call("numpy:flipud")], [ops.SameGeometry()], "in or after a Call"),
        ([ops.Call("numpy:abs", annotations=False), *FLIPS], [ops.SameGeometry()], "after a Call"),
    ],
)
def test_geometry_that_cannot_be_repeated_is_refused(root, image_ops, target_ops, message):
    with pytest.raises(RecipeError, match=message):
        recipe_of(root, 1, image_ops, target_ops)


def test_a_function_may_degrade_the_input_alone(root):
    steps = [ops.RandomCrop(16), ops.Call("numpy:invert", annotations=False)]
    for images, targets in pair(root, None, 1, steps):
        np.testing.assert_array_equal(~images, targets)


def test_the_preset_pads_whole_images_and_resizes_with_set_size(root, server):
    shared = {"targets": root / "3", "scale": 3, "batch_size": 8, "layout": "HWC"}
    whole = next(
        iter(Loader(presets.paired(root / "images", size=None, train=False, **shared), server))
    )
    np.testing.assert_array_equal(whole["target_size"], 3 * whole["image_size"])
    np.testing.assert_array_equal(enlarged(whole["image"], 3), whole["target"])
    loader = Loader(presets.paired(root / "images", size=16, **shared), server)
    loader.set_size(20)
    assert next(iter(loader))["target"].shape == (8, 60, 60, 3)


@pytest.mark.slow
def test_the_example_learns(root, server, monkeypatch, capsys):
    options = ["--scale", 3, "--size", 16, "--batch-size", 2, "--epochs", 40, "--server", server]
    monkeypatch.setattr(sys, "argv", list(map(str, ["", root / "images", root / "3", *options])))
    runpy.run_path(str(REPOSITORY / "examples/train_super_resolution.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 25
