import io
import json

import numpy as np
import pytest

from feedline_protocol.errors import SourceError
from support.file_sources import column
from support.tars import numbered


def errors(source, name):
    return source.read(np.arange(source.count), [name]).errors


def with_json(*values):
    return {f"{number}.json": json.dumps({"v": value}) for number, value in enumerate(values)}


def with_labels(*labels):
    return {f"{number}.cls": label for number, label in enumerate(labels)}


def test_each_value_is_listed_once_and_the_layout_says_what_is_missing(open_shard):
    members = {"a.JPG": "1", "a.seg.png": "2", "a.depth.png": "3", "a.cls": "4", "b.png": "5"}
    source = open_shard(members | {"b.json": '{"size": {"w": 1}, "a.b": 2}'})
    listed = ["image", "mask", "label", "depth.png", "json.size.w", "json.a.b", "__key__"]
    assert source.columns() == listed
    assert column(source, "image") == [b"1", b"5"]
    assert column(source, "mask") == [b"2", None]
    assert column(source, "label") == [[4], None]
    assert column(source, "json.a.b") == [None, [2]]
    assert "cls (in 1 of 2 samples)" in source.layout
    assert "The image is jpg or png." in source.layout
    assert not source.require("json.width", optional=True)
    with pytest.raises(SourceError, match=r"no column 'json.width'.*'json.size.w'"):
        source.require("json.width")


def test_two_images_in_a_sample_need_a_choice(open_shard):
    members = {"a.jpg": "1", "a.png": "2", "b.webp": "3"}
    with pytest.raises(SourceError, match=r"several images \(jpg, png, webp\).*image_key="):
        open_shard(members).require("image")
    assert column(open_shard(members, image_key="png;webp;gif"), "image") == [b"2", b"3"]
    with pytest.raises(SourceError, match="more than one of"):
        open_shard(members, image_key="jpg;png")


@pytest.mark.parametrize("option", ["image_key", "label_key"])
def test_a_mistyped_key_lists_the_columns(open_shard, option):
    with pytest.raises(SourceError, match=f"no column 'typo'.*'cls', 'jpg'.*{option}="):
        open_shard(numbered(1), **{option: "typo"})


@pytest.mark.parametrize(
    ("stored", "expected", "dtype"),
    [
        ([20240001, 2**62 + 1], [[20240001], [2**62 + 1]], "int64"),
        ([1, 0.5, None, float("inf")], [[1], [0.5], None, [float("inf")]], "float64"),
        ([1700000000.5], [[1700000000.5]], "float64"),
        ([True, False], [[True], [False]], "bool"),
        (["007", 7, ""], ["007", "7", ""], "str"),
        ([1, 2**64], ["1", str(2**64)], "str"),
        ([[[1, 2], [3, 4]], []], [[[1, 2], [3, 4]], []], "int64"),
        ([["a", "b"], ["c"]], [["a", "b"], ["c"]], "str"),
        ([[[1], [2, 3]], [[4]]], ["[[1], [2, 3]]", "[[4]]"], "str"),
        ([{"a": "猫"}, [None]], ['{"a": "猫"}', "[null]"], "str"),
    ],
)
def test_a_json_value_has_one_type_in_every_batch(open_shard, stored, expected, dtype):
    source = open_shard(with_json(*stored))
    assert column(source, "json.v") == expected
    (first,) = source.read(np.array([0]), ["json.v"]).columns["json.v"]
    assert source.table_columns["json.v"].dtype == getattr(first, "dtype", "str") == dtype


def test_a_member_that_cannot_be_parsed_is_a_bad_sample_only_if_it_is_read(open_shard):
    np.save(pickled := io.BytesIO(), np.array([{}]))
    bad = {"b.jpg": "", "b.txt": b"\xff", "b.json": "{", "b.npy": pickled.getvalue()}
    source = open_shard({"a.json": '{"label": 1}', **bad})
    assert errors(source, "image") == {}
    assert errors(source, "txt") == {1: "its 'txt' member is not UTF-8 text"}
    assert "is not JSON" in errors(source, "json.label")[1]
    assert errors(source, "label") == {1: "its 'json.label' cannot be parsed"}
    assert "allow_pickle" in errors(source, "npy")[1]


def test_numbers_are_kept_and_names_are_numbered(open_shard):
    source = open_shard(with_labels("300\n", "-1", "007"))
    assert (column(source, "label"), source.num_classes) == ([300, -1, 7], 301)
    names = with_labels("dog\n", "cat", "dog")
    source = open_shard(names)
    assert (column(source, "label"), source.classes) == ([1, 0, 1], ("cat", "dog"))
    assert column(source, "class_name") == ["dog", "cat", "dog"]
    assert column(open_shard(names | {"9.jpg": ""}), "class_name")[2:] == ["dog", None]
    assert column(open_shard(names, classes=("eel", "dog", "cat")), "label") == [1, 2, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["a", "c"], "'a.tar#1': the class 'c' is not in"), (["1", "2"], "'a.tar#1' has the label 2")],
)
def test_a_label_outside_the_classes_is_refused(open_shard, labels, message):
    with pytest.raises(SourceError, match=message):
        open_shard(with_labels(*labels), classes=("a", "b"))


def test_boxes_as_labels_are_not_classes(open_shard):
    source = open_shard(with_json([[0, 0, 1, 1]], [[0, 0, 1, 1]] * 2), label_key="json.v")
    assert (source.num_classes, source.labels_are_sets) == (None, False)


def test_one_corrupt_label_renumbers_no_others(open_shard):
    source = open_shard(with_labels("10", "1O", "2"))
    assert column(source, "label")[::2] == [10, 2]
    assert errors(source, "label") == {1: "its 'cls' is '1O', but most labels are numbers"}


@pytest.mark.parametrize(
    ("labels", "dtype", "num_classes", "is_multi_hot", "are_sets"),
    [
        ([2, 0.5], "float32", None, False, False),
        ([[0, 1], [3], []], "int64", 4, False, True),
        ([[0, 1], 4], "int64", 5, False, True),
        ([[0, 1, 1], [1, 0, 0]], "int64", 3, True, False),
        ([[0, 7], [1, 2]], "int64", 8, False, False),
    ],
)
def test_labels_may_be_floats_or_lists(
    open_shard, labels, dtype, num_classes, is_multi_hot, are_sets
):
    for members, key in ((with_json(*labels), "json.v"), (with_labels(*map(str, labels)), "cls")):
        source = open_shard(members, label_key=key)
        assert column(source, "label") == [np.ravel(label).tolist() for label in labels]
        assert source.read(np.array([0]), ["label"]).columns["label"][0].dtype == dtype
        assert source.num_classes == num_classes
        assert (source.is_multi_hot, source.labels_are_sets) == (is_multi_hot, are_sets)
