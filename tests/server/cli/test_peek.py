import io
import json

import numpy as np
import pytest
from PIL import Image

from feedline import Loader, presets, sources
from feedline.sources import Items
from feedline_server.cli.common.inputs import parse_path
from support.images import encoded, picture
from support.tfrecords import write_shard


@pytest.fixture
def peek(feedline, server):
    return lambda *arguments, **options: feedline("peek", *arguments, "--server", server, **options)


@pytest.mark.parametrize(("rank", "world_size", "batch_size"), [(0, 1, 5), (3, 5, 2), (6, 7, 3)])
def test_any_step_is_the_one_that_a_trainer_gets(
    peek, server, photos, rank, world_size, batch_size
):
    recipe = presets.imagenet_train(photos, batch_size=batch_size, size=16, last_batch="partial")
    with Loader(recipe, server, rank=rank, world_size=world_size, start_epoch=10**9) as loader:
        batches = list(loader)
    flags = ["--preset", "imagenet_train", "--set", "size=16", "--set", "last_batch=partial"]
    flags += ["--rank", rank, "--world-size", world_size, "--batch-size", batch_size]
    for step in (1, -1):
        report = peek(photos, *flags, "--epoch", 10**9, "--step", step, "--json")
        batch = batches[step]
        assert [row["name"] for row in report["rows"]] == batch.names
        assert [row["values"]["label"] for row in report["rows"]] == batch["label"].tolist()
        assert report["fields"][0]["shape"] == list(batch["image"].shape)
        assert report["fields"][0]["min"] == batch["image"].min()


@pytest.mark.parametrize("kind", ["toml", "json"])
def test_a_recipe_file_may_have_a_bom_and_crlf(peek, photos, tmp_path, kind):
    paths = ["class0/0001.jpg", "class2/0020.jpg"]
    recipe = presets.imagenet_eval(Items(paths, ["été", "猫"], str(photos)), batch_size=None)
    path = tmp_path / f"recipe.{kind.upper()}"
    path.write_text(getattr(recipe, f"to_{kind}")(), "utf-8-sig", newline="\r\n")
    (row,) = peek(path, "--step", 1, "--json")["rows"]
    assert (row["name"], row["shown"]["label"]) == (paths[1], "1 猫")
    path.write_text(getattr(recipe, f"to_{kind}")(), "utf-16")
    assert "Save it as UTF-8" in peek(path, status=2)


def test_the_sheet_undoes_normalizing_and_is_what_a_notebook_shows(peek, server, tmp_path):
    (tmp_path / "cat").mkdir()
    (image := picture(0, 224, 224)).save(tmp_path / "cat/0.png")
    sheet = tmp_path / "sheet.png"
    peek(tmp_path, "--preset", "imagenet_eval", "--set", "resize=224", "--sheet", sheet)
    drawn = np.asarray(Image.open(sheet))
    np.testing.assert_array_equal(drawn[16:240, 16:240], image)
    sheet.unlink()
    with Loader(presets.imagenet_eval(tmp_path, batch_size=4, resize=224), server) as loader:
        png = next(iter(loader))._repr_png_()
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), drawn)


def test_names_stay_plain_text(peek, tmp_path):
    folder = tmp_path / "[bold]:cat:[" / "x"
    folder.mkdir(parents=True)
    picture(0).save(folder / "\x1b[2J\n.jpg")
    output = peek(tmp_path)
    assert "[bold]:cat:[/x/\\x1b[2J\\n.jpg  0 [bold]:cat:[" in output


def test_every_feature_of_records_without_a_recipe_is_shown(feedline, tmp_path):
    examples = [
        {"tokens": list(range(count)), "score": [float("nan")], "text": b"hi", "image": b"\1\2\3"}
        | ({"rare": [1]} if count == 2 else {})
        | {"thumb": encoded(picture(count))}
        for count in (2, 3)
    ]
    shard = write_shard(tmp_path / "shard", examples)
    report = feedline("peek", shard, "--sheet", tmp_path / "sheet.jpg", "--json")
    shapes = {field["name"]: field["shape"] for field in report["fields"]}
    assert shapes == {
        "image": [2], "score": [2], "text": [2], "thumb": [2, 96, 128, 3], "tokens": [2, None],
        "rare": [2, None],
    }  # fmt: skip
    assert report["rows"][1]["values"]["tokens"] == [0, 1, 2]
    assert "NaN" not in json.dumps(report)
    assert [text.split()[0] for text in report["warnings"]] == ["'image'"]


def test_a_server_shows_named_columns_of_records_with_no_image(peek, tmp_path):
    shard = write_shard(tmp_path / "shard", [{"tokens": [7]}, {"tokens": [8, 9]}])
    assert "'tokens'" in peek(shard, status=2)
    assert "shard#1  [8, 9]" in peek(shard, "--column", "tokens")


def test_a_mistake_in_a_recipe_file_is_given_with_its_line(peek, tmp_path):
    (tmp_path / "recipe.json").write_text('{\n"seed": 1,\n"shuffle": yes}')
    assert "line 3" in peek(tmp_path / "recipe.json", status=2)


def test_source_options_are_accepted_in_the_form_that_errors_suggest(peek, photos, tmp_path):
    path = tmp_path / "list.csv"
    path.write_text("file,age,size\nclass0/0000.jpg,10,3\nclass0/0001.jpg,2,4\n")
    root = ("--set", f"root={photos}")
    assert "label_column='age'" in peek(path, *root, status=2)
    for settings, labels in {
        ("label_column='age'",): [10, 2],
        ("label_column=size", "header=true"): [3, 4],
        ("label_column=age,size",): [[10, 3], [2, 4]],
        ("label_column=1", "label_type=name", "classes=2,10"): [1, 0],
    }.items():
        report = peek(path, *root, *(f"--set={text}" for text in settings), "--json")
        assert [row["values"]["label"] for row in report["rows"]] == labels


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--step", 2], "steps 0 to 1"),
        (["--preset", "imagenet"], "imagenet_train"),
        (["--preset", "imagenet_eval", "--set", "sise=3"], "no parameter 'sise'"),
        (["--set", "mask=x"], "mask_suffix, masks"),
        (["--set", "root"], "NAME=VALUE"),
        (["--sheet", "no/such/folder.png"], "folder that exists"),
    ],
)
def test_mistakes_exit_with_2_and_a_remedy(peek, photos, flags, remedy):
    assert remedy in peek(photos, *flags, "--json", status=2)["error"]


@pytest.mark.parametrize("name", ["label", "images", "masks", "image_key"])
def test_an_option_of_another_format_does_not_change_the_format(peek, tmp_path, name):
    (tmp_path / "list.csv").write_text("file,label\na.jpg,0\n")
    error = peek(tmp_path / "list.csv", "--set", f"{name}=x", "--json", status=2)["error"]
    assert f"no option {name!r}" in error
    assert "label_column" in error


def test_options_choose_between_the_readings_of_a_list(tmp_path):
    (table := tmp_path / "metadata.csv").write_text("file_name,label\na.jpg,0\n")
    assert isinstance(parse_path(str(table), {"box_format": "xywh"}), sources.BoxTable)
    assert parse_path(str(tmp_path), {"masks": "m"}) == sources.Folder(str(tmp_path), masks="m")
