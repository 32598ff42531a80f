"""Tables that pandas and Hugging Face's `datasets` write, through a real server."""

import pickle
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest

from feedline import FeedlineWarning, Field, Loader, Recipe, StateError, ops, sources
from support.file_sources import column, open_local

FURTHER = ["weight", "patient", "caption", "code", "is_blurred"]


@pytest.fixture
def frame(photos):
    return pd.DataFrame(
        {
            "file_name": [
                f"class{n}/{min((photos / f'class{n}').iterdir()).name}" for n in range(3)
            ],
            "label": ["cat", "dog", "cat"],
            "weight": [0.1, 2.0, 1e-7],
            "patient": [20240001, 2**53 + 1, 7],
            "caption": ['A "cat", asleep', "Two\nlines", "猫 #1"],
            "code": ["007", "12", "3"],
            "is_blurred": [True, False, True],
        }
    )


def write_datasets(method):
    return lambda frame, path: getattr(datasets.Dataset.from_pandas(frame), method)(path)


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "spaces": lambda frame, path: frame.to_csv(path, sep=" ", index=False),
    "european": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "datasets_csv": write_datasets("to_csv"),
    "datasets_jsonl": write_datasets("to_json"),
}


def batches(source, server, *fields, batch_size=3):
    with Loader(Recipe(source, fields, batch_size=batch_size), server) as loader:
        return list(loader)


@pytest.mark.parametrize("form", [*WRITERS, "items"])
def test_every_column_arrives_in_its_own_type(frame, photos, tmp_path, server, form):
    if form == "items":
        source = sources.Items(frame.file_name, frame.label, root=photos, columns=frame[FURTHER])
        assert hash(source) == hash(pickle.loads(pickle.dumps(source)))
    else:
        WRITERS[form](frame, tmp_path / "table")
        source = sources.ListFile(tmp_path / "table", root=photos)
    (batch,) = batches(source, server, *map(Field, ["label", *FURTHER]))
    assert batch["label"].tolist() == [0, 1, 0]
    for name in FURTHER:
        assert np.asarray(batch[name]).dtype == np.array(frame[name].tolist()).dtype
        assert list(batch[name]) == frame[name].tolist()


@pytest.mark.parametrize("form", ["jsonl", "items"])
def test_a_missing_value_gets_the_default_in_the_columns_type(
    frame, photos, tmp_path, server, form
):
    frame = frame.assign(
        weight=[np.nan, 0.1, 2],
        patient=pd.array([None, 2**53 + 1, 7], "Int64"),
        caption=[None, "a", "b"],
    )
    source = sources.Items(frame.file_name, root=photos, columns=frame)
    if form == "jsonl":
        frame.astype(object).to_json(tmp_path / "table", orient="records", lines=True)
        source = sources.ListFile(tmp_path / "table", root=photos)
    fields = (
        Field("weight", default=0.3),
        Field("patient", default=-1),
        Field("caption", default=""),
    )
    rows = batches(source, server, *fields, batch_size=1)
    assert [row["weight"].tolist() for row in rows] == [[0.3], [0.1], [2.0]]
    assert repr([row["patient"].tolist() for row in rows]) == repr([[-1], [2**53 + 1], [7]])
    assert [list(row["caption"]) for row in rows] == [[""], ["a"], ["b"]]


@pytest.mark.parametrize(
    ("tags", "flags"),
    [
        (["cat|dog", "dog|cat", "cat|dog"], [[1, 1]] * 3),
        (["cat|eel", "dog", ""], [[1, 0, 1], [0, 1, 0], [0, 0, 0]]),
        (["0|2", "1|2", "0|1"], [[1, 0, 1], [0, 1, 1], [1, 1, 0]]),
    ],
)
def test_soft_labels_makes_separated_labels_multi_hot(frame, photos, tmp_path, server, tags, flags):
    frame[["file_name"]].assign(finding=tags).to_csv(tmp_path / "table", index=False)
    source = sources.ListFile(tmp_path / "table", root=photos, label_separator="|")
    (batch,) = batches(source, server, Field("label", [ops.SoftLabels()]))
    assert batch["label"].tolist() == flags


def test_a_column_matters_only_to_the_recipes_that_read_it(frame, photos, tmp_path, server):
    def loader(*fields):
        source = sources.ListFile(tmp_path / "table", root=photos)
        return Loader(Recipe(source, fields, batch_size=3), server)

    frame.to_csv(tmp_path / "table")
    with loader(Field("label")) as labels, loader(Field("weight")) as weights:
        label_state, weight_state = labels.state_dict(), weights.state_dict()
    frame.assign(weight=["#DIV/0!", 1.5, 2]).to_csv(tmp_path / "table")
    with loader(Field("label")) as labels:
        labels.load_state_dict(label_state)
        assert len(list(labels)) == 1
    with loader(Field("weight")) as weights:
        with pytest.warns(FeedlineWarning, match="'weight' .* because of '#DIV/0!'"):
            len(weights)
        with pytest.raises(StateError, match="columns"):
            weights.load_state_dict(weight_state)


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_folder_with_metadata_gives_what_datasets_reads(frame, photos, data, form):
    for number, name in enumerate(frame.file_name):
        shutil.copy(photos / name, data / f"{number}.jpg")
    frame = frame[["weight", "caption"]].assign(file_name=["0.jpg", "1.jpg", "2.jpg"])
    if form == "jsonl":
        frame["objects"] = [{"bbox": [[1.5, 2, 3, 4]] * n, "category": [7] * n} for n in (2, 1, 3)]
        WRITERS[form](frame, data / "metadata.jsonl")
    else:
        frame.to_csv(data / "metadata.csv", index=False)
    cache = data.parent / "datasets"
    theirs = datasets.load_dataset("imagefolder", data_dir=data, split="train", cache_dir=cache)
    theirs = theirs.remove_columns("image").flatten().to_dict()
    source = open_local(sources.Auto("."), data)
    assert source.columns() == ["image", "path", *theirs]
    assert {name: column(source, name) for name in theirs} == theirs


def test_a_lone_column_of_captions_warns_only_a_recipe_that_reads_labels(
    frame, photos, tmp_path, server
):
    frame[["file_name", "caption"]].to_csv(tmp_path / "table", index=False)
    source = sources.ListFile(tmp_path / "table", root=photos)
    (batch,) = batches(source, server, Field("caption"), Field("class_name"))
    assert list(batch["caption"]) == list(batch["class_name"]) == frame.caption.tolist()
    with pytest.warns(FeedlineWarning, match="labels are read from the column 'caption'"):
        batches(source, server, Field("label"))
