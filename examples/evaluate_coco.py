"""Map predictions back to the original images, and score them with pycocotools.

python examples/evaluate_coco.py annotations/instances_val2017.json --keep-ratio

`predict` returns the delivered ground truth, so the AP is 1. Put a model in its place.
"""

import argparse

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from feedline import Loader, presets, sources


def predict(batch):
    """For each image: boxes in the delivered image's pixels, their labels and their scores."""
    pairs = zip(batch["boxes"], batch["classes"], strict=True)
    return [(boxes, labels, np.ones(len(labels))) for boxes, labels in pairs]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("annotations")
    parser.add_argument("--images")
    parser.add_argument("--server")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--keep-ratio", action="store_true")
    args = parser.parse_args()

    truth = COCO(args.annotations)
    category_ids = sorted(truth.getCatIds())
    source = sources.COCO(args.annotations, images=args.images)
    recipe = presets.detection(
        source, batch_size=8, size=args.size, keep_ratio=args.keep_ratio, train=False
    )
    results = []
    for batch in Loader(recipe, args.server):
        # With keep_ratio the images are padded, and `image_size` has their sizes without padding.
        scales = batch["original_size"] / batch.get("image_size", args.size)
        rows = zip(batch["image_id"].tolist(), scales, predict(batch), strict=True)
        for image_id, (y_scale, x_scale), (boxes, labels, scores) in rows:
            boxes = boxes * (x_scale, y_scale, x_scale, y_scale)
            boxes[:, 2:] -= boxes[:, :2]
            results += [
                {
                    "image_id": image_id,
                    "category_id": category_ids[label],
                    "bbox": box,
                    "score": score,
                }
                for box, label, score in zip(boxes.tolist(), labels, scores, strict=True)
            ]
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    print(f"AP {evaluation.stats[0]:.3f}")


if __name__ == "__main__":
    main()
