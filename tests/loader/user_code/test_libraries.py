"""torchvision and albumentations transforms in `ops.Call`, with masks and boxes too.

Each box is painted in the colour channel of its class, and the mask has a bit for each channel, so
the pixels say where both must be.
"""

import contextlib
import itertools
import os
import random
import signal

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from PIL import Image
from timm.data import create_transform
from torchvision import transforms as v1
from torchvision.transforms import v2

from feedline import Field, Loader, Recipe, SourceError, ops, sources
from support.batches import fingerprints, labels_only
from support.boxes import paint_boxes, random_boxes
from support.images import encoded
from support.records import epoch_of
from support.tfrecords import write_shard

pytestmark = pytest.mark.usefixtures("private")

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
MASK = Field("mask", [ops.Mask(ignore=0)])
BOXES = [Field("boxes", [ops.Boxes(["xyxy"], "pixels")]), Field("classes", [ops.PerBox()])]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    examples = []
    for height, width, boxes in random_boxes(16, max_side=90):
        pixels = paint_boxes(height, width, boxes)
        examples.append(
            {
                "image": encoded(Image.fromarray(pixels), "PNG"),
                "mask": encoded(Image.fromarray(bits_of(pixels).astype(np.uint8)), "PNG"),
                "xyxy": boxes.ravel().astype(float).tolist(),
                "classes": list(range(len(boxes))),
            }
        )
    return write_shard(tmp_path_factory.mktemp("painted") / "train.tfrecord", examples)


def bits_of(pixels):
    return (pixels > 127) @ [1, 2, 4]


def batches_of(source, steps, *others, **options):
    fields = [Field("image", [ops.Decode(), *steps]), *others]
    return epoch_of(Recipe(source, fields, **{"batch_size": 24, **options}), None)


@pytest.mark.parametrize(
    ("transform", "apply"),
    [
        (
            v1.Compose([v1.Resize((20, 30)), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
            lambda transform, pixels: transform(Image.fromarray(pixels)),
        ),
        (
            v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]),
            lambda transform, pixels: transform(v2.functional.to_image(pixels)),
        ),
        (create_transform(24), lambda transform, pixels: transform(Image.fromarray(pixels))),
        (
            v1.Compose([v1.Lambda(v1.functional.to_tensor), v1.Normalize(MEAN, STD)]),
            lambda transform, pixels: transform(Image.fromarray(pixels)),
        ),
        (v2.Pad(3), lambda transform, pixels: transform(Image.fromarray(pixels))),
        (
            A.Compose([A.Resize(20, 30), A.Normalize(MEAN, STD), ToTensorV2()]),
            lambda transform, pixels: transform(image=pixels)["image"],
        ),
    ],
    ids=["v1", "v2 on tensors", "timm", "Lambda", "v2 on Pillow images", "albumentations"],
)
def test_a_transform_gives_what_it_gives_alone(photos, transform, apply):
    (plain,) = batches_of(photos, [ops.CenterCrop(40)])
    (batch,) = batches_of(photos, [ops.CenterCrop(40), ops.Call(transform)])
    expected = np.stack([apply(transform, pixels.copy()) for pixels in plain["image"]])
    assert batch["image"].dtype == expected.dtype
    assert np.array_equal(batch["image"], expected)


def test_native_ops_follow_a_tensor(photos):
    steps = [ops.CenterCrop(40), ops.Normalize(MEAN, STD), ops.Layout("CHW")]
    (native,) = batches_of(photos, steps)
    (batch,) = batches_of(photos, [ops.Call(v2.PILToTensor()), *steps])
    np.testing.assert_allclose(batch["image"], native["image"], atol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        v2.Compose([v2.RandomCrop(20), v2.ColorJitter(0.5)]),
        A.Compose([A.RandomCrop(20, 20), A.OneOf([A.GaussNoise(), A.ColorJitter()], p=1)], seed=7),
    ],
    ids=["torchvision", "albumentations"],
)
def test_augmentation_depends_on_the_seed_and_position_alone(photos, transform):
    source = sources.Items([next(photos.glob("*/*.jpg"))] * 12, [0] * 12)
    whole, in_fives, reseeded = (
        [digest for _, digest in fingerprints(batches_of(source, [ops.Call(transform)], **options))]
        for options in ({}, {"batch_size": 5}, {"seed": 1})
    )
    assert whole == in_fives
    assert len({*whole, *reseeded}) == 24


def noise_recipe(photos, crash_markers=None):
    def noise(_):
        values = random.random(), np.random.random(), torch.rand(1).item()
        if crash_markers and values[0] < 0.2:
            with contextlib.suppress(FileExistsError):
                (crash_markers / str(values[0])).touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
        return np.array(values)

    recipe = labels_only(photos, 36, batch_size=4, shuffle=True)
    return recipe.replace(fields=[Field("image", [ops.Call(noise)], "label")])


@pytest.mark.filterwarnings("ignore:.*is replaced")
def test_bytes_are_the_same_on_three_ranks_after_a_resume_and_after_crashes(photos, tmp_path):
    recipe = noise_recipe(photos)
    with Loader(recipe) as loader:
        first = list(itertools.islice(loader, 4))
        state = loader.state_dict()
    with Loader(recipe) as loader:
        whole, second_epoch = list(loader), list(loader)
        loader.load_state_dict(state)
        assert fingerprints([*first, *loader]) == fingerprints(whole)
    assert len(np.unique([batch["image"] for batch in whole + second_epoch])) == 2 * 36 * 3
    ranks = [fingerprints(epoch_of(recipe, None, rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(itertools.chain(*ranks)) == sorted(fingerprints(whole))
    assert fingerprints(epoch_of(noise_recipe(photos, tmp_path), None)) == fingerprints(whole)
    assert len(list(tmp_path.iterdir())) > 3


def with_boxes(box_format, **options):
    steps = [A.HorizontalFlip(), A.RandomRotate90(), A.RandomCrop(36, 44), A.Resize(72, 88, 0)]
    return A.Compose(steps, bbox_params=A.BboxParams(box_format, **options))


def transpose(image, mask, boxes, classes):
    return image.swapaxes(0, 1), mask.T, boxes[::-1, [1, 0, 3, 2]], classes[::-1]


@pytest.mark.parametrize(
    "function",
    [
        with_boxes("pascal_voc"),
        with_boxes("coco", label_fields=["category"]),
        with_boxes("yolo"),
        v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(40), v2.SanitizeBoundingBoxes()]),
        v2.Compose([v2.ToImage(), v2.RandomZoomOut(), v2.RandomCrop(50)]),
        transpose,
    ],
    ids=["pascal_voc", "coco", "yolo", "v2", "v2 on tensors", "plain"],
)
@pytest.mark.parametrize("has_later_ops", [False, True])
def test_masks_and_boxes_stay_on_their_pixels(shard, function, has_later_ops):
    steps = [ops.CenterCrop((56, 60)), ops.RandomVerticalFlip(), ops.Call(function)]
    if has_later_ops:
        steps += [ops.RandomCrop(38, 2), ops.Layout("HWC")]
    (batch,) = batches_of(shard, steps, MASK, *BOXES)
    seen = 0
    for image, mask, boxes, classes in zip(*batch.values(), strict=True):
        pixels = np.moveaxis(image, 0, -1) if len(image) == 3 else image
        assert (mask.dtype, boxes.dtype, classes.dtype) == ("int64", "float32", "int64")
        assert np.array_equal(mask, bits_of(pixels))
        by_class = dict(zip(classes.tolist(), boxes, strict=True))
        for channel in range(3):
            ys, xs = np.nonzero(pixels[..., channel])
            if len(xs):
                painted = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
                assert by_class.pop(channel) == pytest.approx(painted, abs=0.01)
                seen += 1
        assert all(min(box[2:] - box[:2]) < 0.01 for box in by_class.values())
    assert seen > 3


def test_a_function_that_moves_no_pixel_may_leave_the_annotations_alone(shard):
    (native,) = batches_of(shard, [ops.CenterCrop(50)], MASK)
    steps = [ops.Call(v1.RandomInvert(1), annotations=False), ops.CenterCrop(50)]
    (batch,) = batches_of(shard, steps, MASK)
    assert np.array_equal(batch["image"], 255 - native["image"])
    assert np.array_equal(batch["mask"], native["mask"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (ops.Call(v1.RandomHorizontalFlip()), "use torchvision.transforms.v2"),
        (ops.Call(A.HorizontalFlip()), "Compose with bbox_params"),
        (ops.Call(lambda image: image), r"Call\(annotations=False\)"),
        (ops.Call(v2.CenterCrop(9), annotations=False), "changed the image's size"),
    ],
)
def test_annotations_are_never_left_behind_silently(shard, call, message):
    with pytest.raises(SourceError, match=message):
        batches_of(shard, [call], MASK, *BOXES)
