"""The commands on each format, with nothing but its path."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import webdataset

from feedline import Field, Loader, Recipe, ops
from feedline_server.cli.bench import BenchError
from support.images import encoded, picture

PIXELS = np.stack([picture(seed, 12, 16) for seed in range(4)])
FILES = [encoded(picture(seed, 12, 16), "PNG") for seed in range(4)]
LABELS, CAPTIONS, PATIENTS = [0, 0, 1, 1], ["été", "猫", "007", "a" * 99], [20240001, 2, 3, 4]
NAMES = [f"{label}/{index}.png" for index, label in enumerate(LABELS)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for name, file in zip(NAMES, FILES, strict=True):
        (root / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "photos" / name).write_bytes(file)
    shutil.make_archive(root / "photos", "zip", root / "photos")
    columns = {"label": LABELS, "caption": CAPTIONS, "patient": PATIENTS}
    pd.DataFrame({"file": [f"photos/{name}" for name in NAMES], **columns}).to_csv(
        root / "table.csv", index=False
    )
    pq.write_table(pa.table({"image": FILES, **columns}), root / "table.parquet")
    np.savez(root / "arrays.npz", image=PIXELS, **columns)
    with webdataset.TarWriter(str(root / "shard.tar")) as shard:
        for n, file in enumerate(FILES):
            members = {"png": file, "cls": LABELS[n], "txt": CAPTIONS[n]}
            shard.write({"__key__": str(n), "json": {"patient": PATIENTS[n]}, **members})
    return root


TABLE = {"caption": CAPTIONS, "patient": PATIENTS}
SOURCES = {
    "photos.zip": ("folder", {}),
    "arrays.npz": ("arrays", TABLE),
    "table.csv": ("list", TABLE),
    "table.parquet": ("parquet", TABLE),
    "shard.tar": ("webdataset", {"txt": CAPTIONS, "json.patient": PATIENTS}),
}


@pytest.mark.parametrize("name", SOURCES)
def test_check_and_peek_say_how_the_data_was_understood(feedline, server, data, name):
    report = feedline("check", data / name, "--strict", "--json")
    assert report["sizes"]["commonest"] == [{"height": 12, "width": 16, "count": 4}]
    assert [entry["count"] for entry in report["labels"]["classes"]] == [2, 2]
    assert report["layout"]
    kind, _ = SOURCES[name]
    shown = feedline("peek", data / name, "--set", f"type={kind}", "--server", server)
    assert report["layout"] in shown


@pytest.mark.parametrize("name", SOURCES)
def test_packed_shards_give_the_same_batch(feedline, server, data, name, tmp_path):
    assert feedline("pack", data / name, tmp_path, "--json")["warnings"] == []
    columns = {"image": PIXELS.tolist(), "label": LABELS, **SOURCES[name][1]}
    fields = [Field(column, [ops.Decode()] * (column == "image")) for column in columns]
    with Loader(Recipe(tmp_path, fields, 4), server) as loader:
        (batch,) = loader
    assert {name: np.asarray(values).tolist() for name, values in batch.items()} == columns


def test_peek_shows_every_column_and_cuts_long_text(feedline, data):
    lines = feedline("peek", data / "table.csv").splitlines()
    assert lines[-5].split() == ["id", "name", "label", "caption", "patient"]
    assert lines[-1].split()[-2:] == ["a" * 57 + "...", "4"]


def test_an_option_of_several_sources_goes_to_the_one_at_the_path(feedline, data):
    shards = feedline("check", data / "shard.tar", "--set", "label_key=json.patient", "--json")
    table = feedline("check", data / "table.csv", "--set", "label_column=patient", "--json")
    assert shards["labels"]["max"] == table["labels"]["max"] == max(PATIENTS)


def test_an_option_overrides_what_was_detected_in_a_folder(feedline, data, tmp_path):
    folder = shutil.copytree(data / "photos", tmp_path / "photos")
    pd.DataFrame({"file_name": NAMES, "age": PATIENTS}).to_csv(folder / "metadata.csv", index=False)
    report = feedline("check", folder, "--set", "label_column=age", "--json")
    assert report["labels"]["max"] == max(PATIENTS)


def test_pack_keeps_what_it_can_of_other_values_and_says_what_changed(feedline, server, tmp_path):
    tifffile.imwrite(tmp_path / "bands.tif", np.zeros((12, 16, 8), np.uint16))
    row = {"file": "bands.tif", "boxes": [[1, 2], [3, 4]], "area": 0.1, "parts": [{"a": 1}]}
    rows = [row | {"tags": ["x", "y"], "note": "hi"}, row | {"tags": ["x", "z"]}]
    (tmp_path / "table.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    no_labels = ("--set", "label_column=()")
    report = feedline("pack", tmp_path / "table.jsonl", tmp_path / "out", *no_labels, "--json")
    assert [warning.split("'")[1] for warning in report["warnings"]] == ["area", "parts"]
    boxes = Field("boxes", [ops.Reshape(shape_column="boxes/shape")])
    fields = [boxes, Field("parts"), Field("tags"), Field("note", default="none")]
    with Loader(Recipe(tmp_path / "out", fields, 2), server) as loader:
        (batch,) = loader
    assert batch["boxes"].tolist() == [row["boxes"]] * 2
    assert json.loads(batch["parts"][0]) == row["parts"]
    assert (batch["tags"], batch["note"]) == ([["x", "y"], ["x", "z"]], ["hi", "none"])


@pytest.mark.parametrize("name", ["photos.zip", "shard.tar"])
def test_bench_does_not_give_other_loaders_what_they_cannot_read(feedline, data, name):
    with pytest.raises(BenchError, match="feedline pack"):
        feedline("bench", data / name, "--compare", "torch")
