"""One small detection data set, written in every annotation format, and random boxes."""

import json

import numpy as np
from PIL import Image

CATEGORIES = {1: "ant", 5: "bee", 90: "no"}
SIZES = [(60, 80), (90, 50), (64, 64), (41, 100), (70, 90)]
# For each image: (category id, left, top, right, bottom).
OBJECTS = [
    [(1, 4, 6, 30, 40), (90, 40, 10, 80, 60)],
    [(5, 0, 0, 25, 45)],
    [],
    [(90, 10, 5, 35, 30), (1, 50, 8, 70, 33), (5, 75, 2, 95, 20)],
    [(1, 20, 20, 60, 50)],
]
LABELS = {id: label for label, id in enumerate(CATEGORIES)}


def random_boxes(count, max_side):
    """Yields a height, a width and up to three (left, top, right, bottom) for `count` images."""
    generator = np.random.default_rng(0)
    for index in range(count):
        height, width = generator.integers(60, max_side, 2)
        starts = generator.integers(0, [width - 30, height - 30], (index % 4, 2))
        yield height, width, np.hstack([starts, starts + generator.integers(12, 30, starts.shape)])


def paint_boxes(height, width, boxes):
    """A black image in which each box fills the colour channel of its position in `boxes`."""
    pixels = np.zeros((height, width, 3), np.uint8)
    for channel, (left, top, right, bottom) in enumerate(boxes):
        pixels[top:bottom, left:right, channel] = 255
    return pixels


def write_images(folder):
    """Each object is a white rectangle on black."""
    folder.mkdir(parents=True)
    for number, (size, objects) in enumerate(zip(SIZES, OBJECTS, strict=True)):
        pixels = np.zeros((*size, 3), np.uint8)
        for _, left, top, right, bottom in objects:
            pixels[top:bottom, left:right] = 255
        Image.fromarray(pixels).save(folder / f"{number:03}.png")


def coco_content():
    annotations = [
        {"image_id": 100 - n, "category_id": id, "bbox": [x, y, x2 - x, y2 - y], "iscrowd": 0}
        for n, objects in enumerate(OBJECTS)
        for id, x, y, x2, y2 in objects
    ]
    for number, each in enumerate(annotations, 1):
        each |= {"id": number, "area": each["bbox"][2] * each["bbox"][3], "segmentation": []}
    return {
        "info": {},
        "images": [
            {"id": 100 - n, "file_name": f"{n:03}.png", "height": height, "width": width}
            for n, (height, width) in enumerate(SIZES)
        ],
        "annotations": annotations,
        "categories": [{"id": id, "name": name} for id, name in reversed(CATEGORIES.items())],
    }


def write_coco(root, content=None):
    write_images(root / "val2017")
    (root / "annotations").mkdir()
    path = root / "annotations/instances_val2017.json"
    path.write_text(json.dumps(content or coco_content()))
    return path


def write_voc(root):
    """The first object of image 3 is difficult. Each object has a part with a box of its own."""
    write_images(root / "JPEGImages")
    (root / "Annotations").mkdir()
    (root / "ImageSets/Main").mkdir(parents=True)
    box = "<bndbox><xmax>{2}</xmax><xmin>{0}</xmin><ymax>{3}</ymax><ymin>{1}</ymin></bndbox>".format
    for n, ((height, width), objects) in enumerate(zip(SIZES, OBJECTS, strict=True)):
        xml = "".join(
            f"<object><part><name>leg</name>{box(1, 1, 2, 2)}</part><name>{CATEGORIES[id]}</name>"
            f"<difficult>{int((n, k) == (3, 0))}</difficult>{box(x + 1, y + 1, x2, y2)}</object>"
            for k, (id, x, y, x2, y2) in enumerate(objects)
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        (root / f"Annotations/{n:03}.xml").write_text(f"<annotation>{size}{xml}</annotation>")
    (root / "ImageSets/Main/train.txt").write_text("".join(f"{n:03}\n" for n in range(len(SIZES))))
    return root


def write_yolo(root):
    write_images(root / "images/train")
    (root / "labels/train").mkdir(parents=True)
    for n, ((height, width), objects) in enumerate(zip(SIZES, OBJECTS, strict=True)):
        lines = [
            f"{LABELS[id]} {(x + x2) / 2 / width} {(y + y2) / 2 / height} "
            f"{(x2 - x) / width} {(y2 - y) / height}\n"
            for id, x, y, x2, y2 in objects
        ]
        if lines:
            (root / f"labels/train/{n:03}.txt").write_text("".join(lines))
    path = root / "data.yaml"
    path.write_text(
        "path: ../datasets/bugs\ntrain: images/train\nnames:\n  0: ant\n  1: bee\n  2: no\n"
    )
    return path


def write_box_table(root):
    write_images(root / "images")
    rows = [
        f"images/{n:03}.png,{CATEGORIES.get(id, '')},{','.join(map(str, box))},"
        f"{SIZES[n][1]},{SIZES[n][0]}\n"
        for n, objects in enumerate(OBJECTS)
        for id, *box in objects or [[""] * 5]
    ]
    rows.append(rows.pop(1))  # An image's rows need not be together.
    path = root / "boxes.csv"
    path.write_text("filename,class,xmin,ymin,xmax,ymax,width,height\n" + "".join(rows))
    return path


WRITERS = {"coco": write_coco, "voc": write_voc, "yolo": write_yolo, "table": write_box_table}
