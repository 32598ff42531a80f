import shutil

import numpy as np
import pytest
from PIL import Image

from feedline import (
    AccessError,
    FeedlineWarning,
    Loader,
    SampleError,
    SourceError,
    presets,
    sources,
)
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
from support.buckets import opened_in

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
        write_coco(tmp_path / "c"),
    ]
    batch = load(sources.Mix(parts))
    assert batch["boxes"] == [[BOXES[0][1]], [BOXES[3][0]], *BOXES]
    assert batch["classes"] == [[2], [2], *CLASSES]
    assert batch["image_id"][1:3] == ["images/train/003.png", "000.png"]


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
        (lambda c: c["images"][0].update(width=1e30), "too large"),
        (lambda c: [each.update(file_name="x.png") for each in c["images"]], "Pass images="),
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
        (
            write_voc,
            "Annotations/001.xml",
            "<annotation><size><width>inf</width></size></annotation>",
            "infinity",
        ),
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
        ("file,width,height,x,y,bbox_width,bbox_height,class\n000.png,80,60,8,6,32,24,pug\n", {}),
        (
            "file,width,height,center_x,center_y,box_w,box_h,class\n000.png,80,60,24,18,32,24,pug\n",
            {},
        ),
        *(
            (f"image,b,label\n000.png,{cell},pug\n", {"box_columns": ["b"], "box_format": "xywh"})
            for cell in ('"(8, 6, 32, 24)"', "[ 8.  6. 32. 24.]")
        ),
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
        (",file,x,y,w,h\n0,000.png,8,6,32,24\n1,000.png,8,6,32,24\n", "may be the class"),
        ("file,x,y,w,h\n000.png,8,6,32,24\n001.png,8,#REF!,32,24\n", "'#REF!' is not a number"),
        ("file,x,y,w,h,difficult\n000.png,8,6,32,24,no\n", "a flag must be"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, load, text, message):
    write_images(tmp_path / "i")
    (tmp_path / "i/boxes.csv").write_text(text)
    with pytest.raises(SourceError, match=message):
        load(tmp_path / "i/boxes.csv")


def test_one_box_outside_its_image_does_not_turn_fractions_into_pixels(tmp_path, load):
    write_images(tmp_path / "i")
    rows = ["file,x1,y1,x2,y2", *["000.png,.1,.1,.5,.5"] * 2, "000.png,.5,.5,1.2,1"]
    (tmp_path / "i/boxes.csv").write_text("\n".join(rows))
    assert load(tmp_path / "i/boxes.csv")["boxes"] == [[[8, 6, 40, 30]] * 2 + [[40, 30, 80, 60]]]


def test_a_table_has_flags_for_each_box_and_groups_for_each_image(tmp_path, load):
    write_images(tmp_path / "i")
    (path := tmp_path / "i/boxes.csv").write_text(
        "file,x,y,w,h,class,iscrowd,patient\n000.png,1,1,9,9,a,1,7\n000.png,1,1,9,9,a,0,7\n"
        "001.png,1,1,9,9,a,0,8\n002.png,,,,,,,7\n"
    )
    splits = [sources.Split(part, 0.5, group="patient") for part in ("train", "test")]
    parts = [load(sources.BoxTable(path, split=split))["iscrowd"] for split in splits]
    assert repr(sorted(parts)) == "[[[False]], [[True, False], []]]"


def test_a_sliver_that_float32_cannot_hold_is_dropped(tmp_path, load):
    content = coco_content()
    content["annotations"][0]["bbox"] = [79.9999999, 3, 5, 5]
    batch = load(write_coco(tmp_path, content))
    assert (batch["boxes"][0], batch["classes"][0]) == (BOXES[0][1:], CLASSES[0][1:])


def test_voc_neither_guesses_among_images_nor_leaves_one_out_silently(tmp_path, load):
    source = sources.VOC(write_voc(tmp_path), None)
    Image.new("L", (80, 60)).save(tmp_path / "JPEGImages/000.bmp")
    with pytest.raises(SampleError, match=r"any of \['000.bmp', '000.png'\]"):
        load(source)
    xml = tmp_path / "Annotations/000.xml"
    xml.write_text(xml.read_text().replace("<size>", "<filename>000.png</filename><size>"))
    (tmp_path / "Annotations/002.xml").unlink()
    with pytest.warns(FeedlineWarning, match="1 image.*no XML file.*'002.png'"):
        assert load(source)["boxes"] == BOXES[:2] + BOXES[3:]


def test_a_folder_of_another_layout_names_the_sources(tmp_path, load):
    write_yolo(tmp_path)
    with pytest.raises(SourceError, match=r"such as COCO\(...\), VOC"):
        load(tmp_path / "images")


@pytest.mark.parametrize(
    "start",
    [
        "path: ../datasets/bugs\ntrain: images/train",
        "train: ../images/train",
        "path: null\ntrain: lists\\train.txt",
    ],
)
def test_yolo_finds_its_images_when_its_folder_is_the_only_root(tmp_path, start):
    path = write_yolo(root := tmp_path / "data")
    path.write_text(f"{start}\nnc: 3\n")
    (root / "lists").mkdir()
    (root / "lists/train.txt").write_text("".join(f"images/train/00{n}.png\n" for n in range(5)))
    source = opened_in(sources.YOLO(path), [root], tmp_path / "cache")
    rows = source.read(np.arange(5), ["image", "label"])
    assert (rows.errors, [row.tolist() for row in rows.columns["label"]]) == ({}, CLASSES)
    assert source.classes == ("0", "1", "2")
    with pytest.raises(AccessError):
        opened_in(sources.YOLO(path, root=tmp_path), [root], tmp_path / "cache")
