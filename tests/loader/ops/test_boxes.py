"""Each box is painted in the colour channel of its class, so the pixels say where it went."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from feedline import Field, Loader, Recipe, RecipeError, SampleError, ops, presets
from support.boxes import paint_boxes, random_boxes
from support.images import encoded
from support.records import as_lists, epoch_of
from support.shared import REPOSITORY, SHARED_DATA, needs_shared_data
from support.tfrecords import write_shard

CORNERS = ops.Boxes().columns
CLASS = "image/object/class/label"


def example(height, width, boxes, **saving):
    pixels = paint_boxes(height, width, boxes)
    fractions = np.reshape(boxes, (-1, 4)) / [width, height, width, height]
    return {
        "image/encoded": encoded(Image.fromarray(pixels), **saving or {"format": "PNG"}),
        **dict(zip(CORNERS, fractions.T.tolist(), strict=True)),
        CLASS: list(range(len(boxes))),
    }


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    examples = [example(*image) for image in random_boxes(24, max_side=120)]
    examples[0] = {"image/encoded": examples[0]["image/encoded"]}
    return write_shard(tmp_path_factory.mktemp("boxes") / "train.tfrecord", examples)


def check_boxes_against_pixels(batches):
    seen = 0
    for batch in batches:
        for row in zip(batch["image"], batch["boxes"], batch["classes"], strict=True):
            image, boxes, classes = row
            assert (boxes.dtype, boxes.shape) == ("float32", (len(classes), 4))
            assert classes.dtype == "int64"
            by_class = dict(zip(classes.tolist(), boxes, strict=True))
            for channel, plane in enumerate(image > 0.5):
                ys, xs = np.nonzero(plane)
                if len(xs):
                    painted = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
                    assert by_class[channel] == pytest.approx(painted, abs=1)
                    seen += 1
                elif channel in by_class:
                    assert min(by_class[channel][2:] - by_class[channel][:2]) < 1
    return seen


@pytest.mark.parametrize(
    "options",
    [{"size": (96, 140)}, {"size": 80, "keep_ratio": True}, {"size": None}],
    ids=["stretched", "in ratio", "as stored"],
)
def test_boxes_follow_resizing_and_flipping(shard, any_server, options):
    recipe = presets.detection(shard, batch_size=6, **options)
    assert check_boxes_against_pixels(epoch_of(recipe, any_server)) == 36


def test_boxes_that_are_cropped_away_take_their_classes_along(shard, any_server):
    recipe = presets.detection(shard, batch_size=6, size=(96, 140), crop_scale=(0.2, 0.5))
    assert 10 < check_boxes_against_pixels(epoch_of(recipe, any_server)) < 36


def test_boxes_follow_a_crop_that_pads(shard, any_server):
    preset = presets.detection(shard, batch_size=6)
    steps = [ops.RandomHorizontalFlip(1), ops.CenterCrop((70, 130)), ops.Resize((100, 150))]
    image = Field("image", [ops.Decode(), *steps, ops.Normalize(), ops.Layout("CHW")])
    recipe = preset.replace(fields=[image, *preset.fields[1:]])
    assert check_boxes_against_pixels(epoch_of(recipe, any_server)) > 30


def test_a_batch_may_have_no_boxes_at_all(shard, server):
    with Loader(presets.detection(shard, batch_size=2), server, batch_sampler=[[0, 4]]) as loader:
        (batch,) = loader
        assert loader.fields["boxes"].shape == (None, 4)
    assert [boxes.shape for boxes in batch["boxes"]] == [(0, 4), (0, 4)]
    assert as_lists(batch["classes"]) == [[], []]


def test_exif_does_not_rotate_the_image_away_from_its_boxes(tmp_path, any_server):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = example(64, 96, [(16, 16, 48, 32)], exif=exif, quality=100, subsampling=0)
    recipe = presets.detection(
        write_shard(tmp_path / "a.tfrecord", [turned]), batch_size=1, size=None
    )
    (batch,) = epoch_of(recipe, any_server)
    assert batch["image_size"].tolist() == [[64, 96]]
    assert check_boxes_against_pixels([batch]) == 1


def test_boxes_stored_in_one_column_as_pixels_can_be_padded(tmp_path, server):
    image = example(40, 80, [])["image/encoded"]
    examples = [{"image": image, "at": [8, 4, 99, 20]}, {"image": image}]
    source = presets.detection(write_shard(tmp_path / "a.tfrecord", examples), batch_size=2).source
    fields = [
        Field("image", [ops.Decode(), ops.Resize(20)]),
        Field("boxes", [ops.Boxes(["at"], "pixels"), ops.Pad(-1)]),
    ]
    (batch,) = epoch_of(Recipe(source, fields, batch_size=2), server)
    assert batch["boxes"].tolist() == [[[4, 2, 40, 10]], [[-1] * 4]]
    assert batch["boxes_length"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({CORNERS[2]: [30.0]}, 'stored_as="pixels"'),
        ({CORNERS[2]: [0.0]}, r"not \(left, top, right, bottom\)"),
        ({CORNERS[2]: [float("nan")]}, r"not \(left, top, right, bottom\)"),
        ({CORNERS[2]: []}, "not four for each box"),
        ({CLASS: [1, 2]}, "2 values for 1 boxes"),
    ],
)
def test_boxes_that_make_no_sense_name_their_sample(tmp_path, server, change, reason):
    good = example(40, 40, [(4, 4, 20, 20)])
    path = write_shard(tmp_path / "a.tfrecord", [good, good | change])
    with pytest.raises(SampleError, match=f"#1.*{reason}"):
        epoch_of(presets.detection(path, batch_size=2, train=False), server)


def test_options_that_contradict_each_other_are_refused():
    with pytest.raises(RecipeError, match="crop_scale"):
        presets.detection("x", batch_size=1, size=None, crop_scale=(0.5, 1))
    with pytest.raises(RecipeError, match="shorter side"):
        presets.detection("x", batch_size=1, size=(2, 3), keep_ratio=True)


@needs_shared_data
@pytest.mark.parametrize("name", ["detection_raccoon.record", "detection_datumaro.tfrecord"])
def test_real_records_keep_their_boxes_and_class_names(any_server, name):
    path = SHARED_DATA / "tfrecord" / name
    preset = presets.detection(path, batch_size=8, size=(50, 100), train=False)
    names = Field("text", [ops.PerBox(), ops.Text()], "image/object/class/text", default=())
    stored = [Field(corner, [ops.Ragged()]) for corner in CORNERS]
    for batch in epoch_of(preset.replace(fields=[*preset.fields, names, *stored]), any_server):
        for row, boxes in enumerate(batch["boxes"]):
            fractions = np.stack([batch[corner][row] for corner in CORNERS], axis=1)
            assert boxes == pytest.approx(fractions.clip(0, 1) * [100, 50, 100, 50], abs=1e-3)
            assert [type(text) for text in batch["text"][row]] == [str] * len(boxes)


def test_the_example_draws_the_boxes(shard, server, tmp_path):
    script, drawn = REPOSITORY / "examples" / "detection.py", tmp_path / "drawn.png"
    subprocess.run([sys.executable, script, shard, drawn, "--server", server], check=True)
    assert (255, 128, 0) in [colour for _, colour in Image.open(drawn).getcolors(2**24)]
