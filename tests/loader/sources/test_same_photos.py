"""The same photos give the same pixels and labels in every format."""

import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
import webdataset

from feedline import Loader, presets


@pytest.fixture(scope="module")
def formats(photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for kind in ("tar", "zip"):
        shutil.make_archive(root / "photos", kind, photos)
    paths = sorted(photos.glob("*/*"))
    classes = datasets.ClassLabel(names=sorted({path.parent.name for path in paths}))
    names = [path.parent.name for path in paths]
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    features = datasets.Features(image=datasets.Image(), label=classes)
    table = datasets.Dataset.from_dict({"image": images, "label": names}, features)
    table.to_parquet(root / "images.parquet", batch_size=5)
    pd.DataFrame({"file": map(str, paths), "class": names}).to_parquet(root / "paths.parquet")
    with webdataset.TarWriter(str(root / "shard.tar")) as shard:
        for number, (image, name) in enumerate(zip(images, names, strict=True)):
            label = classes.str2int(name)
            shard.write({"__key__": str(number), "jpg": image["bytes"], "cls": label})
    return root


@pytest.mark.parametrize(
    "name", ["photos.tar", "photos.zip", "shard.tar", "images.parquet", "paths.parquet"]
)
def test_a_format_gives_the_batches_of_the_folder(photos, formats, server, name):
    def first_batch(path):
        with Loader(presets.imagenet_train(path, batch_size=24, size=32), server) as loader:
            (batch,) = loader
            return batch

    batch, expected = first_batch(formats / name), first_batch(photos)
    assert np.array_equal(batch["image"], expected["image"])
    assert batch["label"].tolist() == expected["label"].tolist()
    assert len(set(batch["label"].tolist())) == 3
