"""Pascal VOC: an XML file for each image."""

import os
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.detection.index import (
    UNKNOWN_SIZE,
    Annotations,
    Versions,
    read_annotation_file,
)
from feedline_loader.sources.detection.per_image import parse_files
from feedline_loader.sources.detection.source import DetectionSource
from feedline_loader.sources.files.folder_tree import StorageTree
from feedline_loader.sources.files.labels import class_name_warnings
from feedline_loader.sources.files.names import is_image_name, is_junk
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import VOC, VOC_FOLDERS

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _Object(NamedTuple):
    name: str
    corners: list[float]
    is_difficult: bool


class _File(NamedTuple):
    size: tuple[int, int]
    objects: list[_Object]
    image_name: str = ""


def looks_like_voc(folder: Path, roots: Roots) -> bool:
    return all(roots.is_folder(folder / name) for name in VOC_FOLDERS)


def open_voc(spec: VOC, context: SourceContext) -> DetectionSource:
    root = _find_year(context.locate(spec.root), context.roots)
    title = f"The VOC folder {str(root)!r}"
    xml_folder, images = (
        next(filter(context.roots.is_folder, (root / name for name in names)), root)
        for names in (("Annotations", "annotations"), ("JPEGImages", "images"))
    )

    def read(context: SourceContext, versions: Versions) -> Annotations:
        def stems(folder: Path) -> list[tuple[str, str]]:
            names = sorted(StorageTree(folder, context.roots, versions).listdir("").files)
            return [(os.path.splitext(name)[0], name) for name in names if not is_junk(name)]

        xml = {
            stem: xml_folder / name
            for stem, name in stems(xml_folder)
            if name[-4:].lower() == ".xml"
        }
        if not xml:
            raise SourceError(f"{title} has no XML files. Name the folder that holds Annotations")
        # All files are read, so that every image set numbers the classes alike.
        files = dict(zip(xml, parse_files([*xml.values()], _parse, context, versions), strict=True))
        ids = (
            list(xml)
            if spec.image_set is None
            else _read_set(root, spec.image_set, context, versions)
        )
        names: dict[str, list[str]] = {}
        for stem, name in stems(images):
            if is_image_name(name):
                names.setdefault(stem, []).append(name)
        if names.keys().isdisjoint(ids):
            raise SourceError(f"{title}: {str(images)!r} has no image with an XML file's name")
        annotations = _convert(ids, files, names, spec, title)
        others = [name for id in names.keys() - ids for name in names[id]]
        if others and spec.image_set is None:
            annotations.warnings.append(
                f"{title}: {len(others):,} image(s) have no XML file and are left out, such as "
                f"{min(others)!r}. An image without objects needs a file that lists none"
            )
        return annotations

    return DetectionSource(spec, title, images, context, read, [xml_folder, images])


def _find_year(root: Path, roots: Roots) -> Path:
    """torchvision's `root` is the folder above VOCdevkit."""
    if roots.is_folder(root / "Annotations"):
        return root
    found = [
        *roots.glob(root / "VOC*/Annotations"),
        *roots.glob(root / "VOCdevkit/VOC*/Annotations"),
    ]
    if len(found) > 1:
        years = " or ".join(repr(str(path.parent)) for path in found)
        raise SourceError(f"{str(root)!r} holds several data sets. Name {years}, or Mix them")
    return found[0].parent if found else root


def _read_set(root: Path, image_set: str, context: SourceContext, versions: Versions) -> list[str]:
    folder = root / "ImageSets/Main"
    try:
        lines = os.fsdecode(read_annotation_file(folder / f"{image_set}.txt", context, versions))
    except FileNotFoundError:
        sets = [path.stem for path in context.roots.glob(folder / "*.txt") if "_" not in path.stem]
        raise SourceError(
            f"There is no {image_set}.txt in {str(folder)!r}. Pass as image_set "
            f"{f'one of {sets}, or ' * bool(sets)}None for all images"
        ) from None
    ids = []
    for line in filter(None, map(str.strip, lines.splitlines())):
        # A class's list, such as cat_train.txt, follows each id with -1 if the class is absent.
        id, _, flag = line.rpartition(" ")
        if not id or flag not in ("-1", "0", "1"):
            ids.append(line)
        elif flag != "-1":
            ids.append(id.strip())
    return ids


def _parse(content: bytes) -> _File:
    try:
        top = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(error) from None
    if top.tag != "annotation":
        raise ValueError(f"it holds <{top.tag}>, not <annotation>")

    def text(element: ElementTree.Element, path: str, default: str = "") -> str:
        if not (value := element.findtext(path, "").strip() or default):
            raise ValueError(f"an object has no <{path}>")
        return value

    objects = [
        _Object(
            text(each, "name"),
            [float(text(each, f"bndbox/{corner}")) for corner in _CORNERS],
            text(each, "difficult", "0").lower() in ("1", "true"),
        )
        for each in top.iterfind("object")
    ]
    height, width = (int(float(text(top, f"size/{side}", "0"))) for side in ("height", "width"))
    return _File((height, width), objects, top.findtext("filename", "").strip())


def _convert(
    ids: list[str],
    files: dict[str, _File | str | None],
    image_names: dict[str, list[str]],
    spec: VOC,
    title: str,
) -> Annotations:
    parsed = {id: file for id, file in files.items() if isinstance(file, _File)}
    classes = sorted({each.name for file in parsed.values() for each in file.objects})
    labels = {name: label for label, name in enumerate(classes)}
    used = [parsed.get(id, _File(UNKNOWN_SIZE, [])) for id in ids]
    objects = [each for file in used for each in file.objects]
    boxes = np.array([each.corners for each in objects], np.float64).reshape(-1, 4)
    paths, problems = [], {}
    for row, (id, file) in enumerate(zip(ids, used, strict=True)):
        # <filename> is often out of date, so it only chooses among images with the same stem.
        names = image_names.get(id, [f"{id}.jpg"])
        paths.append(file.image_name if file.image_name in names else names[0])
        if id not in parsed:
            problems[row] = str(files.get(id) or f"its annotation file '{id}.xml' does not exist")
        elif len(names) > 1 and file.image_name not in names:
            problems[row] = f"'{id}.xml' may be for any of {names}; name one in its <filename>"
    warnings = class_name_warnings(classes) if not spec.classes else []
    if spec.one_based:
        if (boxes[:, :2] == 0).any():
            warnings.append(
                f"{title}: some boxes start at 0, but VOC counts pixels from 1, so all boxes are "
                "extended one pixel left and up. If yours count from 0, pass one_based=False"
            )
        boxes[:, :2] -= boxes[:, :2] >= 1
    return Annotations(
        layout=f"Pascal VOC, with pixels counted from {int(spec.one_based)}.",
        paths=paths,
        image_ids=ids,
        sizes=[file.size for file in used],
        image_of_box=np.repeat(np.arange(len(ids)), [len(file.objects) for file in used]),
        boxes=boxes,
        labels=[labels[each.name] for each in objects],
        classes=classes,
        per_box={"difficult": np.array([each.is_difficult for each in objects], bool)},
        problems=problems,
        warnings=warnings,
        left_out_flag=None if spec.keep_difficult else "difficult",
    )
