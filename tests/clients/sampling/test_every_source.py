"""The same samples, stored in each format, give the same splits, subsets and weights."""

import json
import shutil

import pytest

from feedline import Field, Loader, Recipe, Sampling, StateError, sources
from feedline.sources import Split
from support.batches import ids_of
from support.tars import tar_bytes
from support.tfrecords import write_shards

CLASSES = ["class0", "class1", "class2"]


def write_list(path, rows):
    lines = [f"{r['file']},{r['label']},{r['patient']},{r['weight']}\n" for r in rows]
    path.write_text("file,label,patient,weight\n" + "".join(lines))
    return path


@pytest.fixture(scope="module")
def rows(photos):
    return [
        {"file": str(path), "label": path.parent.name, "patient": 20240000 + n % 7, "weight": n % 3}
        for n, path in enumerate(sorted(photos.glob("*/*.jpg")))
    ]


@pytest.fixture(scope="module")
def tables(rows, tmp_path_factory):
    """By format: a function from options to a source, and the prefix of its columns."""
    folder = tmp_path_factory.mktemp("formats")
    write_list(folder / "list.csv", rows)
    (folder / "list.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    members = {}
    for n, row in enumerate(rows):
        members |= {f"{n:02}.jpg": b"image", f"{n:02}.json": json.dumps(row)}
    (folder / "train-0.tar").write_bytes(tar_bytes(members))
    numbers = [row | {"label": CLASSES.index(row["label"]), "file": 0} for row in rows]
    write_shards(folder / "records", [{k: [v] for k, v in row.items()} for row in numbers])
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    paths, labels = columns.pop("file"), columns.pop("label")
    return {
        "csv": (lambda **kw: sources.ListFile(folder / "list.csv", **kw), ""),
        "jsonl": (lambda **kw: sources.Auto(folder / "list.jsonl", **kw), ""),
        "items": (lambda **kw: sources.Items(paths, labels, columns=columns, **kw), ""),
        "webdataset": (lambda **kw: sources.WebDataset(folder / "train-0.tar", **kw), "json."),
        "tfrecord": (lambda **kw: sources.TFRecord(folder / "records", classes=CLASSES, **kw), ""),
    }


def epoch_of(source, server, weights=None):
    recipe = Recipe(source, [Field("label")], 100, shuffle=True, sampling=Sampling(weights))
    with Loader(recipe, server) as loader:
        (batch,) = loader
        return batch.ids.tolist(), batch["label"].tolist(), loader.classes


def test_columns_give_the_same_groups_and_weights_in_every_format(tables, server):
    epochs = {}
    for name, (source_of, prefix) in tables.items():
        split = Split("train", folds=3, fold=1, stratify=True, group=f"{prefix}patient")
        source = source_of(split=split, keep_classes=["class2", "class0"])
        epochs[name] = epoch_of(source, server, f"{prefix}weight")
    assert epochs == dict.fromkeys(tables, epochs["csv"])
    ids, labels, classes = epochs["csv"]
    assert (labels, classes) == ([int(id < 8) for id in ids], ["class2", "class0"])
    assert 4 < len(ids) < 12


@pytest.mark.parametrize("option", ["stable", "stratify"])
def test_a_folder_and_its_archive_have_the_same_split(photos, tmp_path, server, option):
    archive = shutil.make_archive(tmp_path / "photos", "zip", photos)
    options = {"split": Split("test", 0.5, **{option: True}), "keep_classes": [2, 1]}
    folder, zipped = (epoch_of(sources.Auto(path, **options), server) for path in (photos, archive))
    assert folder == zipped


@pytest.mark.parametrize(("column", "message"), [("patient", "split"), ("weight", "weights")])
def test_an_edited_column_is_read_again_and_refuses_old_states(
    rows, tmp_path, server, column, message
):
    def loader_of(rows):
        source = sources.ListFile(
            write_list(tmp_path / "list.csv", rows), split=Split("test", 0.5, group="patient")
        )
        recipe = Recipe(source, [Field("label")], 4, shuffle=True, sampling=Sampling("weight"))
        return Loader(recipe, server)

    before = loader_of(rows)
    state, ids = before.state_dict(), ids_of(before)
    after = loader_of([row | {column: 100 + n // 2} for n, row in enumerate(rows)])
    assert sorted(ids_of(after)) != sorted(ids)
    with pytest.raises(StateError, match=f"the data set differs in .* {message}"):
        after.load_state_dict(state)
