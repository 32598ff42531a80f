"""Small image data sets, made on the spot."""

import io

import numpy as np
from PIL import Image


def picture(seed, height=96, width=128):
    """Smooth colour with some grain, so that a shift or a wrong filter shows."""
    random = np.random.default_rng(seed)
    coarse = random.integers(0, 256, (max(2, height // 12), max(2, width // 12), 3), np.uint8)
    smooth = np.asarray(Image.fromarray(coarse).resize((width, height), Image.BICUBIC))
    grain = random.integers(-12, 13, smooth.shape)
    return Image.fromarray(np.clip(smooth + grain, 0, 255).astype(np.uint8))


def encoded(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_class_folders(root, count=24, classes=3):
    """JPEGs of unequal, non-square sizes. Returns their paths in id order."""
    paths = []
    for index in range(count):
        path = root / f"class{index * classes // count}" / f"{index:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(index, 70 + index * 7 % 60, 64 + index * 13 % 90).save(path, quality=90)
        paths.append(path)
    return paths


def write_learnable_folders(root, per_class=32):
    """Three classes that differ in their strongest colour."""
    for label, name in enumerate(["0_red", "1_green", "2_blue"]):
        (root / name).mkdir(parents=True)
        for index in range(per_class):
            pixels = np.asarray(picture(1000 * label + index, 48, 64)) // 2
            pixels[..., label] += 120
            Image.fromarray(pixels).save(root / name / f"{index:03}.jpg")
    return root
