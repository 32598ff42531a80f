"""`feedline check` on images and masks that load without an error, but not as intended."""

import numpy as np
import tifffile
from PIL import Image

from feedline import Field, Recipe, ops, sources
from support.images import picture

RGB = np.asarray(picture(0, 20, 30))


def test_check_lists_images_that_are_mostly_lost(feedline, tmp_path):
    (folder := tmp_path / "scans").mkdir()
    tifffile.imwrite(folder / "float.tif", (RGB / 255).astype(np.float32))
    Image.fromarray(np.dstack([0 * RGB, RGB[..., 0]])).save(folder / "ink.png")
    Image.fromarray(np.dstack([RGB, RGB[..., 0]])).save(folder / "photo.png")
    report = feedline("check", folder, "--json")
    assert [sample["name"] for sample in report["degraded"]] == ["float.tif", "ink.png"]
    text = feedline("check", folder, "--strict", status=1)
    assert "Decoding loses most of 2 images" in text
    assert "value_range" in text

    decode = ops.Decode(value_range=(0, 1), background=255)
    recipe = Recipe(sources.Folder(folder), [Field("image", [decode])])
    (tmp_path / "recipe.toml").write_text(recipe.to_toml())
    assert feedline("check", tmp_path / "recipe.toml", "--json")["degraded"] == []


def test_check_warns_of_masks_drawn_in_0_and_255(feedline, tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg")
    Image.fromarray((RGB[..., 0] > 128).astype(np.uint8) * 255).save(tmp_path / "a.png")
    (tmp_path / "pairs.csv").write_text("image,mask\na.jpg,a.png\n")
    (warning,) = feedline("check", tmp_path / "pairs.csv", "--json")["warnings"]
    assert "relabel={255: 1}" in warning
