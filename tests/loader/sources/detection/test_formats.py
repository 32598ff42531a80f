import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from feedline import FeedlineWarning, Loader, SampleError, SourceError, presets, sources
from support.boxes import (
    LABELS,
    OBJECTS,
    SIZES,
    WRITERS,
    coco_content,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
)

BOXES = [[box for _, *box in objects] for objects in OBJECTS]
CLASSES = [[LABELS[id] for id, *_ in objects] for objects in OBJECTS]


@pytest.fixture
def load(server):
    def first_batch(source, **options):
        recipe = presets.detection(
            source, **{"batch_size": 20, "size": None, "train": False} | options
        )
        with Loader(recipe, server) as loader:
            batch = next(iter(loader))
            lists = {
                name: [
                    np.round(row, 3).tolist() if name == "boxes" else np.asarray(row).tolist()
                    for row in rows
                ]
                for name, rows in batch.items()
                if name != "image"
            }
            return lists | {"names": loader.classes}

    return first_batch


@pytest.mark.parametrize("kind", WRITERS)
def test_every_format_gives_the_same_boxes_from_a_bare_path(tmp_path, load, kind):
    batch = load(WRITERS[kind](tmp_path))
    assert (batch["boxes"], batch["classes"]) == (BOXES, CLASSES)
    assert batch["names"] == ["ant", "bee", "no"]
    assert batch["original_size"] == list(map(list, SIZES))
    assert batch["image_id"][1] == {"coco": 99, "table": "images/001.png"}.get(kind, "001")


@pytest.mark.parametrize("kind", WRITERS)
def test_boxes_cover_their_objects_after_crops_and_flips(tmp_path, server, kind):
    recipe = presets.detection(WRITERS[kind](tmp_path), batch_size=5, size=96, crop_scale=(0.4, 1))
    batch = next(iter(Loader(recipe, server)))
    for image, boxes in zip(batch["image"], batch["boxes"], strict=True):
        drawn = np.zeros((96, 96), bool)
        for left, top, right, bottom in boxes.round().astype(int):
            drawn[top:bottom, left:right] = True
        assert (drawn != (image[0] > 0.5)).mean() < 0.01


def test_formats_mix_by_class_name(tmp_path, load):
    parts = [
        sources.YOLO(write_yolo(tmp_path / "y"), keep_classes=["no"]),
        write_voc(tmp_path / "v"),
    ]
    batch = load(sources.Mix(parts))
    assert batch["boxes"] == [[BOXES[0][1]], [BOXES[3][0]], *BOXES]
    assert batch["classes"] == [[2], [2], *CLASSES]


def test_crowds_are_flagged_or_left_out_and_ids_can_be_kept(tmp_path, load):
    content = coco_content()
    content["annotations"][2]["iscrowd"] = 1
    path = write_coco(tmp_path, content)
    batch = load(sources.COCO(path, images=tmp_path / "val2017"), class_column="category_id")
    assert batch["iscrowd"][:2] == [[False, False], [True]]
    assert batch["classes"][0] == [1, 90]
    batch = load(sources.COCO(path, keep_crowd=False, keep_empty=False))
    assert batch["image_id"] == [100, 97, 96]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["annotations"][0].pop("bbox"), r"missing required field `bbox`"),
        (lambda c: c["annotations"][0].update(category_id=7), "category_id 7 is not in"),
        (lambda c: c["images"][0].update(id=99), "several images have the id 99"),
    ],
)
def test_a_wrong_coco_file_is_refused(tmp_path, load, change, message):
    change(content := coco_content())
    with pytest.raises(SourceError, match=message):
        load(write_coco(tmp_path, content))


def test_boxes_are_on_the_upright_image_unless_its_size_says_otherwise(tmp_path, load):
    path, file = write_coco(tmp_path), tmp_path / "val2017/000.png"
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(file).transpose(Image.ROTATE_90).save(file, exif=exif)
    assert load(path)["boxes"] == BOXES
    with pytest.raises(SampleError, match=r"it is 80 x 60, but its boxes are for 60 x 80.*exif="):
        load(path, exif=False)


def test_voc_sets_difficult_flags_and_the_folder_above(tmp_path, load):
    root = write_voc(tmp_path / "VOCdevkit/VOC2007")
    (root / "ImageSets/Main/no_val.txt").write_text("001 -1\r\n003  0\r\n004  1\r\n")
    batch = load(sources.VOC(tmp_path, "no_val"))
    assert (batch["classes"], batch["difficult"]) == (CLASSES[3:], [[True, False, False], [False]])
    assert load(sources.VOC(root, "no_val", keep_difficult=False))["boxes"][0] == BOXES[3][1:]
    with pytest.raises(SourceError, match=r"one of \['train'\], or None"):
        load(sources.VOC(root, "val"))


def test_voc_files_beside_their_images_that_count_from_zero(tmp_path, load):
    root = write_voc(tmp_path)
    for file in (root / "Annotations").iterdir():
        (root / "JPEGImages" / file.name).write_text(file.read_text().replace("min>1<", "min>0<"))
    with pytest.warns(FeedlineWarning, match="one_based=False"):
        assert load(sources.VOC(root / "JPEGImages", None))["boxes"] == BOXES
    assert load(sources.VOC(root / "JPEGImages", None, one_based=False))["boxes"][4] == [
        [21, 21, 60, 50]
    ]


@pytest.mark.parametrize(
    ("write", "file", "text", "message"),
    [
        (write_voc, "Annotations/001.xml", "<annotation><object>", "no element found"),
        (write_voc, "Annotations/001.xml", "<annotation><object/></annotation>", "no <name>"),
        (write_yolo, "labels/train/001.txt", "3 .5 .5 .1 .1", "line 1 has class 3"),
        (write_yolo, "labels/train/001.txt", "\n0 20 20 5 5", "line 2 has 20, not a fraction"),
        (write_yolo, "labels/train/001.txt", "0 .5 .5 .1 .1 .9", "neither"),
    ],
)
def test_a_file_that_is_made_wrong_is_a_bad_sample(tmp_path, load, write, file, text, message):
    path = write(tmp_path)
    assert load(path)["boxes"] == BOXES
    (tmp_path / file).write_text(text)
    with pytest.raises(SampleError, match=message):
        load(path)
    with pytest.warns(FeedlineWarning, match=message):
        assert load(path, on_error="skip")["boxes"] == BOXES[:1] + BOXES[2:]


def test_yolo_lists_polygons_and_roboflows_paths(tmp_path, load):
    path = write_yolo(tmp_path)
    (tmp_path / "val.txt").write_text("./images/train/002.png\n")
    (tmp_path / "labels/train/002.txt").write_text("\ufeff1 .25 .5 .75 .125 .5 1\r\n")
    path.write_text("train: ../images/train\nval: [val.txt]\nnc: 3\nnames: ['a', 'b', 007]\n")
    batch = load(sources.YOLO(path, "val"))
    assert (batch["boxes"], batch["names"]) == ([[[16, 8, 48, 64]]], ["a", "b", "007"])
    assert load(path)["boxes"][3] == BOXES[3]
    with pytest.raises(SourceError, match=r"one of \['train', 'val'\]"):
        load(sources.YOLO(path, "test"))
    shutil.rmtree(tmp_path / "labels")
    with pytest.raises(SourceError, match="no image has a label file"):
        load(path)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("file,x,y,w,h,breed\n000.png,8,6,32,24,pug\n", {}),
        (
            "ImageID,LabelName,XMin,XMax,YMin,YMax\n000,pug,0.1,0.5,0.1,0.5\n",
            {"path_template": "{ImageID}.png"},
        ),
        ("path;x_center;y_center;width;height;label\n000.png;0,3;0,3;0,4;0,4;pug\n", {}),
        (
            'image,bbox,source\n000.png,"[8, 6, 32, 24]",pug\n',
            {"box_columns": ["bbox"], "box_format": "xywh"},
        ),
        ("000.png,8,6,40,30,pug\n", {"box_columns": (1, 2, 3, 4), "box_format": "xyxy"}),
    ],
)
def test_tables_of_boxes(tmp_path, load, text, options):
    write_images(tmp_path / "i")
    (tmp_path / "i/boxes.csv").write_text(text)
    batch = load(sources.BoxTable(tmp_path / "i/boxes.csv", **options))
    assert (batch["boxes"], batch["classes"], batch["names"]) == (
        [[[8, 6, 40, 30]]],
        [[0]],
        ["pug"],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("000.png,8,6,40,30,pug\n", "do not say how the boxes are stored"),
        ("file,x,y,w,h\n000.png,.3,.3,.4,.4\n", "centre or its corner"),
        ("file,x,y,w,h,breed,owner\n000.png,8,6,32,24,pug,7\n", "may be the class"),
        ("file,x,y,w,h\n000.png,8,6,32,24\n001.png,8,,32,24\n", "'001.png' lacks a number"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, load, text, message):
    write_images(tmp_path / "i")
    (tmp_path / "i/boxes.csv").write_text(text)
    with pytest.raises(SourceError, match=message):
        load(tmp_path / "i/boxes.csv")


def test_check_reports_boxes_that_are_empty_or_outside(tmp_path):
    content = coco_content()
    content["annotations"][0]["bbox"] = [4, 6, 0, 10]
    content["annotations"][2]["bbox"] = [40, 0, 20, 10]
    command = [sys.executable, "-m", "feedline_server", "check", write_coco(tmp_path, content)]
    done = subprocess.run([*command, "--json", "--strict"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert [(each["name"], each["reason"]) for each in report["bad_boxes"]] == [
        ("000.png", "the box [4.0, 6.0, 4.0, 16.0] is empty"),
        ("001.png", "the box [40.0, 0.0, 60.0, 10.0] reaches outside the 50x90 image"),
    ]
    assert (done.returncode, report["bad"]) == (1, [])
