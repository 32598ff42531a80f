import shutil

import numpy as np
import pytest

from feedline import ops
from support.boxes import WRITERS
from support.images import encoded, picture, write_class_folders
from support.servers import Server
from support.tars import tar_bytes
from support.tfrecords import write_image_shards, write_shard

from .manual import blocks_of

CLASSES = ["cat", "dog", "eel"]


@pytest.fixture(scope="session")
def desk(tmp_path_factory):
    """A folder with small data under the names that the manual uses."""
    folder = tmp_path_factory.mktemp("desk")
    write_photos_and_lists(folder)
    write_masks(folder)
    write_records(folder)
    for kind, write in WRITERS.items():
        write(folder / kind)
    write_parquet(folder)
    write_tars(folder / "tars")
    return folder


@pytest.fixture(scope="session")
def desk_server(desk, isolated_environment):
    """It has the named recipes of the manual."""
    blocks = blocks_of("docs/server.md", "toml")
    config = desk / "recipes.toml"
    config.write_text("\n".join(each.code for each in blocks if each.code.startswith("[recipes.")))
    with Server(desk, "--config", config) as running:
        yield running.address


def write_photos_and_lists(folder):
    photos = folder / "photos"
    write_class_folders(photos, 66)
    for label, name in enumerate(CLASSES):
        (photos / f"class{label}").rename(photos / name)
    for copy in ("train", "imagenet/train"):
        shutil.copytree(photos, folder / copy)
    shutil.make_archive(folder / "photos", "zip", folder, "photos")
    shutil.make_archive(folder / "imagenet", "gztar", folder, "imagenet")
    shutil.copytree(photos / "cat", folder / "val/cat")
    for number, name in enumerate(("a.jpg", "b.jpg")):
        picture(number).save(folder / name)

    samples = [(path.relative_to(photos), path.parent.name) for path in sorted(photos.glob("*/*"))]
    labelled = "".join(f"photos/{path},{name}\n" for path, name in samples)
    (folder / "lists").mkdir()
    (folder / "photos.csv").write_text(labelled)
    (folder / "lists/all.csv").write_text(labelled)
    columns = "".join(f"{path},{name},2020\n" for path, name in samples)
    (folder / "lists/train.csv").write_text("file,species,year\n" + columns)


def write_masks(folder):
    (folder / "images").mkdir()
    (folder / "masks").mkdir()
    (folder / "large").mkdir()
    for number in range(8):
        picture(number).resize((256, 192)).save(folder / f"large/{number}.jpg")
        picture(number).save(folder / f"images/{number}.jpg")
        picture(number).convert("L").point(lambda v: v // 64).save(folder / f"masks/{number}.png")
    shutil.copytree(folder / "images", folder / "clean")
    (folder / "pairs.csv").write_text("".join(f"images/{n}.jpg,masks/{n}.png\n" for n in range(8)))


def write_tars(folder):
    folder.mkdir()
    sample = {"jpg": encoded(picture(0)), "cls": "1", "txt": "a cat", "json": '{"width": 64}'}
    members = {f"{key}.{name}": content for key in range(8) for name, content in sample.items()}
    for shard in range(2):
        (folder / f"train-{shard:03}.tar").write_bytes(tar_bytes(members))


def write_parquet(folder):
    from support.parquet_files import write_table  # The quick run has no pyarrow.

    images = [{"bytes": encoded(picture(n)), "path": f"{n}.jpg"} for n in range(9)]
    others = {"label": CLASSES * 3, "caption": ["a pet"] * 9, "meta": [{"width": 64}] * 9}
    write_table(folder / "pets/train-00000-of-00001.parquet", {"image": images, **others})


def write_records(folder):
    jpeg = encoded(picture(0))
    write_image_shards(folder / "shards")
    for name in ("a.tfrecord", "more/b.tfrecord"):
        write_shard(folder / name, [{"jpeg": jpeg, "class": [number]} for number in range(4)])
    write_shard(folder / "text-0", [{"tokens": list(range(length))} for length in range(1, 9)])
    box = dict(zip(ops.Boxes().columns, ([0.1], [0.2], [0.6], [0.9]), strict=True))
    detection = {"image/encoded": jpeg, "image/object/class/label": [1], **box}
    write_shard(folder / "train.record", [detection] * 8)
    bird = {
        "image": np.asarray(picture(0, 20, 30)).tobytes(),
        "image_shape": [30, 20, 3],
        "caption": [0.5] * 8,
        "caption_shape": [2, 4],
    }
    write_shard(folder / "birds.tfrecord", [bird] * 64)
