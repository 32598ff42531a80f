"""Data as people have it, from the file to the batch, through a real server on both engines."""

import gzip
import io
import shutil
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from feedline import FeedlineWarning, Field, Loader, Recipe, SourceError, ops
from feedline.sources import Auto, Items, ListFile
from support.images import encoded, picture
from support.shared import SHARED_DATA, needs_shared_data
from support.tfrecords import write_image_shards

from .loader.images.forms import FLAWED_METADATA, all_forms, by_pillow, exif_with

JPEG = encoded(picture(0, 16, 16))
LABEL = Field("label", optional=True)


def samples(source, server, *fields, **options):
    source = Auto(source) if isinstance(source, Path) else source
    with Loader(Recipe(source, fields, 64, **options), server, collate_fn=list) as loader:
        return [sample for batch in loader for sample in batch]


def image(*steps):
    return Field("image", steps or (ops.Decode(),))


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def assert_close(found, expected, name):
    assert found.shape == expected.shape, name
    assert np.abs(found.astype(int) - expected).max() <= 1, name


@FLAWED_METADATA
def test_every_form_is_told_by_content_and_decodes_as_in_pillow(any_server, tmp_path):
    files = {f"{name}.JPG": data for name, data in all_forms().items()}
    found = samples(write(tmp_path, files), any_server, image())
    assert len(found) == len(files)
    for sample in found:
        assert_close(sample["image"], by_pillow(files[sample.names], 3, True), sample.names)


@pytest.mark.parametrize("exif", [True, False])
def test_exif_comes_before_any_crop_and_has_a_switch(any_server, tmp_path, exif):
    files = {}
    for turn, format in [(turn, kind) for turn in range(1, 9) for kind in ("jpeg", "png", "webp")]:
        data = encoded(picture(turn, 48, 80), format, exif=exif_with(turn))
        files[f"turned/{turn}.{format}"] = data
        files[f"plain/{turn}.{format}"] = encoded(Image.fromarray(by_pillow(data, 3, exif)), "PNG")
    write(tmp_path, files)
    field = image(ops.Decode(exif=exif), ops.RandomResizedCrop(24), ops.RandomHorizontalFlip())
    turned, plain = (samples(tmp_path / name, any_server, field) for name in ("turned", "plain"))
    assert len(turned) == 24
    for one, other in zip(turned, plain, strict=True):
        assert_close(one["image"], other["image"], one.names)


def test_a_crop_of_one_edge_column_has_the_right_colours(any_server, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 18, 3), np.uint8))
    files = {}
    for number in range(96):
        data = encoded(
            noise, subsampling="4:2:0", quality=95, exif=exif_with(6 if number % 8 == 0 else 1)
        )
        files[f"jpeg/{number}.jpg"] = data
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        files[f"png/{number}.jpg"] = encoded(upright, "PNG")
    write(tmp_path, files)
    field = image(ops.Decode(), ops.RandomResizedCrop(4, (0.04, 0.06), (0.25, 0.3), "nearest"))
    pairs = (samples(tmp_path / name, any_server, field) for name in ("jpeg", "png"))
    for one, other in zip(*pairs, strict=True):
        assert_close(one["image"], other["image"], one.names)


@needs_shared_data
def test_real_images(any_server):
    with pytest.warns(FeedlineWarning, match=r"jpeg12bit\.jpg.*12-bit"):
        found = samples(SHARED_DATA / "images", any_server, image(), on_error="skip")
    assert len(found) == len(list(SHARED_DATA.glob("images/*"))) - 1
    for sample in found:
        data = (SHARED_DATA / "images" / sample.names).read_bytes()
        # This one has lost nothing but the second byte of its end marker.
        data += b"\xd9" * (sample.names == "truncated.jpg")
        assert_close(sample["image"], by_pillow(data, 3, True), sample.names)


REAL_LISTS = {
    "bom_crlf_nolabel.lst": lambda line: (line[3:], None),
    "caffe_nested.txt": lambda line: (line.split()[0], int(line.split()[1])),
    "csv_header.csv": lambda line: (line.split(",")[0], int(line.split(",")[1])),
    "multilabel.txt": lambda line: (line.split()[0][2:], list(map(int, line.split()[1:]))),
    "mxnet_backslash.lst": lambda line: (line.split()[2].replace("\\", "/"), int(line.split()[1])),
    "tab_string_labels.tsv": lambda line: (
        line.split()[0],
        ["banana", "hotdog", "tomato"].index(line.split()[1]),
    ),
}


@needs_shared_data
@pytest.mark.parametrize("name", REAL_LISTS)
def test_real_lists(any_server, tmp_path, name):
    path = shutil.copy(SHARED_DATA / "lists" / name, tmp_path / name)
    lines = (tmp_path / name).read_text("utf-8-sig").splitlines()["header" in name :]
    expected = list(map(REAL_LISTS[name], lines))
    write(tmp_path, {path: JPEG for path, _ in expected})
    found = samples(path, any_server, image(), LABEL)
    assert [(s.names, s["label"].tolist() if "label" in s else None) for s in found] == expected


@needs_shared_data
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("imagenet_style_validation-00000-of-00002", 64),
        ("*_validation-00000-of-00002", 64),
        ("tfds_cifar10.tfrecord", 128),
        ("detection_raccoon.record", 40),
        ("detection_datumaro.tfrecord", 1),
    ],
)
def test_real_shards_of_images(any_server, name, count):
    stored = Field("stored", column="image")
    found = samples(SHARED_DATA / "tfrecord" / name, any_server, image(), stored, LABEL)
    assert len(found) == count
    for sample in found:
        assert_close(sample["image"], by_pillow(sample["stored"], 3, True), sample.names)
        assert "detection" in name or 0 <= sample["label"] <= 9


@needs_shared_data
def test_real_shards_of_other_kinds(any_server):
    folder = SHARED_DATA / "tfrecord"
    with pytest.raises(SourceError, match="every shard is empty"):
        samples(folder / "empty_validation-00000-of-00002", any_server, LABEL)
    with pytest.raises(SourceError, match=r"Base64.*RawPixels"):
        samples(folder / "gzip_base64_raw.tfrecord.gz", any_server, image())
    raw = image(ops.RawPixels(shape_column=("image_height", "image_width"), base64=True))
    found = samples(folder / "gzip_base64_raw.tfrecord.gz", any_server, raw, Field("image_width"))
    assert [each["image"].shape[1] == each["image_width"] for each in found] == [True, True]
    fields = map(Field, ["x_int", "x_float", "x_byte", "x_int_seq", "x_float_seq", "x_byte_seq"])
    assert len(samples(folder / "sequence_example.tfrecord", any_server, *fields)) == 4


def test_compressed_empty_and_truncated_shards_in_one_folder(any_server, tmp_path):
    first, second, third = write_image_shards(tmp_path)
    whole = samples(tmp_path, any_server, image(), LABEL)
    first.write_bytes(gzip.compress(first.read_bytes()))
    second.write_bytes(zlib.compress(second.read_bytes()))
    third.write_bytes(third.read_bytes()[:-9])
    (tmp_path / "train-00003-of-00003").touch()
    with pytest.raises(SourceError, match=third.name):
        samples(tmp_path, any_server, image())
    with pytest.warns(FeedlineWarning, match=third.name):
        kept = samples(tmp_path, any_server, image(), LABEL, on_error="skip")
    for one, other in zip(kept, whole[:-1], strict=True):
        np.testing.assert_equal(dict(one), dict(other))


@pytest.mark.parametrize("forms", ["NFC NFC NFD", "NFD NFD NFC", "NFC NFD NFC"])
def test_accents_may_be_composed_otherwise_than_on_disk(server, tmp_path, forms):
    folder, name, line = map(unicodedata.normalize, forms.split(), ["été", "한 é", "été/한 é"])
    write(tmp_path, {f"{folder}/{name}": JPEG, "list.txt": f"{line} 3\n".encode()})
    (sample,) = samples(tmp_path / "list.txt", server, Field("image"), LABEL)
    assert (sample["image"], sample["label"], sample.names) == (JPEG, 3, line)


def test_flags_are_as_many_classes_as_columns(server, tmp_path):
    rows = b"a.jpg,1,0,1\na.jpg,0,0,0\n"
    write(tmp_path, {"a.jpg": JPEG, "bare.csv": rows, "named.csv": b"file,sky,sea,sand\n" + rows})
    names = ["sky", "sea", "sand"]
    with Loader(Recipe(Auto(tmp_path / "bare.csv"), [LABEL]), server) as loader:
        assert (loader.num_classes, loader.classes) == (3, None)
    for source in (
        Auto(tmp_path / "named.csv"),
        ListFile(tmp_path / "bare.csv", classes=names),
        Items(["a.jpg"] * 2, [(1, -1, 1), (-1, -1, -1)], tmp_path, classes=names),
    ):
        found = samples(source, server, Field("class_name"))
        assert [each["class_name"] for each in found] == ["sky, sand", ""]
    with pytest.raises(SourceError, match="3 flags, but classes= has 4"):
        samples(ListFile(tmp_path / "bare.csv", classes=[*names, "sun"]), server, LABEL)
