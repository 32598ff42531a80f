"""Files written by pandas and pyarrow, compared with what they read back."""

import datetime
import decimal
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feedline import Field, Loader, Recipe
from feedline.sources import Auto, Parquet
from feedline_loader.sources.files.source import FileSource
from feedline_protocol.errors import AccessError, MissingExtraError, SampleError, SourceError
from support.file_sources import column, open_local, touch
from support.parquet_files import write_blobs, write_table

PATHS = ["b/1.jpg", "a/猫.jpg", "b/3.jpg"]
# `.ci/installs lowest` runs these tests with a pyarrow that cannot write string views.
TEXT = pa.string_view() if int(pa.__version__.split(".")[0]) >= 21 else pa.string()


def contents(source, name="image"):
    return [bytes(value).decode() for value in column(source, name)]


def test_a_dataframe_of_paths_is_a_list_of_files(data):
    touch(data / "photos", *PATHS)
    frame = pd.DataFrame(
        {
            "file": PATHS,
            "label": pd.Categorical(["dog", "cat", "dog"]),
            "patient": [20240001, 2**60 + 1, 3],
            "weight": np.array([0.1, 0.2, 0.3], np.float32),
            "caption": ["007", None, "é"],
            "md5": [bytes([n]) * 16 for n in range(3)],
        }
    )
    frame.to_parquet(data / "photos/list.parquet", row_group_size=2)
    source, expected = open_local(Auto("photos/list.parquet"), data), frame
    assert isinstance(source, FileSource)
    assert not source.prefers_window
    assert contents(source) == column(source, "path") == PATHS
    assert (source.classes, column(source, "label")) == (("cat", "dog"), [1, 0, 1])
    assert column(source, "patient") == expected["patient"].tolist()
    assert column(source, "caption") == ["007", None, "é"]
    assert source.read(np.arange(3), ["weight"]).columns["weight"].dtype == np.float32
    assert column(source, "md5") == list(expected["md5"])
    assert "images in 'file', labels in 'label'" in source.layout

    frame.to_parquet(data / "list.parquet")
    with pytest.raises(SourceError, match="root="):
        open_local(Parquet("list.parquet"), data)
    moved = open_local(Parquet("list.parquet", root="photos"), data)
    assert moved.listing_digest == source.listing_digest
    assert moved.is_current()
    frame[:2].to_parquet(data / "list.parquet")
    assert not moved.is_current()


@pytest.mark.parametrize("label", [1, None])
def test_backslashes_and_letter_case_are_read_as_in_a_list_file(data, label):
    touch(data, *PATHS)
    write_table(data / "a.parquet", {"FILE": ["b\\1.jpg", "b\\3.jpg"], "KIND": [7, label]})
    source = open_local(Parquet("a.parquet", label_column="kind"), data)
    assert (contents(source), source.num_classes) == (["b/1.jpg", "b/3.jpg"], 8)


def test_paths_in_a_table_stay_beneath_the_roots(data):
    touch(data.parent, "data/a.jpg", "secret.jpg")
    for number, path in enumerate(["../secret.jpg", str(data.parent / "secret.jpg")]):
        pd.DataFrame({"path": ["a.jpg", path]}).to_parquet(data / f"{number}.parquet")
        with pytest.raises(AccessError):
            column(open_local(Parquet(f"{number}.parquet"), data), "image")


def test_a_table_of_paths_may_have_gaps(data):
    touch(data, *PATHS)
    labels = pd.array([1, None, 0], "Int64")
    pd.DataFrame({"path": [*PATHS[:2], None], "label": labels}).to_parquet(data / "a.parquet")
    source = open_local(Parquet("a.parquet"), data)
    assert column(source, "label") == [[1], None, [0]]
    assert column(source, "image") == [*(path.encode() for path in PATHS[:2]), None]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "zstd", "use_dictionary": False, "data_page_version": "2.0"},
        {"use_dictionary": False, "column_encoding": {"image": "DELTA_BYTE_ARRAY"}},
        {"store_schema": False, "write_statistics": False, "compression": "gzip"},
    ],
)
def test_every_type_reads_as_pyarrow_reads_it(data, options):
    columns = {
        "image": [b"a", b"", None, b"a"],
        "large": pa.array([b"a", None, b"c", b"d"], pa.large_binary()),
        "fixed": pa.array([b"ab", b"cd", None, b"ef"], pa.binary(2)),
        "text": pa.array(["é", "", None, "007"], TEXT),
        "category": pa.array(["x", None, "y", "x"]).dictionary_encode(),
        "flag": [True, None, False, True],
        "big": pa.array([2**64 - 1, 0, None, 2], pa.uint64()),
        "half": pa.array(np.array([0.5, 1, 2, 3], np.float16)),
        "nothing": pa.nulls(4),
        "tokens": pa.array([[1, 2], [], None, [3, None]], pa.large_list(pa.int16())),
        "polygons": [[[1.5, 2], [3]], [[1, 2], [3, 4]], [], [None]],
        "words": [["a", "b"], ["a"], [], None],
    }
    path = write_table(data / "a.parquet", columns, row_group_size=3, **options)
    source = open_local(Parquet("a.parquet"), data)

    def plain(value):
        value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        return list(map(plain, value)) if isinstance(value, list) else value

    for name, expected in pq.read_table(path).to_pydict().items():
        values = plain(column(source, name))
        if name in ("flag", "big", "half"):
            values = [value[0] if isinstance(value, list) else value for value in values]
        assert values == expected, name


def test_structs_maps_tensors_dates_and_decimals(data):
    tensors = np.arange(12, dtype=np.int32).reshape(2, 2, 3)
    meta = pa.struct({"size": pa.struct({"width": pa.int64()}), "by": pa.string()})
    columns = {
        "meta": pa.array([{"size": {"width": 3}, "by": "me"}, None], meta),
        "tags": pa.array([[("a", 1), ("b", 2)], []], pa.map_(pa.string(), pa.int8())),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        "day": [datetime.date(2020, 1, 2), None],
        "time": pa.array([datetime.datetime(2020, 1, 2, 3)] * 2, pa.timestamp("ms")),
        "took": pa.array([5, 7], pa.duration("ms")),
        "price": [decimal.Decimal("1.10"), decimal.Decimal("2.25")],
    }
    write_table(data / "a.parquet", columns)
    source = open_local(Parquet("a.parquet"), data)
    assert {name: column(source, name) for name in source.columns()} == {
        "path": ["a.parquet#0", "a.parquet#1"],
        "meta.size.width": [[3], None],
        "meta.by": ["me", None],
        "tags.key": [["a", "b"], []],
        "tags.value": [[1, 2], []],
        "tensor": tensors.tolist(),
        "day": ["2020-01-02", None],
        "time": ["2020-01-02 03:00:00.000"] * 2,
        "took": ["5 ms", "7 ms"],
        "price": ["1.10", "2.25"],
    }
    with pytest.raises(SourceError, match=r"no column 'meta'\. It has 'meta\.size\.width'"):
        source.require("meta")


def test_a_null_takes_the_default_or_is_a_bad_sample(data, server):
    columns = {
        "label": [0, None, 1],
        "age": pa.array([1, 2, None], pa.int8()),
        "by": ["a", None, "c"],
    }
    path = str(write_table(data / "a.parquet", columns))

    def read(*fields, **options):
        recipe = Recipe(path, fields, batch_size=3, shuffle=False, **options)
        with Loader(recipe, server=server) as loader:
            return next(iter(loader))

    batch = read(Field("label", default=-1), Field("age", default=0), Field("by", default="?"))
    assert (batch["label"].tolist(), batch["by"]) == ([0, -1, 1], ["a", "?", "c"])
    assert (batch["age"].tolist(), batch["age"].dtype) == ([1, 2, 0], np.int8)
    with pytest.raises(SampleError, match=r"'a\.parquet#1'.*lacks 'label'"):
        read(Field("label"))


def test_files_may_differ_in_columns_and_widths(data):
    write_table(data / "0.parquet", {"n": pa.array([1], pa.int8()), "note": pa.nulls(1)})
    write_table(data / "1.parquet", {"note": ["x"], "n": [2**40], "extra": [0.5]})
    write_table(data / "2.parquet", {"n": pa.array([], pa.string())})
    pq.write_metadata(pa.schema([]), data / "_metadata")
    source = open_local(Auto("."), data)
    assert [column(source, name) for name in ("n", "note", "extra")] == [
        [1, 2**40],
        [None, "x"],
        [None, [0.5]],
    ]
    write_table(data / "2.parquet", {"n": ["one"]})
    with pytest.raises(SourceError, match=r"'n' has different types in .*0\.parquet.*2\.parquet"):
        open_local(Auto("."), data)


@pytest.mark.parametrize(
    ("names", "image"),
    [(["content"], "content"), (["hash", "jpg"], "jpg"), (["left", "right"], None)],
)
def test_the_image_column_is_chosen_only_if_one_fits(data, names, image):
    stored = {name: [name.encode() * 50] for name in names}
    write_table(data / "a.parquet", {"name": ["a.jpg"], **stored})
    source = open_local(Parquet("a.parquet"), data)
    if image:
        assert contents(source) == [image * 50]
    else:
        with pytest.raises(SourceError, match=r"'left', 'right'.*image_column="):
            source.require("image")
    assert (
        column(open_local(Parquet("a.parquet", image_column=names[0]), data), "image")
        == stored[names[0]]
    )
    with pytest.raises(SourceError, match=r"no column 'typo'.*Correct label_column="):
        open_local(Parquet("a.parquet", label_column="typo"), data)


@pytest.mark.parametrize("value", ["https://example.com/a.jpg", "/9j/" + "A" * 300])
def test_web_addresses_and_base64_are_text_and_not_paths(data, value):
    write_table(data / "a.parquet", {"file": [value]})
    source = open_local(Parquet("a.parquet"), data)
    assert column(source, "file") == [value]
    assert not source.require("image", optional=True)


def test_columns_that_cannot_be_read_rightly_are_refused(data):
    pq.write_table(pa.table([[1], [2]], names=["x", "x"]), data / "a.parquet")
    with pytest.raises(SourceError, match="2 columns named 'x'"):
        open_local(Parquet("a.parquet"), data)
    write_table(data / "b.parquet", {"label": np.array([2**63], np.uint64)})
    with pytest.raises(SourceError, match="does not fit in int64"):
        open_local(Parquet("b.parquet"), data)


def test_digests_follow_the_labels_and_the_content_but_not_the_place(data):
    def digests(folder, **options):
        write_blobs(data / folder / "a.parquet", 6, **options)
        source = open_local(Parquet(folder), data)
        return source.listing_digest, source.content_digest

    listing, content = digests("first")
    assert digests("moved") == (listing, content)
    assert digests("relabelled", first=1)[0] != listing
    assert digests("larger", size=2000)[0] == listing
    assert digests("larger", size=2000)[1] != content


def test_the_extra_is_named_if_pyarrow_is_missing(data, monkeypatch):
    write_blobs(data / "a.parquet", 1)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(MissingExtraError, match="'parquet' extra"):
        open_local(Auto("a.parquet"), data)
