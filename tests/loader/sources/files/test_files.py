import hashlib
import os
import shutil
import struct

import numpy as np
import pytest

from feedline_loader.limits import DataLimits
from feedline_protocol.errors import AccessError, LimitError, SourceError
from feedline_protocol.sources import Auto, Folder, Items, ListFile
from support.file_sources import column, open_local, touch
from support.tfrecords import write_image_shards

NAMES = ["cat/1.jpg", "cat/22.jpg", "dog/333.jpg"]


def test_columns_stay_in_step_for_any_ids(data):
    touch(data, *NAMES)
    source = open_local(Items(NAMES, ["tabby", "manx", "pug"]), data)
    rows = source.read(np.array([2, 0, 2]), ["image", "label", "path", "class_name"]).columns
    assert rows["path"] == [NAMES[2], NAMES[0], NAMES[2]]
    assert rows["image"] == [path.encode() for path in rows["path"]]
    assert rows["class_name"] == ["pug", "tabby", "pug"]
    np.testing.assert_array_equal(rows["label"], np.array([1, 2, 1], np.int64), strict=True)


@pytest.mark.parametrize(
    ("labels", "dtype", "num_classes"),
    [
        ([4, 0, 1], np.int64, 5),
        ([1.0, 2, 0.5], np.float32, None),
        ([[1], [2], [0]], np.int64, 3),
        ([[0, 1], [1, 1], [0, 0]], np.int64, 2),
        ([[3, 1], [], [2]], np.int64, 4),
    ],
)
def test_items_keep_the_type_and_shape_of_their_labels(data, labels, dtype, num_classes):
    touch(data, *NAMES)
    source = open_local(Items(NAMES, labels), data)
    assert column(source, "label") == labels
    assert source.read(np.array([0]), ["label"]).columns["label"][0].dtype == dtype
    assert (source.classes, source.num_classes) == (None, num_classes)


def test_items_that_cannot_work_are_refused(data):
    touch(data, *NAMES)
    with pytest.raises(SourceError, match=r"labels\[1\]: the label is 'x'"):
        open_local(Items(NAMES, [0, "x", 1]), data)
    with pytest.raises(SourceError, match=r"labels\[2\]: the label is 2.* 0 to 1"):
        open_local(Items(NAMES, [0, 1, 2], classes=["a", "b"]), data)
    with pytest.raises(SourceError, match="root="):
        open_local(Items(["1.jpg"]), data)
    assert column(open_local(Items(["1.jpg"], root="cat"), data), "image") == [b"cat/1.jpg"]


def test_a_bad_file_is_an_error_of_its_row_alone(data):
    touch(data, "a.jpg", "oversized.jpg", "dir.jpg/x")
    os.mkfifo(data / "pipe.jpg")
    paths = ["gone.jpg", "oversized.jpg", "a.jpg", "dir.jpg", "pipe.jpg"]
    source = open_local(Items(paths), data, limits=DataLimits(max_record_bytes=10))
    rows = source.read(np.arange(5), ["image"])
    assert rows.columns["image"][2] == b"a.jpg"
    reasons = {0: "missing", 1: "--max-record-bytes", 3: "folder", 4: "Not a regular file"}
    assert rows.errors.keys() == reasons.keys()
    assert all(reason in rows.errors[row] for row, reason in reasons.items())


def test_a_batch_of_too_many_bytes_is_refused(data):
    touch(data, *NAMES)
    with pytest.raises(LimitError, match="--max-batch-bytes"):
        column(open_local(Folder("."), data, limits=DataLimits(max_batch_bytes=20)), "image")


def test_a_sample_outside_the_roots_is_an_access_error(data):
    touch(data.parent, "secret.jpg", "data/a.jpg", "data/b.jpg")
    for path in ("../secret.jpg", "../absent.jpg", str(data.parent / "secret.jpg")):
        (data / "list").write_text(f"a.jpg 0\n{path} 1\n")
        with pytest.raises(AccessError):
            open_local(ListFile("list"), data)
    source = open_local(Items(["a.jpg", "b.jpg"]), data)
    (data / "b.jpg").unlink()
    (data / "b.jpg").symlink_to("../secret.jpg")
    with pytest.raises(AccessError):
        column(source, "image")
    assert not source.is_current()


def test_digests_are_those_that_checkpoints_hold(data):
    touch(data, *NAMES)
    names = hashlib.sha256(b"\0cat/1.jpg\0cat/22.jpg\0dog/333.jpg").digest()
    listing = names + b"<i8" + struct.pack("<3I3q", 1, 1, 1, 0, 0, 1)
    source = open_local(Folder("."), data)
    assert source.listing_digest == hashlib.sha256(listing).hexdigest()[:16]
    assert source.content_digest == hashlib.sha256(struct.pack("<3q", 9, 10, 11)).hexdigest()[:16]
    others = [None, [0.5, 1.0, 2.0], [[0, 1], [2], []]]
    assert [open_local(Items(NAMES, labels), data).listing_digest for labels in others] == [
        "a95b172c27128a61",
        "516dc2fb3421872f",
        "85ab45afcac83f4c",
    ]


def test_a_large_data_set_hashes_the_sizes_of_an_evenly_spaced_subset(data):
    touch(data, *NAMES)
    paths = [NAMES[index % 3] for index in range(5000)]
    sizes = [len(paths[index * 5000 // 1024]) for index in range(1024)]
    expected = hashlib.sha256(struct.pack("<1024q", *sizes)).hexdigest()[:16]
    assert open_local(Items(paths), data).content_digest == expected


def test_moving_the_data_changes_no_digest(data):
    touch(data / "here", *NAMES)
    shutil.copytree(data / "here", data / "far/away")
    digests = set()
    for folder in (data / "here", data / "far/away"):
        lines = [f"{folder / name},{name[:3]}\n" for name in NAMES]
        (data / "list.csv").write_text("".join(lines))
        for spec in (Folder(folder), ListFile("list.csv"), Items(NAMES, [0, 0, 1], folder)):
            source = open_local(spec, data)
            digests.add((source.listing_digest, source.content_digest))
    assert len(digests) == 1


def test_names_order_labels_and_sizes_each_change_a_digest(data):
    touch(data, *NAMES)
    specs = [
        Items(NAMES, [0, 0, 1]),
        Items(NAMES, [0, 1, 1]),
        Items(NAMES[::-1], [0, 0, 1]),
        Items([*NAMES[:2], "dog/4.jpg"], [0, 0, 1]),
        Items(NAMES, [[0, 0], [], [1]]),
    ]
    assert len({open_local(spec, data).listing_digest for spec in specs}) == len(specs)
    before = open_local(Folder("."), data)
    (data / NAMES[0]).write_bytes(b"x")
    assert not before.is_current()
    assert open_local(Folder("."), data).content_digest != before.content_digest


def test_auto_detects_the_format_at_a_path(data):
    touch(data / "set [1]", *NAMES, "README.txt")
    (data / "list").write_text("set [1]/cat/1.jpg 1\n")
    write_image_shards(data / "shards", count=6)
    (data / "shards/dataset_info.json").write_text("{}")
    shard = max((data / "shards").iterdir(), key=lambda path: path.stat().st_size)
    shutil.copy(shard, data / "records")
    expected = {"set [1]": 3, "set [1]/cat": 2, "list": 1, "shards": 6, "records": 2, "rec*": 2}
    assert {path: open_local(Auto(path), data).count for path in expected} == expected
    assert column(open_local(Auto("list", classes=["a", "b"]), data), "class_name") == ["b"]
    shutil.copy(shard, data / "set [1]")
    refusals = {
        "absent": "does not exist",
        "set [1]/cat/1.jpg": "one image",
        "*/cat/*.jpg": "matches images",
        "set [1]": "both images and TFRecord",
    }
    for path, message in refusals.items():
        with pytest.raises(SourceError, match=message):
            open_local(Auto(path), data)
