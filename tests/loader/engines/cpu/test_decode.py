import io

import numpy as np
import pytest
from PIL import Image

from feedline import Loader, ops, presets
from feedline_loader.engines.cpu.engine import TunedEngine
from feedline_loader.planning.field import IMAGE_OPS
from feedline_loader.planning.steps import ImageJob
from support.images import encoded, picture
from support.in_process import apply_op, draws_for, plan_for


@pytest.mark.parametrize("preset", [presets.imagenet_eval, presets.imagenet_train])
def test_a_reduced_decode_shows_the_same_picture_in_every_orientation(tmp_path, server, preset):
    # Sides that are not multiples of eight, so that an offset caused by the orientation would show.
    image = picture(0, 100, 130).resize((1033, 777))
    for orientation in range(1, 9):
        exif = image.getexif()
        exif[0x0112] = orientation
        image.save(tmp_path / f"{orientation}.jpg", exif=exif, quality=95)
    image.save(tmp_path / "other.png")
    options = {"batch_size": 9, "size": 64, "dtype": "uint8", "shuffle": False}
    options |= {"resize": 70} if preset is presets.imagenet_eval else {}
    (full,), (reduced,) = (
        Loader(preset(tmp_path, reduced_decode=flag, **options), server) for flag in (False, True)
    )
    differences = np.abs(full["image"].astype(int) - reduced["image"]).mean(axis=(1, 2, 3))
    assert 0 < differences[:8].min() <= differences[:8].max() < 1.5
    assert differences[8] == 0


@pytest.mark.parametrize("cache_bytes", [0, 10**7])
@pytest.mark.parametrize(
    "op",
    [
        ops.CenterCrop((50, 200)),
        ops.RandomCrop(90, 30, padding_mode="reflect"),
        ops.Letterbox(64, "bicubic"),
    ],
    ids=repr,
)
def test_padding_and_filters_ignore_what_was_decoded_around_a_crop(op, cache_bytes):
    """A spliced JPEG has a margin around the crop, and the cache holds the whole image."""
    file = encoded(picture(0, 300, 400), quality=90)
    whole = np.asarray(Image.open(io.BytesIO(file)))
    expected = apply_op("tuned", [whole[101:201, 150:270]] * 4, op)

    plan = plan_for([whole] * 4, lambda _: None)
    plan.crop(plan.broadcast((101, 150)), plan.broadcast((100, 120)))
    IMAGE_OPS[type(op)](op, plan, draws_for(4))
    job = ImageJob([file] * 4, ops.Decode(), {"": plan.view()}, plan.stored_size)
    run = TunedEngine(1, cache_bytes).new_runner()
    for _ in range(2):
        output = plan.view().allocate(np.zeros)
        run(job, {"": output})
        np.testing.assert_array_equal(output, expected)
