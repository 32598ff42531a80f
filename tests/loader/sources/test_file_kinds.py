"""A file or folder that is not what it was taken for is named for what it is."""

import gzip
import json
import pickle
import sqlite3
import tarfile
import zipfile
from contextlib import closing

import numpy as np
import pytest

from feedline import sources
from feedline_protocol.errors import SourceError
from support.file_sources import open_local, touch

COCO = {"info": {"year": 2017}, "images": [{"id": 1, "file_name": "1.jpg"}], "annotations": []}


def write_zip(path, member):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(member, "x")


def write_tar(path):
    with tarfile.open(path, "w") as archive:
        archive.addfile(tarfile.TarInfo("a/1.jpg"))


def write_database(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("create table images (path)")


READ_BY_OTHER_SOURCES = {
    "a.tar": (write_tar, "a tar archive"),
    "a.zip": (lambda path: write_zip(path, "a/1.jpg"), "a ZIP archive"),
    "a.npy": (lambda path: np.save(path, np.zeros(3)), "a NumPy array"),
    "a.npz": (lambda path: np.savez(path, x=np.zeros(3)), r"a NumPy \.npz"),
    "a.parquet": (lambda path: path.write_bytes(b"PAR1\x15\x04\x15\xe0PAR1"), "a Parquet file"),
    "coco.json": (lambda path: path.write_text(json.dumps(COCO)), "a COCO annotation file"),
    "indented.json": (lambda path: path.write_text(json.dumps(COCO, indent=2)), "a COCO"),
}
NOT_READ = {
    "a.xml": (lambda path: path.write_text("<annotation>\n<folder>a</folder>"), "a Pascal VOC"),
    "data_batch_1": (lambda path: path.write_bytes(pickle.dumps({}, 2)), "a pickle"),
    "a.pt": (lambda path: write_zip(path, "a/data.pkl"), "a pickle or a PyTorch file"),
    "a.xlsx": (lambda path: write_zip(path, "[Content_Types].xml"), "a spreadsheet"),
    "a.db": (write_database, "an SQLite database"),
    "a.csv.gz": (lambda path: path.write_bytes(gzip.compress(b"1.jpg,0\n")), "compressed"),
}


@pytest.mark.parametrize("name", READ_BY_OTHER_SOURCES | NOT_READ)
def test_a_file_that_is_no_list_is_named(data, name):
    write, description = (READ_BY_OTHER_SOURCES | NOT_READ)[name]
    write(data / name)
    kinds = [sources.ListFile, sources.TFRecord] if name != "a.csv.gz" else [sources.ListFile]
    for kind in kinds + [sources.Auto, sources.Folder] * (name in NOT_READ):
        with pytest.raises(SourceError, match=f"{name}' is not a .*: it is {description}"):
            open_local(kind(name), data)


@pytest.mark.parametrize(
    "text", ["PAR1_a.jpg,0\n", "<a>.jpg,0\n", '{"file_name": "a.jpg", "annotations": []}\n' * 2]
)
def test_a_faulty_list_is_not_taken_for_another_kind(data, text):
    (data / "list.txt").write_text(text)
    with pytest.raises(SourceError) as raised:
        open_local(sources.ListFile("list.txt"), data)
    assert "is not a list file" not in str(raised.value)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (["images/1.JPEG", "val_annotations.txt"], "val_annotations.txt"),
        (["images_001/1.png", "images_002/2.png", "Data_Entry.csv"], "Data_Entry.csv"),
        (["train/1.jpg", "test/2.jpg", "labels.csv"], "labels.csv"),
        (["cat/1.jpg", "dog/2.jpg", "labels.csv"], None),
        (["001/1.jpg", "002/2.jpg", "names.txt"], None),
        (["cat/1.jpg", "README.txt"], None),
    ],
)
def test_folders_that_are_not_classes_give_a_warning_that_names_the_list(data, files, named):
    touch(data, *files)
    warnings = open_local(sources.Auto("."), data).warnings
    assert [f"If {named!r} holds the labels" in text for text in warnings] == [True] * bool(named)


@pytest.mark.parametrize(
    ("folders", "warns"),
    [
        ("images masks", True),
        ("images annotations", True),
        ("images_001 images_002", True),
        ("mask no_mask", False),
        ("images", False),
    ],
)
def test_folders_that_are_not_classes_give_a_warning_without_a_list(data, folders, warns):
    touch(data, *(f"{folder}/1.png" for folder in folders.split()))
    warnings = open_local(sources.Auto("."), data).warnings
    assert ["do not look like classes" in text for text in warnings] == [True] * warns
    assert not open_local(sources.Auto(".", classes=folders.split()), data).warnings


@pytest.mark.parametrize(
    ("folders", "warning"),
    [
        ("seg_train/forest seg_train/sea", "the one class 'seg_train'"),
        ("set/v1/cat set/v1/dog", "'set/v1/cat', 'set/v1/dog'"),
        ("seg_pred seg_test/sea seg_train/sea", "look like the splits"),
        ("Training_set Test_set", "look like the splits"),
        ("cat cat/kittens cat/old", None),
        ("cat/a cat/b dog/a dog/b", None),
        ("bullet_train steam_train car", None),
    ],
)
def test_a_path_above_the_class_folders_gives_a_warning(data, folders, warning):
    touch(data, *(f"{folder}/1.png" for folder in folders.split()))
    warnings = open_local(sources.Auto("."), data).warnings
    assert [warning in text for text in warnings] == [True] * bool(warning)


@pytest.mark.parametrize("name", ["a.zip", "a.npy"])
def test_a_glob_of_files_that_are_not_shards(data, name):
    READ_BY_OTHER_SOURCES[name][0](data / name)
    with pytest.raises(SourceError, match=f"matches '{name}'.*Mix"):
        open_local(sources.Auto("a.*"), data)


def test_other_sources_say_that_they_do_not_read_inside_archives(data):
    write_zip(data / "a.zip", "a/1.jpg")
    (data / "list.csv").write_text("a/1.jpg,0\n")
    for spec in (
        sources.ListFile("list.csv", root="a.zip"),
        sources.ListFile("a.zip/list.csv"),
        sources.Items(["1.jpg"], root="a.zip/a"),
        sources.Arrays("a.zip/x.npy"),
    ):
        with pytest.raises(SourceError, match=r"leads into an archive.*Unpack 'a\.zip'"):
            open_local(spec, data)


def test_images_are_read_although_other_data_sets_lie_beside_them(data):
    touch(data, "cat/1.jpg", "dog/1.jpg", "labels.npy", "photos.zip", "photos.tar")
    assert open_local(sources.Auto("."), data).classes == ("cat", "dog")
