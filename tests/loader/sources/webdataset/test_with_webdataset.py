"""Shards written by `webdataset` and GNU tar, compared with what `webdataset` reads back."""

import json
import subprocess

import numpy as np
import pytest
import webdataset

from feedline import Field, Loader, Recipe, ops, presets, sources
from support.file_sources import column, open_local

LONG_FOLDER = "ü/" + "/".join(["a folder with a long name"] * 5)


def read_back(*paths):
    shards = [str(path) for path in paths]
    dataset = webdataset.WebDataset(shards, shardshuffle=False)
    decoded = dataset.decode(webdataset.autodecode.basichandlers, partial=True)
    return list(decoded)


def sample(number):
    """Every third sample has no caption, and every other one has a PNG."""
    return {
        "__key__": f"{LONG_FOLDER}/{number:03}" if number % 4 else f"{number:03}",
        "png" if number % 2 else "jpg": b"image %d" % number,
        "cls": number % 5,
        "json": {"width": 10 + number, "score": number / 2, "exif": {"make": f"00{number}"}},
        "embedding.npy": np.arange(3, dtype=np.float16) + number,
        **({"txt": f"{number} 猫\n"} if number % 3 else {}),
    }


def assert_same(source, expected):
    assert column(source, "__key__") == [each["__key__"] for each in expected]
    assert column(source, "image") == [each.get("jpg") or each["png"] for each in expected]
    assert column(source, "label") == [each["cls"] for each in expected]
    for name in ("jpg", "png", "txt"):
        assert column(source, name) == [each.get(name) for each in expected]
    assert column(source, "cls") == [[each["cls"]] for each in expected]
    documents = [each["json"] for each in expected]
    assert list(map(json.loads, column(source, "json"))) == documents
    assert column(source, "json.width") == [[each["width"]] for each in documents]
    assert column(source, "json.score") == [[each["score"]] for each in documents]
    assert column(source, "json.exif.make") == [each["exif"]["make"] for each in documents]
    assert column(source, "embedding.npy") == [each["embedding.npy"].tolist() for each in expected]


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tar.bz2", ".tar.xz"])
def test_shards_of_a_shard_writer(data, suffix):
    with webdataset.ShardWriter(f"{data}/train-%03d{suffix}", maxcount=5, verbose=0) as writer:
        for number in range(12):
            writer.write(sample(number))
    expected = read_back(*sorted(data.iterdir()))
    assert len(expected) == 12
    for path in ("train-{000..002}" + suffix, "train-*", "."):
        assert_same(open_local(sources.WebDataset(path), data), expected)
        assert open_local(sources.Auto(path), data).run_starts.tolist() == [0, 5, 10]


@pytest.mark.parametrize("tar_format", ["gnu", "oldgnu", "posix", "ustar"])
def test_shards_of_gnu_tar(data, tmp_path, tar_format):
    for number in range(8):
        members = webdataset.writer.make_encoder(True)(sample(number))
        key = tmp_path / "files" / members.pop("__key__")
        key.parent.mkdir(parents=True, exist_ok=True)
        for extension, content in members.items():
            key.with_name(f"{key.name}.{extension}").write_bytes(content)
    command = ["tar", "--sort=name", f"--format={tar_format}", "-cf", data / "a.tar", "."]
    subprocess.run(command, cwd=tmp_path / "files", check=True)
    expected = read_back(data / "a.tar")
    assert len(expected) == 8
    assert_same(open_local(sources.Auto("a.tar"), data), expected)


@pytest.fixture(scope="module")
def photo_shards(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    classes = sorted(path.name for path in photos.iterdir())
    with webdataset.ShardWriter(f"{folder}/%d.tar", maxcount=10, verbose=0) as writer:
        for number, path in enumerate(sorted(photos.glob("*/*"))):
            label = classes.index(path.parent.name)
            members = {"jpg": path.read_bytes(), "cls": label, "json": {"name": path.parent.name}}
            if number % 2:
                members |= {"txt": f"photo {number}", "rank.cls": number}
            writer.write({"__key__": f"{number:03}", **members})
    return folder


def batches(recipe, server):
    with Loader(recipe, server) as loader:
        return [{name: np.array(batch[name]) for name in batch} for batch in loader]


def test_shards_give_the_batches_of_a_folder(photos, photo_shards, server):
    by_name = sources.WebDataset(str(photo_shards), label_key="json.name")
    folder, *others = (
        batches(presets.imagenet_train(source, batch_size=8, size=16), server)
        for source in (photos, f"{photo_shards}/{{0..2}}.tar", by_name)
    )
    for other in others:
        np.testing.assert_equal(other, folder)


def test_defaults_stand_in_for_missing_members(photo_shards, server):
    fields = [Field("txt", default=""), Field("rank.cls", default=-1)]
    (batch,) = batches(Recipe(sources.WebDataset(str(photo_shards)), fields, batch_size=24), server)
    assert batch["txt"].tolist() == [f"photo {n}" if n % 2 else "" for n in range(24)]
    assert batch["rank.cls"].tolist() == [n if n % 2 else -1 for n in range(24)]


def test_a_mix_numbers_the_classes_of_shards_and_a_folder_alike(photos, photo_shards, server):
    mix = sources.Mix([sources.WebDataset(str(photo_shards), label_key="json.name"), str(photos)])
    fields = [Field("image", [ops.Decode(), ops.Resize((8, 8))]), Field("label")]
    from_shards, from_folder = batches(Recipe(mix, fields, batch_size=24), server)
    np.testing.assert_equal(from_shards, from_folder)
