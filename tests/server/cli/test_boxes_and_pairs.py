import numpy as np
import pytest
from PIL import Image, ImageOps

from feedline import Loader, presets
from support.boxes import OBJECTS, WRITERS, coco_content, write_box_table, write_coco
from support.images import picture


def test_check_reports_boxes_that_are_empty_or_outside(tmp_path, feedline):
    content = coco_content()
    content["annotations"][0]["bbox"] = [4, 6, 0, 10]
    content["annotations"][2]["bbox"] = [40, 0, 20, 10]
    report = feedline("check", write_coco(tmp_path, content), "--json", "--strict", status=1)
    assert [(each["name"], each["reason"]) for each in report["bad_boxes"]] == [
        ("000.png", "the box [4.0, 6.0, 4.0, 16.0] is empty"),
        ("001.png", "the box [40.0, 0.0, 60.0, 10.0] reaches outside the 50x90 image"),
    ]
    assert report["bad"] == []


def test_check_reads_a_table_as_the_preset_does(tmp_path, feedline):
    path = write_box_table(tmp_path)
    path.write_text(path.read_text().replace("0,0,25,45", "0,0,25,95"))
    report = feedline("check", path, "--preset", "detection", "--json")
    assert [each["name"] for each in report["bad_boxes"]] == ["images/001.png"]


def test_check_compares_the_sizes_of_paired_images(tmp_path, feedline):
    for folder, sides in (("small", (16, 16)), ("large", (32, 48))):
        (tmp_path / folder).mkdir()
        for number, side in enumerate(sides):
            picture(number, side, side).save(tmp_path / f"{folder}/{number}.png")
    command = ["check", tmp_path / "small", "--json", "--set", f"masks={tmp_path / 'large'}"]
    assert "--preset paired" in feedline(*command, status=1)["warnings"][0]
    (bad,) = feedline(*command, "--preset", "paired", "--set", "scale=2", status=1)["bad"]
    assert (bad["name"], bad["reason"][-11:]) == ("1.png", "set scale=3")


def packed(path, out, feedline, server):
    feedline("pack", path, out)
    with Loader(presets.detection(out, batch_size=8, size=None, train=False), server) as loader:
        return next(iter(loader)), loader.classes


@pytest.mark.parametrize("kind", WRITERS)
def test_the_preset_reads_packed_boxes(tmp_path, feedline, server, kind):
    path = WRITERS[kind](tmp_path / "data")
    if kind == "table":
        (recipe := tmp_path / "recipe.toml").write_text(
            presets.detection(path, batch_size=1).to_toml()
        )
        path = recipe
    batch, names = packed(path, tmp_path / "out", feedline, server)
    for boxes, objects in zip(batch["boxes"], OBJECTS, strict=True):
        assert boxes.round(3).tolist() == [box for _, *box in objects]
    assert [names[label] for label in batch["classes"][3]] == ["no", "ant", "bee"]


def test_packed_boxes_cover_their_objects_in_every_orientation(tmp_path, feedline, server):
    content = coco_content()
    first, box = content["images"][4], content["annotations"][-1] | {"bbox": [5, 10, 30, 20]}
    content["images"] = [first | {"id": n, "file_name": f"{n}.png"} for n in range(1, 9)]
    content["annotations"] = [box | {"image_id": n} for n in range(1, 9)]
    path = write_coco(tmp_path, content)
    upright = np.zeros((first["height"], first["width"]), np.uint8)
    upright[10:30, 5:35] = 255
    turned = upright.T
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(pixels).save(file := tmp_path / f"val2017/{orientation}.png", exif=exif)
        assert np.array_equal(ImageOps.exif_transpose(Image.open(file)), upright)
    batch, _ = packed(path, tmp_path / "out", feedline, server)
    for image, (found,) in zip(batch["image"], batch["boxes"], strict=True):
        ys, xs = np.nonzero(image[0])
        assert found.round().tolist() == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]


@pytest.mark.slow
def test_bench_times_a_source_of_boxes(tmp_path, feedline, server):
    options = ["--batch-size", 2, "--size", 32, "--rounds", 1, "--batches", 2, "--server", server]
    assert "feedline" in feedline("bench", write_coco(tmp_path), *options)
