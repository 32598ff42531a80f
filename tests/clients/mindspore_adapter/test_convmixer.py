import numpy as np
import pytest
from mindspore.dataset import vision
from PIL import Image

from feedline import Loader, presets, sources
from support.images import picture

SHAPES = [(150, 230), (240, 131), (61, 47), (90, 200)] * 3
TURNED = 0x0112, 6


def crops_drawn(folder, server):
    """Each sample's (top, left, height, width) and flip, read from images of coordinates."""
    paths = [folder / f"{index}.png" for index in range(len(SHAPES))]
    for path, shape in zip(paths, SHAPES, strict=True):
        Image.fromarray(np.dstack([*np.indices(shape), np.zeros(shape)]).astype("u1")).save(path)
    options = {"size": 256, "interpolation": "nearest", "dtype": "uint8", "shuffle": False}
    recipe = presets.convmixer(sources.Items(paths), batch_size=len(paths), **options)
    for rows, columns, _ in next(iter(Loader(recipe, server)))["image"].astype(int):
        box = rows.min(), columns.min(), np.ptp(rows) + 1, np.ptp(columns) + 1
        yield [int(number) for number in box], columns[0, 0] > columns[0, -1]


@pytest.mark.parametrize("size", [(40, 56), (224, 160)])
def test_pixels_are_those_of_mindspores_operators(tmp_path, any_server, size):
    paths = [tmp_path / f"{index}.jpg" for index in range(len(SHAPES))]
    exif = Image.Exif()
    exif.update([TURNED])
    for index, (path, shape) in enumerate(zip(paths, SHAPES, strict=True)):
        picture(index, *shape).save(path, quality=90, exif=exif if index % 3 == 0 else b"")
    source = sources.Items(paths, range(len(paths)))
    recipe = presets.convmixer(source, batch_size=len(paths), size=size, shuffle=False)
    (batch,) = Loader(recipe, any_server)
    assert (batch["image"].dtype, batch["label"].dtype) == (np.float32, np.int32)

    crops = list(crops_drawn(tmp_path, any_server))
    assert {flipped for _, flipped in crops} == {False, True}
    for path, image, (box, flipped) in zip(paths, batch["image"], crops, strict=True):
        expected = np.fromfile(path, np.uint8)
        for operator in (
            vision.Decode(),
            vision.ResizedCrop(*box, size, vision.Inter.BILINEAR),
            vision.RandomHorizontalFlip(float(flipped)),
            vision.Rescale(1 / 255, 0),
            vision.Normalize([0.1307] * 3, [0.3081] * 3),
            vision.HWC2CHW(),
        ):
            expected = operator(expected)
        assert image.shape == expected.shape
        assert np.abs(image - expected).mean() * 0.3081 * 255 <= 0.5


def test_it_shuffles_and_drops_the_short_batch(photos, server):
    ids = [batch.ids for batch in Loader(presets.convmixer(photos, batch_size=5, size=8), server)]
    assert np.shape(ids) == (4, 5)
    assert np.ravel(ids).tolist() != sorted(np.ravel(ids))
