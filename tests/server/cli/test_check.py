import shutil

from PIL import Image

from feedline import Field, Recipe, ops
from feedline.sources import TFRecord
from support.images import encoded, picture, write_class_folders
from support.tfrecords import write_shard


def test_clean_data_exits_with_0(feedline, photos):
    report = feedline("check", photos, "--strict", "--json")
    assert report["formats"] == {"JPEG": 24}
    assert [entry["count"] for entry in report["labels"]["classes"]] == [8, 8, 8]
    heights = sorted(Image.open(path).height for path in photos.glob("*/*"))
    assert report["sizes"]["height"] == {"min": 70, "median": heights[11], "max": heights[-1]}


def test_each_kind_of_problem_is_listed(feedline, tmp_path):
    paths = write_class_folders(tmp_path, count=9)
    paths[0].write_bytes(paths[0].read_bytes()[:-200])
    paths[1].write_text("<html>Not found</html>")
    png = bytearray(encoded(picture(2), "PNG"))
    png[len(png) // 2 : len(png) // 2 + 50] = bytes(50)
    paths[3].write_bytes(png)
    exif = Image.Exif()
    exif[274] = 6
    picture(4).save(paths[4], "WEBP", exif=exif)
    for index, flaw in (5, lambda data: data + b"stray bytes" * 9), (6, lambda data: data[:-600]):
        jpeg = paths[index].read_bytes()
        paths[index].write_bytes(flaw(jpeg[:-2]) + jpeg[-2:])
    shutil.copy(paths[2], paths[8])
    paths[1].rename(paths[1].with_name("0001[red]\x1b[2J\n.jpg"))

    report = feedline("check", tmp_path, "--json", status=1)
    reasons = {entry["id"]: entry["reason"] for entry in report["bad"]}
    assert list(reasons) == [0, 1, 3, 6]
    assert "damaged JPEG" in reasons[6]
    assert ["truncated" in reasons[0], "HTML" in reasons[1], "PNG" in reasons[3]] == [True] * 3
    assert [entry["id"] for entry in report["flawed"]] == [5]
    assert report["rotated"] == [{"id": 4, "name": "class1/0004.jpg", "orientation": 6}]
    assert [(entry["ids"], entry["labels_differ"]) for entry in report["duplicates"]] == [
        ([2, 8], True)
    ]
    assert report["formats"] == {"JPEG": 4, "WebP": 1}
    assert "0001[red]\\x1b[2J\\n.jpg" in feedline("check", tmp_path, status=1)


def test_labels_from_1_are_flagged_and_fail_only_when_strict(feedline, tmp_path):
    examples = [{"image": encoded(picture(label)), "label": [label]} for label in (1, 2, 4)]
    shard = write_shard(tmp_path / "shard", examples)
    first, second = feedline("check", shard, "--json")["warnings"]
    assert "label_offset=-1" in first
    assert "[3]" in second
    feedline("check", shard, "--strict", status=1)


def test_flags_are_counted_by_class(feedline, photos, tmp_path):
    path = tmp_path / "list.csv"
    path.write_text("file,sky,sea,sand\nclass0/0000.jpg,1,1,0\nclass0/0001.jpg,0,1,0\n")
    labels = feedline("check", path, "--set", f"root={photos}", "--json")["labels"]
    assert {entry["name"]: entry["count"] for entry in labels["classes"]} == {
        "sky": 1,
        "sea": 2,
        "sand": 0,
    }


def test_a_truncated_shard_fails_the_check_and_its_records_are_checked(feedline, tmp_path):
    shard = write_shard(tmp_path / "shard", [{"tokens": [1, 2]}, b"\xff\xff", {"tokens": [3]}])
    shard.write_bytes(shard.read_bytes()[:-3])
    report = feedline("check", shard, "--json", status=1)
    assert (report["samples"], len(report["damaged_shards"])) == (2, 1)
    assert [entry["name"] for entry in report["bad"]] == ["shard#1"]


def test_a_recipe_says_how_raw_pixels_are_read(feedline, tmp_path):
    shard = write_shard(tmp_path / "shard", [{"pixels": bytes(size)} for size in (18, 17)])
    field = Field("image", (ops.RawPixels((2, 3)),), column="pixels")
    (tmp_path / "recipe.json").write_text(Recipe(TFRecord(shard), [field]).to_json())
    report = feedline("check", tmp_path / "recipe.json", "--json", status=1)
    assert (report["formats"], report["bad"][0]["id"]) == ({"raw pixels": 1}, 1)


def test_a_source_that_cannot_be_opened_exits_with_2(feedline, tmp_path):
    assert feedline("check", tmp_path / "none", "--json", status=2)["kind"] == "SourceError"


def test_the_index_is_stored_where_a_server_looks_for_it(feedline, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE_DIR", str(tmp_path))
    feedline("check", photos)
    assert list(tmp_path.rglob("*.index"))
