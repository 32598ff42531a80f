"""The data sets that the speed and memory benchmarks make from a folder of real photos."""

import itertools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from feedline_loader.sources.tfrecord.example import encode_example
from feedline_loader.sources.tfrecord.framing import frame_record

CLASSES = 8
SHARDS = 4


def find_jpegs(folder: str | Path) -> list[Path]:
    files = sorted(Path(folder).resolve().rglob("*"))
    named = [path for path in files if path.suffix.lower() in (".jpg", ".jpeg")]
    if not (jpegs := [path for path in named if _starts_as_jpeg(path)]):
        sys.exit(f"There are no JPEGs in {folder}.")
    return jpegs


def write_copies(jpegs: Sequence[Path], folder: Path, count: int) -> Path:
    """Class folders of `count` files that all differ, however few the `jpegs` are.

    A server keys what it learns by a file's content, so exact copies would count as one image.
    """
    for number, source in zip(range(count), itertools.cycle(jpegs)):
        jpeg = _with_comment(source.read_bytes(), b"%08d" % number)
        _path_in_class(folder, number, "jpg").write_bytes(jpeg)
    return _flushed(folder)


def write_shards(jpegs: Sequence[Path], folder: Path) -> Path:
    folder.mkdir()
    for number in range(SHARDS):
        with open(folder / f"train-{number:05}-of-{SHARDS:05}", "wb") as shard:
            for path in jpegs[number::SHARDS]:
                features = {"image/encoded": path.read_bytes(), "image/class/label": [number]}
                shard.write(frame_record(encode_example(features)))
    return _flushed(folder)


def write_small(jpegs: Sequence[Path], folder: Path, suffix: str, count: int = 10_240) -> Path:
    """Images like CIFAR's: 32 x 32 crops of photos that were shrunk to 64 x 64."""
    random = np.random.default_rng(0)
    shrunk = [Image.open(path).convert("RGB").resize((64, 64)) for path in jpegs[:count]]
    corners = [random.permutation(33 * 33) for _ in shrunk]
    for number in range(count):
        turn, at = divmod(number, len(shrunk))
        top, left = divmod(int(corners[at][turn % len(corners[at])]), 33)
        crop = shrunk[at].crop((left, top, left + 32, top + 32))
        # A colour profile would be larger than the pixels.
        crop.info.clear()
        crop.save(_path_in_class(folder, number, suffix), quality=90)
    return _flushed(folder)


def write_mosaics(jpegs: Sequence[Path], folder: Path, count: int = 16, turned: int = 0) -> Path:
    """12-megapixel mosaics of real photos enlarged 1.5 times: about 4 MB each, as from a phone.

    The first `turned` of them are in portrait orientation, by their EXIF data.
    """
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for number in range(count):
        mosaic = Image.new("RGB", (4000, 3000))
        for tile in range(25):
            photo = Image.open(jpegs[(25 * number + tile) % len(jpegs)]).convert("RGB")
            mosaic.paste(photo.resize((800, 600)), (tile % 5 * 800, tile // 5 * 600))
        path = _path_in_class(folder, number, "jpg")
        mosaic.save(path, quality=92, exif=exif if number < turned else b"")
    return _flushed(folder)


def _starts_as_jpeg(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\xff\xd8"


def _with_comment(jpeg: bytes, comment: bytes) -> bytes:
    # JFIF and Exif segments must stay first.
    at = 2
    while 0xE0 <= jpeg[at + 1] <= 0xEF:
        at += 2 + int.from_bytes(jpeg[at + 2 : at + 4], "big")
    return jpeg[:at] + b"\xff\xfe" + (2 + len(comment)).to_bytes(2, "big") + comment + jpeg[at:]


def _path_in_class(folder: Path, number: int, suffix: str) -> Path:
    path = folder / f"class{number % CLASSES}" / f"{number:06}.{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _flushed(folder: Path) -> Path:
    """Write the files to disk now, or the kernel would do so during a timed round."""
    os.sync()
    return folder
