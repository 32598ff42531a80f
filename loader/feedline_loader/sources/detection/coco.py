"""COCO's JSON for object detection."""

import re
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.detection.index import (
    Annotations,
    Versions,
    first_existing,
    read_annotation_file,
    to_corners,
)
from feedline_loader.sources.detection.source import DetectionSource
from feedline_loader.sources.file_kinds import COCO_START
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import SourceError
from feedline_protocol.sources import BOX_SOURCE_BY_SUFFIX, COCO

_HEAD_BYTES = 1 << 16


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str | None = None
    height: float | None = None
    width: float | None = None

    def path(self) -> str:
        """LVIS has only a URL, which ends in the folder and the file."""
        return self.file_name.replace("\\", "/") or "/".join((self.coco_url or "").split("/")[-2:])


class _Object(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool | None = 0
    area: float | None = None


class _Category(msgspec.Struct):
    id: int
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object] = []


def looks_like_coco(path: Path, roots: Roots) -> bool:
    if BOX_SOURCE_BY_SUFFIX.get(path.suffix.lower()) is not COCO:
        return False
    head = roots.read_head(path, _HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
    return bool(re.match(COCO_START, head, re.DOTALL))


def open_coco(spec: COCO, context: SourceContext) -> DetectionSource:
    path = context.locate(spec.annotations)
    title = f"The COCO file {str(path)!r}"
    folder = (
        _find_images(path, context.roots) if spec.images is None else context.locate(spec.images)
    )

    def read(context: SourceContext, versions: Versions) -> Annotations:
        content = read_annotation_file(path, context, versions)
        try:
            # Not strict, because some tools write numbers as text.
            found = msgspec.json.decode(content, type=_File, strict=False)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise SourceError(
                f"{title} is not in COCO's format for detection: {error}. It needs images, "
                "categories, and annotations with image_id, category_id and bbox"
            ) from None
        annotations = _convert(found, title)
        annotations.layout = f"COCO JSON, with the images in {str(folder)!r}."
        annotations.left_out_flag = None if spec.keep_crowd else "iscrowd"
        return annotations

    return DetectionSource(spec, title, folder, context, read)


def _find_images(path: Path, roots: Roots) -> Path:
    """For annotations/instances_val2017.json, val2017 if it exists. Else the file's own folder."""
    part, top = path.stem.rpartition("_")[2], path.parent.parent
    in_own_folder = path.parent.name.lower() == "annotations"
    candidates = [top / part, top / "images" / part, top / "images"] if in_own_folder else []
    return first_existing(candidates, roots) or path.parent


def _convert(found: _File, title: str) -> Annotations:
    rows = {str(image.id): row for row, image in enumerate(found.images)}
    categories = sorted(found.categories, key=lambda category: category.id)
    labels = {category.id: label for label, category in enumerate(categories)}
    for kind, ids in (
        ("images", [str(i.id) for i in found.images]),
        ("categories", [c.id for c in categories]),
    ):
        if len(set(ids)) < len(ids):
            repeated = Counter(ids).most_common(1)[0][0]
            raise SourceError(f"{title}: several {kind} have the id {repeated}. Renumber them")
    objects = [each for each in found.annotations if str(each.image_id) in rows]
    if unknown := {each.category_id for each in objects} - labels.keys():
        raise SourceError(f"{title}: the category_id {min(unknown)} is not in categories. Add it")
    # Roboflow repeats a class's name in a supercategory.
    uses = Counter(category.name for category in categories)
    boxes = np.array([each.bbox for each in objects], np.float64).reshape(-1, 4)
    areas = np.array([each.area for each in objects], np.float64)
    orphans = len(found.annotations) - len(objects)
    return Annotations(
        layout="",
        paths=[image.path() for image in found.images],
        image_ids=[image.id for image in found.images],
        sizes=[(int(image.height or 0), int(image.width or 0)) for image in found.images],
        image_of_box=[rows[str(each.image_id)] for each in objects],
        boxes=to_corners(boxes, "xywh"),
        labels=[labels[each.category_id] for each in objects],
        classes=[c.name if uses[c.name] == 1 else f"{c.name} ({c.id})" for c in categories],
        per_box={
            "iscrowd": np.array([bool(each.iscrowd) for each in objects], bool),
            "category_id": np.array([each.category_id for each in objects], np.int64),
            "area": np.where(np.isnan(areas), boxes[:, 2] * boxes[:, 3], areas).astype(np.float32),
        },
        warnings=[
            f"{title}: {orphans:,} annotations are left out, as their image_id is not in images"
        ]
        * bool(orphans),
    )
