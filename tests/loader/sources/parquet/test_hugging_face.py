"""Files written by `datasets`, compared with what it reads back."""

import datasets
import numpy as np
import pytest
from datasets import ClassLabel, Dataset, Features, Image, List, Value

from feedline import Field, Loader, Recipe, ops, presets
from feedline.sources import Auto, Mix, Parquet
from feedline_protocol.errors import AccessError, SourceError
from support.file_sources import column, open_local, touch
from support.images import encoded, picture

NAMES = ["tench", "goldfish", "shark"]
FEATURES = Features(image=Image(), label=ClassLabel(names=NAMES))


def write(path, features=FEATURES, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    count = len(next(iter(columns.values())))
    images = [{"bytes": encoded(picture(n, 24, 32)), "path": f"{n}.jpg"} for n in range(count)]
    Dataset.from_dict({"image": images} | columns, features).to_parquet(path, batch_size=2)
    return path


def read_back(path, data):
    return Dataset.from_parquet(str(path), cache_dir=str(data.parent / "datasets"))


def test_a_bare_path_gives_the_pixels_labels_and_classes_of_datasets(data, server):
    write(data / "train-00000-of-00002.parquet", label=[2, 0, 1])
    write(data / "train-00001-of-00002.parquet", label=[1, 1])
    expected = read_back(data / "train-*", data)
    fields = [Field("image", [ops.Decode()]), Field("label"), Field("path"), Field("class_name")]
    for path in (data, data / "train-*.parquet", data / "train-{00000..00001}-of-00002.parquet"):
        with Loader(
            Recipe(str(path), fields, batch_size=5, shuffle=False), server=server
        ) as loader:
            (batch,) = loader
            assert list(loader.classes) == NAMES
        assert np.array_equal(batch["image"], [np.asarray(row["image"]) for row in expected])
        assert batch["label"].tolist() == list(expected["label"])
        assert batch["class_name"] == expected.features["label"].int2str(list(expected["label"]))
        assert batch["path"] == ["0.jpg", "1.jpg", "2.jpg", "0.jpg", "1.jpg"]


def test_nested_and_list_columns_keep_their_values_and_types(data):
    boxes = {"bbox": List(List(Value("float32"), length=4)), "name": List(Value("string"))}
    features = Features(
        image=Image(),
        objects=boxes,
        people=List({"age": Value("int8")}),
        grid=datasets.Array2D((2, 2), "int16"),
        views=List(Image()),
    )
    path = write(
        data / "a.parquet",
        features,
        objects=[{"bbox": [[0.5, 1, 2, 3]] * n, "name": ["é"] * n} for n in (2, 0, 1)],
        people=[[{"age": 3}, {"age": 4}], [], None],
        grid=[[[1, 2], [3, n]] for n in range(3)],
        views=[[{"bytes": b"x", "path": None}] * n for n in range(3)],
    )
    source, expected = open_local(Parquet("a.parquet"), data), read_back(path, data)
    objects = list(expected["objects"])
    assert column(source, "objects.bbox") == [row["bbox"] for row in objects]
    assert column(source, "objects.name") == [row["name"] for row in objects]
    assert column(source, "grid") == list(expected["grid"])
    assert column(source, "people.age") == [[3, 4], [], None]
    assert column(source, "views") == [[], [b"x"], [b"x", b"x"]]
    rows = source.read(np.array([0]), ["objects.bbox", "people.age", "grid"]).columns
    assert [values[0].dtype.name for values in rows.values()] == ["float32", "int8", "int16"]


def test_images_that_are_stored_as_paths_are_read_beneath_the_roots(data):
    (data / "a.jpg").write_bytes(b"relative")
    (data / "b.jpg").write_bytes(b"absolute")
    (data.parent / "c.jpg").write_bytes(b"outside")
    paths = ["a.jpg", str(data / "b.jpg"), "gone.jpg", "../c.jpg"]
    images = [{"bytes": None, "path": path} for path in paths] + [{"bytes": b"in", "path": "x"}]
    write(data / "a.parquet", image=images, label=[0] * 5)
    source = open_local(Parquet("a.parquet"), data)
    rows = source.read(np.array([0, 1, 2, 4]), ["image"])
    assert list(map(bytes, rows.columns["image"])) == [b"relative", b"absolute", b"", b"in"]
    assert rows.errors == {2: f"'{data}/gone.jpg': the file is missing"}
    with pytest.raises(AccessError):
        source.read(np.array([3]), ["image"])

    write(data / "b.parquet", image=images[:2], label=[0] * 2)
    assert source.prefers_window
    assert not open_local(Parquet("b.parquet"), data).prefers_window


def test_a_test_split_is_served_with_its_labels_of_minus_one(data, server):
    path = write(data / "test-00000-of-00001.parquet", label=[-1, -1, -1])
    with (
        pytest.warns(UserWarning, match="3 labels in the column 'label' are -1"),
        Loader(presets.imagenet_eval(str(path), batch_size=3), server=server) as loader,
    ):
        assert next(iter(loader))["label"].tolist() == list(read_back(path, data)["label"])


def test_classes_renumber_the_labels_by_name_also_in_a_mix(data):
    write(data / "a.parquet", label=[0, 2, -1])
    other = Features(image=Image(), label=ClassLabel(names=["shark", "eel"]))
    write(data / "b.parquet", other, label=[0, 1])
    reordered = open_local(Parquet("a.parquet", classes=NAMES[::-1]), data)
    assert column(reordered, "label") == [2, 0, -1]
    renamed = open_local(Parquet("a.parquet", classes=["x", "y", "z"]), data)
    assert column(renamed, "class_name") == ["x", "z", ""]

    mix = open_local(Mix(["a.parquet", "b.parquet"]), data)
    mix.require("label")
    assert mix.classes == ("eel", "goldfish", "shark", "tench")
    assert column(mix, "label") == [[3], [2], [-1], [2], [0]]
    with pytest.raises(SourceError, match="'label' has different class names"):
        open_local(Parquet("*.parquet"), data)


def test_lists_of_classes_are_sets_even_if_they_look_like_flags(data):
    features = Features(image=Image(), labels=List(ClassLabel(names=NAMES)))
    write(data / "a.parquet", features, labels=[[0, 1], [1, 0]])
    source = open_local(Auto("a.parquet"), data)
    assert column(source, "label") == [[0, 1], [1, 0]]
    assert (source.is_multi_hot, source.labels_are_sets, source.num_classes) == (False, True, 3)


def test_two_class_columns_are_not_guessed_between(data):
    features = Features(image=Image(), fine=ClassLabel(names=NAMES), coarse=ClassLabel(names=["a"]))
    write(data / "a.parquet", features, fine=[2, 1], coarse=[0, 0])
    with pytest.raises(SourceError, match=r"may hold the labels: 'fine', 'coarse'.*label_column="):
        open_local(Parquet("a.parquet"), data).require("label", optional=True)
    chosen = open_local(Parquet("a.parquet", label_column="fine"), data)
    assert (column(chosen, "label"), chosen.classes) == ([2, 1], tuple(NAMES))


def test_a_second_image_named_like_a_mask_is_the_mask(data):
    features = Features(image=Image(), annotation=Image())
    write(data / "a.parquet", features, annotation=[{"bytes": b"mask", "path": None}])
    source = open_local(Parquet("a.parquet"), data)
    assert column(source, "mask") == [b"mask"]
    assert "masks in 'annotation'" in source.layout


@pytest.mark.parametrize(
    "names",
    [
        ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet"),
        ("train-00000-of-00001-1a2b.parquet", "extra-00000-of-00001-3c4d.parquet"),
        ("mnist_train.parquet", "mnist_val.parquet"),
    ],
)
def test_splits_are_never_joined_silently(data, names):
    for name in names:
        write(data / "set" / name, label=[0, 1])
    with pytest.raises(SourceError, match=r"several splits.*'set/\*train\*'"):
        open_local(Auto("set"), data)
    assert open_local(Auto("set/*train*"), data).count == 2
    assert "several splits" in open_local(Auto("set/*.parquet"), data).warnings[0]
    assert not open_local(Parquet([f"set/{name}" for name in names]), data).warnings


def test_the_top_folder_of_a_hub_download_is_read(data):
    write(data / "set/data/train-00000-of-00001.parquet", label=[0, 1])
    touch(data / "set", "README.md", ".gitattributes", "assets/logo.png")
    assert column(open_local(Auto("set"), data), "label") == [0, 1]
    write(data / "set/data/test-00000-of-00001.parquet", label=[2])
    with pytest.raises(SourceError, match=r"several splits.*'set/data/\*train\*'"):
        open_local(Auto("set"), data)
    write(data / "set/small/train-00000-of-00001.parquet", label=[2])
    with pytest.raises(SourceError, match="'data' and 'small'"):
        open_local(Auto("set"), data)
