import subprocess
import sys

import numpy as np
import pytest

from feedline_loader.limits import DataLimits
from feedline_protocol.errors import LimitError, SourceError
from feedline_protocol.sources import TFRecord
from support.tfrecords import column, labels, numbered, write_shard, write_shards


def test_ids_count_through_the_sorted_shards(data, open_source):
    write_shard(data / "b.tfrecord", numbered(2, start=3))
    write_shard(data / "a.tfrecord", numbered(3))
    write_shard(data / "ab.tfrecord", [])
    source = open_source(["b.tfrecord", "a*", "a.tfrecord"])
    assert labels(source) == [0, 1, 2, 3, 4]
    assert source.names(np.array([3, 2])) == [b"b.tfrecord#0", b"a.tfrecord#2"]
    images = source.read(np.array([4, 0, 4]), ["image"]).columns["image"]
    assert [bytes(image[:8]) for image in images] == [b"00000004", b"00000000", b"00000004"]
    assert source.read(np.array([], np.int64), ["image"]).columns == {"image": []}


def test_explicit_keys_take_priority_over_imagenet_keys(data, open_source):
    example = {"image": b"tfds", "image/encoded": b"net", "jpeg": b"own"}
    write_shard(data / "s", [example | {"label": [1], "image/class/label": [2], "y": [3]}])
    usual = open_source("s")
    assert (column(usual, "image"), labels(usual)) == ([b"net"], [2])
    assert (usual.classes, usual.num_classes) == (None, None)
    own = open_source(TFRecord("s", image_key="jpeg", label_key="y", classes=("a", "b")))
    assert (column(own, "image"), labels(own)) == ([b"own"], [3])
    assert (own.classes, own.num_classes) == (("a", "b"), 2)


def test_a_wrong_key_lists_the_keys_that_are_there(data, open_source):
    write_shard(data / "s", [{"jpeg": b"x"}, {"y": [1]}])
    source = open_source("s")
    assert not source.require("label", optional=True)
    with pytest.raises(SourceError, match=r"'image/encoded' or 'image'.*'jpeg', 'y'.*image_key"):
        source.require("image")
    with pytest.raises(SourceError, match=r"no feature 'why'.*'jpeg', 'y'"):
        open_source(TFRecord("s", label_key="why")).require("label", optional=True)


def test_a_feature_of_a_single_late_record_is_found(data, open_source):
    write_shards(data, [{"image": b"x"}] * 2998 + [{"label": [7]}, {"image": b"x"}])
    source = open_source()
    assert source.require("label")
    assert column(source, "label") == [None] * 2998 + [[7], None]


def test_records_of_another_kind_are_reported_as_not_examples(data, open_source):
    write_shard(data / "s", [b"plain text"] * 3)
    with pytest.raises(SourceError, match=r"not readable tf\.train\.Examples"):
        open_source("s").require("image")


def test_a_value_outlives_later_reads(data, open_source):
    write_shards(data, numbered(40))
    source = open_source()
    kept = np.frombuffer(source.read(np.array([7]), ["image"]).columns["image"][0], np.uint8)
    for number in range(40):
        source.read(np.array([number]), ["image"])
    assert kept.tobytes() == b"00000007" * 200


def test_limits_are_named(data, open_source):
    write_shard(data / "s", [{"image": b"x"}, {"image": bytes(5000)}])
    with pytest.raises(LimitError, match=r"'s#1'.*--max-record-bytes is 4,000"):
        open_source("s", limits=DataLimits(max_record_bytes=4000))
    source = open_source("s", limits=DataLimits(max_batch_bytes=8000))
    with pytest.raises(LimitError, match="--max-batch-bytes is 8,000"):
        source.read(np.array([1, 1]), ["image"])


def test_an_install_without_a_compiler_reads_the_same(tmp_path, data):
    write_shards(data, numbered(6))
    script = """
import pathlib, sys
sys.modules["feedline_loader.storage._read"] = None
from feedline_loader.storage.roots import Roots
from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.tfrecord.source import TFRecordSource
from feedline_protocol.sources import TFRecord
import numpy as np
here = pathlib.Path.cwd()
source = TFRecordSource(TFRecord("data"), SourceContext(Roots([here]), here, here / "cache"))
print(source.read(np.array([5, 2]), ["label"]).columns["label"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output == "[array([5]), array([2])]\n"


def test_a_missing_mask_suggests_an_option_that_exists(data, open_source):
    write_shard(data / "s", [{"image": b"x", "drawing": b"y"}])
    with pytest.raises(SourceError, match=r"'drawing'.* with Field\(\.\.\., column=\.\.\.\)"):
        open_source().require("mask")
