"""Random baseline JPEGs in every form that the splicer handles."""

import struct
from unittest.mock import patch

import numpy as np
import simplejpeg
from PIL import Image, ImageFile

from support.images import encoded, picture


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def padded(jpeg, size=8192):
    """Add a comment, because a small file gets no entry points."""
    return jpeg[:2] + segment(0xFE, bytes(max(0, size - len(jpeg)))) + jpeg[2:]


def turned(jpeg, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return jpeg[:2] + segment(0xE1, exif.tobytes()) + jpeg[2:]


def sampled_410(random, height, width):
    """No encoder here writes 4:1:0, so the blocks of a grey JPEG are regrouped into its MCUs."""
    mcus = -(-height // 16) * -(-width // 32)
    grey = encoded(Image.fromarray(random.integers(118, 138, (8 * mcus, 80), np.uint8)), quality=90)
    frame, scan = grey.index(b"\xff\xc0"), grey.index(b"\xff\xda")
    components = b"\x03\x01\x42\x00\x02\x11\x00\x03\x11\x00"
    new_frame = segment(0xC0, struct.pack(">BHH", 8, height, width) + components)
    new_scan = segment(0xDA, b"\x03\x01\x00\x02\x00\x03\x00\x00\x3f\x00")
    return grey[:frame] + new_frame + grey[frame + 13 : scan] + new_scan + grey[scan + 10 :]


def random_jpeg(random):
    height, width = (int(random.integers(1, random.choice([12, 40, 300]))) for _ in range(2))
    image = picture(int(random.integers(1000)), height, width)
    if random.random() < 0.2:  # Black and white give the largest coefficients.
        image = image.point(lambda level: 255 * (level > 127))
    quality = int(random.choice([1, 30, 75, 90, 100]))
    sampling = str(random.choice(["444", "422", "420", "420", "440", "411", "410", "grey"]))
    if sampling == "410":
        jpeg = sampled_410(random, height, width)
    elif sampling in ("440", "411"):
        jpeg = simplejpeg.encode_jpeg(np.asarray(image), quality, colorsubsampling=sampling)
    else:
        options = {"quality": quality, "optimize": bool(random.integers(2))}
        options["restart_marker_blocks"] = int(random.choice([0, 0, 0, 1, 3, 19]))
        options["subsampling"] = ":".join("420" if sampling == "grey" else sampling)
        # To optimize the tables, Pillow needs a buffer that holds the whole file.
        with patch.object(ImageFile, "MAXBLOCK", 1 << 20):
            jpeg = encoded(image.convert("L") if sampling == "grey" else image, **options)
    return padded(turned(jpeg, int(random.choice([1, 1, 1, 1, *range(2, 9)]))))


def random_window(random, size):
    """(top, left, bottom, right). Each edge is often at or next to the image's or an MCU's edge."""
    spans = []
    for side in size:
        near_edges = [0, 1, 2, 3, 7, 8, 15, 16, 17, 18, 32, side - 3, side - 2, side - 1, side]
        first, second = (
            random.choice(near_edges) if random.random() < 0.5 else random.integers(side + 1)
            for _ in range(2)
        )
        start = int(np.clip(min(first, second), 0, side - 1))
        spans.append((start, int(np.clip(max(first, second), start + 1, side))))
    (top, bottom), (left, right) = spans
    return top, left, bottom, right
