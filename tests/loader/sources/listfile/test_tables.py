import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from feedline_protocol.errors import RecipeError, SourceError
from feedline_protocol.sources import Auto, Folder, Items, ListFile
from support.file_sources import column, open_local, touch

PATHS = ["x/a.jpg", "b.PNG"]


@pytest.fixture
def listed(data):
    touch(data, *PATHS)

    def listed(text, **options):
        (data / "list").write_text(text, "utf-8")
        return open_local(ListFile("list", **options), data)

    return listed


@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        ("20240001", "-3", [20240001, -3]),
        ("9007199254740993", "1", [2**53 + 1, 1]),
        (str(2**64 - 1), "1", [2**64 - 1, 1]),
        (str(2**64), "1", [str(2**64), "1"]),
        ("9007199254740993", "0.5", ["9007199254740993", "0.5"]),
        ("0.1", "2e3", [0.1, 2000.0]),
        ("007", "12", ["007", "12"]),
        ("+4420", "12", ["+4420", "12"]),
        ("1_0", "12", ["1_0", "12"]),
        ("True", "FALSE", [True, False]),
        ("", "20240001", [None, [20240001]]),
        ("NA", "1.5", [None, [1.5]]),
        ("NA", "None", ["NA", "None"]),
        ("", '"猫, ""asleep""\non a mat"', ["", '猫, "asleep"\non a mat']),
    ],
)
@pytest.mark.parametrize("copies", [1, 100])
def test_a_column_gets_the_first_type_that_fits_every_cell(listed, first, second, values, copies):
    source = listed("file,label,v\n" + f"x/a.jpg,0,{first}\nb.PNG,1,{second}\n" * copies)
    assert repr(column(source, "v")) == repr(values * copies)


@pytest.mark.parametrize(
    ("text", "name", "values"),
    [
        ("file;label;v\nx/a.jpg;0;0,5\nb.PNG;1;2", "v", [0.5, 2.0]),
        ("file;label;v\nx/a.jpg;0;1.200\nb.PNG;1;2", "v", ["1.200", "2"]),
        ('file\ttext\nx/a.jpg\t"Hi" she said\nb.PNG\tb', "text", ['"Hi" she said', "b"]),
        ('file| text\nx/a.jpg| "Hi" she said\nb.PNG| b', "text", ['"Hi" she said', "b"]),
        ("file,age\nx/a.jpg,20240001\nb.PNG,3", "age", [20240001, 3]),
        ("file,score\nx/a.jpg,0.1\nb.PNG,3", "score", [0.1, 3.0]),
        ("file,label,w\n,,kg\nx/a.jpg,0,5\nb.PNG,1,6", "w", [5, 6]),
        ("12 0 x/a.jpg\n5 1 b.PNG", "0", [12, 5]),
        ("file,zip\nx/a.jpg,007\nb.PNG,12", "zip", ["007", "12"]),
        ("file,breed\nx/a.jpg,pug\nb.PNG,cur", "breed", ["pug", "cur"]),
        ("file,breed\nx/a.jpg,pug\nb.PNG,cur", "file", PATHS),
        ("file,hat,beard\nx/a.jpg,1,0\nb.PNG,1,1", "beard", [0, 1]),
        ("file,label,path\nx/a.jpg,0,up\nb.PNG,1,down", "table.path", ["up", "down"]),
        ('{"f": "x/a.jpg", "label": 0}\n{"f": "b.PNG", "label": 1, "v": "7"}', "v", [None, "7"]),
    ],
)
def test_every_column_can_be_read(listed, text, name, values):
    assert repr(column(listed(text), name)) == repr(values)


def test_the_layout_and_the_columns_say_what_was_understood(listed):
    source = listed("Survey\nfile,class,weight,note\nx/a.jpg,cat,0.5,hi\nb.PNG,dog,2,ho")
    assert source.columns() == ["image", "path", "label", "class_name", "weight", "note"]
    assert source.layout == (
        "A list with the delimiter ',' and a header on line 2. Paths: column 'file'. "
        "Labels: column 'class'. Other columns: weight (float64), note (str)."
    )


CELEBA = "2\nBald Smiling Young\nx/a.jpg -1  1 -1\nb.PNG  1 -1 -1\n"


@pytest.mark.parametrize(
    ("text", "options", "labels", "classes"),
    [
        (CELEBA, {}, [[-1, 1, -1], [1, -1, -1]], ("Bald", "Smiling", "Young")),
        (CELEBA, {"label_column": "Smiling"}, [1, -1], None),
        (CELEBA, {"label_column": "Smiling", "skip_lines": 1, "header": True}, [1, -1], None),
        ("FILE,SPECIES,AGE\nx/a.jpg,1,5\nb.PNG,0,6", {"label_column": "species"}, [1, 0], None),
        ("file,x,y,w,h,class\nx/a.jpg,1,2,3,4,7\nb.PNG,1,2,3,4,8", {}, [7, 8], None),
        ("x,y\nx/a.jpg,7\nb.PNG,8", {}, [7, 8], None),
        ("file,caption\nx/a.jpg,A cat\nb.PNG,", {}, None, None),
        ("file,caption\nx/a.jpg,A cat\nb.PNG,A dog", {}, [0, 1], ("A cat", "A dog")),
        ("file,split\nx/a.jpg,train\nb.PNG,test", {}, [1, 0], ("test", "train")),
        ("file,title,url\nx/a.jpg,A cat,u\nb.PNG,A dog,v", {}, None, None),
        ('{"f": "x/a.jpg", "text": "A cat"}\n{"f": "b.PNG", "text": "A dog"}', {}, None, None),
        ("file,description\nx/a.jpg,cat\nb.PNG,cat", {}, [0, 0], ("cat",)),
        ("file,text\nx/a.jpg,B\nb.PNG,A", {"label_type": "name"}, [1, 0], ("A", "B")),
        ("file,age,split,Remarks\nx/a.jpg,7,train,ok\nb.PNG,8,test,", {}, [7, 8], None),
        ("#Id CLASS-ID\n#ID: 1:37\nx/a.jpg 7\nb.PNG 8", {"path_template": "{0}"}, [7, 8], None),
        ("f,a,b\nx/a.jpg,1.0,\nb.PNG,,-1.0", {"missing_label": 0}, [[1, 0], [0, -1]], ("a", "b")),
        ("x/a.jpg,1,\nb.PNG,,1", {"missing_label": 0.5}, [[1.0, 0.5], [0.5, 1.0]], None),
        ("x/a.jpg 4\nb.PNG", {"missing_label": -1}, [4, -1], None),
        ("x/a.jpg,4\nb.PNG,NA", {"missing_label": -1}, [4, -1], None),
        ("x/a.jpg,cat\nb.PNG,", {"missing_label": -1}, [0, -1], ("cat",)),
        ("x/a.jpg,cat\nb.PNG,", {"missing_label": "bare"}, [1, 0], ("bare", "cat")),
        ("x/a.jpg,1\nb.PNG,", {"missing_label": -1, "classes": ("a", "b")}, [1, -1], ("a", "b")),
        (
            '{"f": "x/a.jpg", "y": 3.0}\n{"f": "b.PNG", "y": NaN}',
            {"missing_label": 0},
            [3, 0],
            None,
        ),
        ('{"f": "x/a.jpg", "y": "12"}\n{"f": "b.PNG", "y": "3"}', {}, [12, 3], None),
        (
            '{"f": "x/a.jpg", "y": ["b", "a"]}\n{"f": "b.PNG", "y": []}',
            {},
            [[1, 0], []],
            ("a", "b"),
        ),
        ('{"y": true, "f": "x/a.jpg"}\n\n{"f": "b.PNG", "y": false}', {}, [1, 0], None),
    ],
)
def test_the_labels_of_a_table(listed, text, options, labels, classes):
    source = listed(text, **options)
    found = column(source, "label") if source.require("label", optional=True) else None
    assert (column(source, "path"), repr(found), source.classes) == (PATHS, repr(labels), classes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2\nimage_id x_1 y_1 width height\nx/a.jpg 5 6 7 8", "('x_1', 'y_1', 'width', 'height')"),
        ("file,x,y,w,h,breed\nx/a.jpg,5,6,7,8,pug", "('x', 'y', 'w', 'h', 'breed')"),
        ("file,a,b\nx/a.jpg,1,\nb.PNG,0,1", "missing_label="),
        ("x/a.jpg,n01 85 1 499 272", "label_from='first_word'"),
        ('{"f": "x/a.jpg"}\n{"f": "b.PNG"', 'line 2: \'{"f": "b.PNG"\' is not one whole JSON'),
        ('file\ttext\nx/a.jpg\t"Open\nb.PNG\tA 12"', "line 2: a quote is not closed"),
        ('{"source": "x/a.jpg", "target": "c.jpg"}', "the label 'c.jpg' is a path"),
        ('[{"f": "x/a.jpg"}]', "lines=True"),
        ('{"f": "x/a.jpg"}\n{"f": null}', "line 2: there is no image path"),
        ('{"f": "x/a.jpg"}\n{"f": "\\u0000"}', "line 2: there is no image path"),
        ('{"f": "x/a.jpg", "boxes": [[1, 2]]}', "label_column="),
    ],
)
def test_an_unclear_table_is_refused(listed, text, message):
    with pytest.raises(SourceError, match=re.escape(message)):
        listed(text)


def test_row_numbers_as_labels_get_a_warning(listed, data):
    touch(data, "y/c.jpg")
    (warning,) = listed("1 x/a.jpg\n2 y/c.jpg").warnings
    assert "label_from='folder'" in warning
    assert not listed("1 x/a.jpg\n2 y/c.jpg", label_column=0).warnings
    numbered = "".join(f"x/a.jpg {number}\n" for number in range(30))
    assert "column 1 is read as labels" in listed(numbered).warnings[0]
    assert not listed("file label\n" + numbered).warnings
    assert column(listed("1 x/a.jpg\n2 y/c.jpg", label_from="folder"), "class_name") == ["x", "y"]


@pytest.mark.parametrize(
    ("text", "template", "options", "paths", "labels"),
    [
        ("id,breed\n0a,pug\n1b,cur", "../train/{id}.jpg", {}, "train/0a train/1b", [1, 0]),
        (
            "pie/10\negg/11",
            "../im/{0}.jpg",
            {"label_from": "folder"},
            "im/pie/10 im/egg/11",
            [1, 0],
        ),
        ("000012 -1\n000017  1", "../JPEG/{0}.jpg", {}, "JPEG/000012 JPEG/000017", [-1, 1]),
        (
            "ImageId,PredictionString\nv_1,n03 85 1 499 272 \nv_2,n01 1 2 3 4 n01 5 6 7 8 ",
            "../a/b/val/{ImageId}.jpg",
            {"label_from": "first_word"},
            "a/b/val/v_1 a/b/val/v_2",
            [1, 0],
        ),
        (
            "subject,classname,img\np2,c1,i1.jpg\np2,c0,i2.jpg",
            "../train/{classname}/{img}",
            {},
            "train/c1/i1 train/c0/i2",
            [1, 0],
        ),
        ('{"id": 7, "y": 4}\n{"id": 8, "y": 5}', "../im/{id}.jpg", {}, "im/7 im/8", [4, 5]),
    ],
)
def test_the_error_suggests_the_template_that_works(data, text, template, options, paths, labels):
    files = [f"{path}.jpg" for path in paths.split()]
    touch(data, *files, "meta/list")
    (data / "meta/list").write_text(text)
    with pytest.raises(SourceError, match=re.escape(f"pass path_template={template!r}")):
        open_local(ListFile("meta/list"), data)
    source = open_local(ListFile("meta/list", path_template=template, **options), data)
    assert column(source, "image") == [file.encode() for file in files]
    assert column(source, "label") == labels


def test_a_template_pads_numbers_and_keeps_samples_whose_files_are_missing(listed, data):
    touch(data, "0012.jpg")
    source = listed("id,label\n3,1\n4,1\n12,0", path_template="{ID:04d}.jpg")
    assert column(source, "path") == ["0003.jpg", "0004.jpg", "0012.jpg"]
    assert column(source, "id") == [3, 4, 12]
    with pytest.raises(SourceError, match="The first line is 'id,label'"):
        listed("id,label\n12,0", path_template="{name}.jpg")


@pytest.mark.parametrize("template", ["a.jpg", "{}.jpg", "{0", "{0!r}", "{0:>999999999}"])
def test_a_malformed_template_is_refused_with_the_recipe(template):
    with pytest.raises(RecipeError, match="path_template"):
        ListFile("list", path_template=template)


def test_paths_with_a_leading_slash_are_found_under_root(listed, data):
    assert column(listed("/x/a.jpg 0\n/b.PNG 1", root="."), "path") == PATHS
    assert column(listed(f"{data}/b.PNG 1", root="x"), "image") == [b"b.PNG"]


@pytest.mark.skipif(not Path("/usr/share/i18n/charmaps/GBK.gz").exists(), reason="needs locales")
def test_a_gbk_locale_reads_files_named_in_utf8_and_in_gbk(data, tmp_path):
    subprocess.run(["localedef", "-c", "-f", "GBK", "-i", "POSIX", tmp_path / "C.GBK"], check=False)
    for encoding in ("utf-8", "gbk"):
        touch(data, os.fsdecode(f"{encoding}/猫/1.jpg".encode(encoding)))
        (data / encoding / "list").write_text("猫/1.jpg,0", "utf-8")
    code = (
        "import pathlib, sys; from support.file_sources import *\n"
        "from feedline_protocol.sources import Items, ListFile\n"
        "print(sys.getfilesystemencoding())\n"
        "for root in 'utf-8', 'gbk':\n"
        "  for spec in ListFile(root + '/list'), Items(['\\u732b/1.jpg'], [0], root=root):\n"
        "    source = open_local(spec, pathlib.Path(sys.argv[1]))\n"
        "    print(column(source, 'image')[0].hex(), source.listing_digest)"
    )
    locale = {"LC_ALL": "C.GBK", "LOCPATH": str(tmp_path), "PYTHONUTF8": "0"}
    env = os.environ | locale | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", code, data], env=env, text=True)
    in_utf8 = "utf-8/猫/1.jpg".encode().hex(), open_local(Auto("utf-8/list"), data).listing_digest
    in_gbk = "gbk/猫/1.jpg".encode("gbk").hex(), "8d2b9ef0be8c5bbf"  # As 231d092 computes it.
    assert output.split() == ["gbk", *in_utf8 * 2, *in_gbk * 2]


def test_further_columns_are_cached_and_leave_the_digests_alone(listed, data):
    plain = listed("file,label\n" + "x/a.jpg,1\n" * 20_000)
    listed("file,label,w,note\n" + "".join(f"x/a.jpg,1,{n},n{n}\n" for n in range(20_000)))
    again = open_local(ListFile("list"), data, progress=lambda *report: pytest.fail("read again"))
    rows = again.read(np.array([19_999, 3]), ["w", "note"]).columns
    assert (rows["w"].tolist(), rows["note"]) == ([19_999, 3], ["n19999", "n3"])
    assert (again.listing_digest, again.content_digest) == (
        plain.listing_digest,
        plain.content_digest,
    )


@pytest.mark.parametrize(
    ("text", "ages", "is_as_folder"),
    [
        ("file_name,age\ndog/b.jpg,3", [None, 3], True),
        ("file_name,label,age\ndog/b.jpg,dog,3\ncat/a.jpg,cat,4", [4, 3], True),
        ("file_name,label,age\ndog/b.jpg,brown,3\ncat/a.jpg,white,4", [3, 4], False),
    ],
)
def test_class_folders_keep_their_digests_unless_metadata_relabels(data, text, ages, is_as_folder):
    touch(data, "cat/a.jpg", "dog/b.jpg")
    (data / "metadata.csv").write_text(text)
    source, folder = open_local(Auto("."), data), open_local(Folder("."), data)
    cells = source.read(np.arange(2), ["age"]).columns["age"]
    assert [None if cell is None else cell.item() for cell in cells] == ages
    digests = [(each.listing_digest, each.content_digest) for each in (source, folder)]
    assert (digests[0] == digests[1]) == is_as_folder


def test_the_join_with_metadata_is_cached_until_either_side_changes(data, monkeypatch):
    touch(data, "cat/a.jpg", "dog/b.jpg")
    table = data / "metadata.csv"
    for text in ("old", "new"):
        table.write_text(f"file_name,text\ndog/b.jpg,{text}")
        assert column(open_local(Auto("."), data), "text") == [None, text]
    touch(data, "dog/c.jpg")
    assert column(open_local(Auto("."), data), "text") == [None, "new", None]
    monkeypatch.delattr("feedline_loader.sources.listfile.metadata._join")
    assert column(open_local(Auto("."), data), "text") == [None, "new", None]


def test_a_folder_is_read_through_its_metadata_only_if_that_has_file_name(data):
    touch(data, "cat/a.jpg", "dog/b.jpg")
    (data / "metadata.csv").write_text("file_name,text,age\ndog/b.jpg,A dog,3\ncat/a.jpg,A cat,4")
    source = open_local(Auto("."), data)
    assert (column(source, "text"), column(source, "label")) == (["A cat", "A dog"], [0, 1])
    touch(data, "c.jpg")
    (data / "metadata.csv").write_text("file_name,text\nc.jpg,An eel\ncat/a.jpg,A cat")
    assert open_local(Auto("."), data).columns() == ["image", "path", "text"]
    (data / "c.jpg").unlink()
    (data / "metadata.csv").write_text("isic_id,age\nb,3")
    assert column(open_local(Auto("."), data), "path") == ["cat/a.jpg", "dog/b.jpg"]


@pytest.mark.parametrize("columns", [{"w": [1]}, {"w": "ab"}, {"w": [object(), 1]}, [1, 2]])
def test_items_refuses_columns_that_do_not_fit(columns):
    with pytest.raises(RecipeError, match="columns"):
        Items(PATHS, columns=columns)


@pytest.mark.parametrize(
    ("heading", "first", "second", "separator", "names"),
    [
        ("finding", "cat|dog", "dog", "|", ["cat, dog", "dog"]),
        ("tags", "haze primary", "clear", " ", ["haze, primary", "clear"]),
        ("kinds", "\"['cat', 'dog']\"", "[]", ",", ["cat, dog", ""]),
    ],
)
def test_a_class_that_looks_like_several_gets_a_warning(
    listed, heading, first, second, separator, names
):
    text = f"file,{heading}\nx/a.jpg,{first}\nb.PNG,{second}"
    (warning,) = listed(text).warnings
    assert re.search(f"line 2: .*{re.escape(f'label_separator={separator!r}')}", warning)
    assert not listed(text, label_type="name").warnings
    assert column(listed(text, label_separator=separator), "class_name") == names


def test_a_default_does_not_hide_a_heading_in_another_case(listed):
    source = listed("file,label,Weight\nx/a.jpg,0,0.5")
    assert not source.require("height", optional=True)
    with pytest.raises(SourceError, match=r"no column 'weight'\. It has: .*Weight"):
        source.require("weight", optional=True)


@pytest.mark.parametrize("lines", [35, 150, 15_000])
def test_cells_of_many_lines_do_not_confuse_the_layout(listed, lines):
    report = "\n".join(f"Finding {number}" for number in range(lines))
    source = listed("label,report,file\n" + f'1,"{report}",x/a.jpg\n' * 4)
    assert (column(source, "report"), column(source, "label")) == ([report] * 4, [1] * 4)


def test_json_lines_may_have_long_values(listed):
    source = listed(json.dumps({"file": "b.PNG", "label": 1, "vector": [0.125] * 30_000}))
    assert column(source, "vector") == [[0.125] * 30_000]


def test_a_json_key_may_be_missing_from_most_lines(listed):
    plain, rare = '{"file": "b.PNG"}\n', '{"file": "b.PNG", "rare": "yes"}\n'
    values = column(listed(plain * 17_000 + rare + plain * 17_000), "rare")
    assert values == [None] * 17_000 + ["yes"] + [None] * 17_000
