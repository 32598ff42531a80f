"""YOLO: a YAML file that names the parts and the classes, and a text file for each image."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.detection.index import (
    FRACTIONS,
    Annotations,
    Versions,
    read_annotation_file,
)
from feedline_loader.sources.detection.per_image import parse_files
from feedline_loader.sources.detection.source import DetectionSource
from feedline_loader.sources.files.folder_tree import StorageTree
from feedline_loader.sources.files.names import is_image_name, is_junk
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import YOLO

_SETTINGS = ("path", "names", "nc", "download", "kpt_shape", "flip_idx", "roboflow", "channels")
_MAX_FRACTION = 2


def looks_like_yolo(path: Path, roots: Roots) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def open_yolo(spec: YOLO, context: SourceContext) -> DetectionSource:
    path, roots = context.locate(spec.path), context.roots
    title = f"The YOLO file {str(path)!r}"
    own_version: Versions = {}
    try:
        # This loader makes only strings, so that a class named `no` or `007` keeps its name.
        config = yaml.load(read_annotation_file(path, context, own_version), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise SourceError(f"{title} is not valid YAML: {error}") from None
    if not isinstance(config, dict) or "names" not in config:
        raise SourceError(f"{title} has no `names`. It must list the classes, and a `train` folder")
    classes = _class_names(config["names"], title)
    given = config.get(spec.part) or []
    entries = [given] if isinstance(given, str) else given
    if not entries or not all(isinstance(entry, str) for entry in entries):
        parts = [name for name, value in config.items() if value and name not in _SETTINGS]
        raise SourceError(f"{title} has no part {spec.part!r}. Pass one of {parts} as part")
    folder = _find_root(spec, path, str(config.get("path") or ""), entries[0], context)
    if folder is None:
        raise SourceError(
            f"{title}: {entries[0]!r} was not found. Pass the folder it is in as root="
        )
    places = [_place(folder, entry, roots) for entry in entries]

    def read(context: SourceContext, versions: Versions) -> Annotations:
        versions |= own_version
        images = [image for place in places for image in _list_images(place, context, versions)]
        parse = partial(_parse, num_classes=len(classes), has_keypoints="kpt_shape" in config)
        files = parse_files([*map(_label_path, images)], parse, context, versions)
        if images and spec.part != "test" and all(file is None for file in files):
            raise SourceError(
                f"{title}: no image has a label file, such as {str(_label_path(images[0]))!r}"
            )
        rows = [file if isinstance(file, np.ndarray) else np.empty((0, 5)) for file in files]
        table = np.concatenate([np.empty((0, 5)), *rows])
        prefix = f"{folder}/"
        return Annotations(
            layout=f"YOLO, the part {spec.part!r} in {str(folder)!r}.",
            paths=[str(image).removeprefix(prefix) for image in images],
            image_ids=[image.stem for image in images],
            sizes=[FRACTIONS] * len(images),
            image_of_box=np.repeat(np.arange(len(images)), list(map(len, rows))),
            boxes=table[:, 1:],
            labels=table[:, 0].astype(np.int64),
            classes=classes,
            problems={row: file for row, file in enumerate(files) if isinstance(file, str)},
        )

    return DetectionSource(spec, title, folder, context, read, [folder])


def _class_names(names: Any, title: str) -> list[str]:
    if isinstance(names, dict):
        names = [names.get(str(label)) for label in range(len(names))]
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise SourceError(f"{title}: `names` must be a list, or map 0, 1, 2 and so on to names")
    return names


def _find_root(
    spec: YOLO, path: Path, stated: str, entry: str, context: SourceContext
) -> Path | None:
    """Ultralytics resolves `path` against a folder in its settings, so look in likely places."""
    if spec.root is not None:
        candidates = [context.locate(spec.root)]
    else:
        candidates = (
            [path.parent / stated, context.locate(stated), path.parent] if stated else [path.parent]
        )
    folders = (Path(os.path.normpath(folder)) for folder in candidates)
    return next((f for f in folders if context.roots.exists(_place(f, entry, context.roots))), None)


def _place(folder: Path, entry: str, roots: Roots) -> Path:
    """Roboflow writes ../train/images for a folder that is beside the YAML file."""
    place = Path(os.path.normpath(folder / entry))
    return place if roots.exists(place) else folder / entry.removeprefix("../")


def _list_images(place: Path, context: SourceContext, versions: Versions) -> Iterator[Path]:
    """The images under a folder, or those that a text file lists."""
    if not context.roots.is_folder(place):
        lines = os.fsdecode(read_annotation_file(place, context, versions)).splitlines()
        names = (line.strip().replace("\\", "/") for line in lines)
        yield from (place.parent / name for name in names if name)
        return
    tree = StorageTree(place, context.roots, versions)
    pending, seen = [""], set()
    while pending:
        if (identity := tree.identity(folder := pending.pop())) in seen:  # A symlink loop.
            continue
        seen.add(identity)
        listing = tree.listdir(folder)
        if outside := [name for name in listing.outside if not is_junk(name)]:
            raise context.roots.access_error(place / folder / min(outside))
        names = (name for name in sorted(listing.files) if is_image_name(name))
        yield from (place / folder / name for name in names if not is_junk(name))
        children = sorted(listing.folders, reverse=True)
        pending += [os.path.join(folder, name) for name in children if not is_junk(name)]


def _label_path(image: Path) -> Path:
    """The last folder named `images` becomes `labels`. With none, the file is beside the image."""
    return Path("/labels/".join(str(image).rsplit("/images/", 1))).with_suffix(".txt")


def _parse(content: bytes, num_classes: int, has_keypoints: bool) -> NDArray[np.float64]:
    """A row (label, left, top, right, bottom) for each line. A polygon gives its bounding box."""
    rows = []
    for number, line in enumerate(content.decode().splitlines(), 1):
        if not (values := list(map(float, line.split()))):
            continue
        label, *numbers = values[:5] if has_keypoints else values
        if len(numbers) < 4 or len(numbers) % 2:
            raise ValueError(f"line {number} is neither `class x y width height` nor a polygon")
        if not (label.is_integer() and 0 <= label < num_classes):
            raise ValueError(f"line {number} has class {label:g}, and `names` has {num_classes}")
        if max(numbers) > _MAX_FRACTION:
            raise ValueError(f"line {number} has {max(numbers):g}, not a fraction of the image")
        if len(numbers) == 4:
            x, y, width, height = numbers
            rows.append((label, x - width / 2, y - height / 2, x + width / 2, y + height / 2))
        else:
            xs, ys = numbers[::2], numbers[1::2]
            rows.append((label, min(xs), min(ys), max(xs), max(ys)))
    return np.array(rows, np.float64).reshape(-1, 5)
