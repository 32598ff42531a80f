"""YOLO: a YAML file that names the parts and the classes, and a text file for each image."""

import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.detection.index import (
    FRACTIONS,
    Annotations,
    Versions,
    first_existing,
    read_annotation_file,
)
from feedline_loader.sources.detection.per_image import parse_files
from feedline_loader.sources.detection.source import DetectionSource
from feedline_loader.sources.files.folder_tree import StorageTree
from feedline_loader.sources.files.names import is_image_name, is_junk
from feedline_loader.storage.object_store.urls import BucketPath, as_path, is_url
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import BOX_SOURCE_BY_SUFFIX, YOLO

_SETTINGS = ("path", "names", "nc", "download", "kpt_shape", "flip_idx", "roboflow", "channels")
_MAX_FRACTION = 2


def looks_like_yolo(path: Path, roots: Roots) -> bool:
    return BOX_SOURCE_BY_SUFFIX.get(path.suffix.lower()) is YOLO


def open_yolo(spec: YOLO, context: SourceContext) -> DetectionSource:
    import yaml  # Imported here so that a server starts sooner.

    path, roots = context.locate(spec.path), context.roots
    title = f"The YOLO file {str(path)!r}"
    own_version: Versions = {}
    try:
        # This loader makes only strings, so that a class named `no` or `007` keeps its name.
        config = yaml.load(read_annotation_file(path, context, own_version), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise SourceError(f"{title} is not valid YAML: {error}") from None
    if not isinstance(config, dict) or config.keys().isdisjoint(("names", "nc")):
        raise SourceError(f"{title} has no `names`. It must list the classes, and a `train` folder")
    config = {name: value for name, value in config.items() if value not in ("", "null", "~")}
    classes = _class_names(config, title)
    given = config.get(spec.part) or []
    entries = [given] if isinstance(given, str) else given
    if not entries or not all(isinstance(entry, str) for entry in entries):
        parts = [name for name, value in config.items() if value and name not in _SETTINGS]
        raise SourceError(f"{title} has no part {spec.part!r}. Pass one of {parts} as part")
    folders = _likely_roots(spec, path, str(config.get("path", "")), context)
    folder = next((each for each in folders if _place(each, entries[0], roots)), folders[0])
    places = []
    for entry in entries:
        if (place := _place(folder, entry, roots)) is None:
            roots.resolve(folder)  # Raises if the roots are the cause.
            raise SourceError(
                f"{title}: {entry!r} is not in {str(folder)!r}. Pass the folder it is in as root="
            )
        places.append(place)

    def read(context: SourceContext, versions: Versions) -> Annotations:
        versions |= own_version
        images = [
            image for place in places for image in _list_images(place, folder, context, versions)
        ]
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


def _class_names(config: dict[str, Any], title: str) -> list[str]:
    names = config.get("names")
    if names is None and re.fullmatch("[0-9]{1,5}", str(config.get("nc"))):
        names = list(map(str, range(int(config["nc"]))))
    if isinstance(names, dict):
        names = [names.get(str(label)) for label in range(len(names))]
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise SourceError(f"{title}: `names` must be a list, or map 0, 1, 2 and so on to names")
    return names


def _likely_roots(spec: YOLO, path: Path, stated: str, context: SourceContext) -> list[Path]:
    """Ultralytics resolves `path` against a folder in its settings, which is unknown here."""
    if spec.root is not None:
        return [context.locate(spec.root)]
    return [_join(path.parent, stated), *[context.locate(stated)] * bool(stated), path.parent]


def _join(folder: Path, name: str) -> Path:
    """Without `..`, so that an image's label file and name do not depend on how it was reached."""
    path = as_path(name) if is_url(name) else folder / name.replace("\\", "/")
    return (BucketPath if is_url(path) else Path)(os.path.normpath(path))


def _place(folder: Path, entry: str, roots: Roots) -> Path | None:
    """Roboflow writes ../train/images for a folder that is beside the YAML file."""
    return first_existing((_join(folder, e) for e in (entry, entry.removeprefix("../"))), roots)


def _list_images(
    place: Path, root: Path, context: SourceContext, versions: Versions
) -> Iterator[Path]:
    """The images under a folder, or those that a text file lists from its own folder or `root`."""
    if not context.roots.is_folder(place):
        lines = os.fsdecode(read_annotation_file(place, context, versions)).splitlines()
        names = list(filter(None, map(str.strip, lines)))
        is_beside = first_existing((_join(place.parent, n) for n in names[:10]), context.roots)
        yield from (_join(place.parent if is_beside else root, name) for name in names)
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
        files = filter(is_image_name, sorted(listing.files))
        yield from (place / folder / name for name in files if not is_junk(name))
        children = sorted(listing.folders, reverse=True)
        pending += [os.path.join(folder, name) for name in children if not is_junk(name)]


def _label_path(image: Path) -> Path:
    """The last folder named `images` becomes `labels`. With none, the file is beside the image."""
    return as_path("/labels/".join(str(image).rsplit("/images/", 1))).with_suffix(".txt")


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
