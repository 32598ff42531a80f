"""Draw the boxes of one batch, to see that they follow the crops and flips.

python examples/detection.py train.record boxes.png
"""

import argparse

import numpy as np
from PIL import Image, ImageDraw

from feedline import Loader, presets

ORANGE = (255, 128, 0)


def draw_boxes(pixels, boxes, classes):
    image = Image.fromarray(pixels)
    pen = ImageDraw.Draw(image)
    for box, label in zip(boxes.tolist(), classes, strict=True):
        pen.rectangle(box, outline=ORANGE, width=2)
        pen.text((box[0] + 4, box[1] + 2), str(label), fill=ORANGE)
    return image


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a COCO, YOLO or CSV file, a VOC folder, or TFRecord shards")
    parser.add_argument("picture", help="the file to write")
    parser.add_argument("--server")
    args = parser.parse_args()

    recipe = presets.detection(
        args.source,
        batch_size=6,
        size=(224, 256),
        crop_scale=(0.5, 1.0),
        dtype="uint8",
        layout="HWC",
        last_batch="partial",
    )
    with Loader(recipe, args.server) as loader:
        batch = next(iter(loader))
    print(batch)
    images = list(map(draw_boxes, batch["image"], batch["boxes"], batch["classes"]))
    Image.fromarray(np.hstack(images)).save(args.picture)


if __name__ == "__main__":
    main()
