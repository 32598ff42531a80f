"""The boxes of all images, in the one form that every annotation format is read into."""

import contextlib
import os
import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.files.columns import StoredColumn, store_columns
from feedline_loader.sources.files.index import FileIndex, NameBuffer, build_index
from feedline_loader.sources.files.labels import Labels, encode_class_names
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.roots import Roots
from feedline_loader.storage.versions import FileVersion, version_before_reading
from feedline_protocol.errors import AccessError, SampleError, SourceError
from feedline_protocol.keyed import Ids
from feedline_protocol.sources import BaseSource

Versions = dict[bytes, FileVersion]

PROBLEM = "annotation_problem"
"""The column that says why an image's annotation file could not be read."""
FRACTIONS, UNKNOWN_SIZE = (1, 1), (0, 0)


@dataclass
class Annotations:
    layout: str
    paths: Sequence[str]
    image_ids: Sequence[int | str]
    sizes: Sequence[tuple[int, int]]
    """The (height, width) that each image's boxes refer to, `FRACTIONS` or `UNKNOWN_SIZE`."""
    image_of_box: Sequence[int] | Ids
    boxes: NDArray[np.float64]
    """(left, top, right, bottom) of each box."""
    labels: Sequence[int] | Ids
    classes: Sequence[str] | None
    """The name of each label. None if the data has only numbers."""
    per_box: dict[str, NDArray[Any]] = field(default_factory=dict)
    per_image: dict[str, list[Any]] = field(default_factory=dict)
    problems: dict[int, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    left_out_flag: str | None = None
    """Boxes that have this flag of `per_box` are left out."""

    def index(
        self, title: str, spec: BaseSource, keep_empty: bool, versions: Versions
    ) -> FileIndex:
        image_of_box = np.asarray(self.image_of_box, np.int64)
        labels, classes = self._choose_classes(title, spec)
        is_kept = labels >= 0
        if self.left_out_flag:
            is_kept &= ~self.per_box[self.left_out_flag]
        kept = np.flatnonzero(is_kept)
        kept = kept[np.argsort(image_of_box[kept], kind="stable")]
        counts = np.bincount(image_of_box[kept], minlength=len(self.paths))
        is_used = (counts > 0) | (keep_empty and not spec.keep_classes)
        is_used[list(self.problems)] = True  # So that they are reported as bad samples.
        if not (used := np.flatnonzero(is_used).tolist()):
            raise SourceError(f"{title} has no images{' with boxes' * bool(self.paths)}")
        if bad := [path for path in self.paths if not path or "\0" in path]:
            raise SourceError(f"{title}: {bad[0]!r} is not an image's path. Correct it")

        offsets = np.concatenate([[0], np.cumsum(counts[used])])
        no_flags = np.zeros(len(labels), bool)
        per_box = {"iscrowd": no_flags, "difficult": no_flags, **self.per_box}
        columns = {
            name: StoredColumn(values.dtype.name, values[kept], offsets)
            for name, values in (per_box | {"boxes": self.boxes.reshape(-1, 4)}).items()
        }
        per_image = {
            name: [values[image] for image in used]
            for name, values in {**self.per_image, "image_id": self.image_ids}.items()
        }
        per_image[PROBLEM] = [self.problems.get(image, "") for image in used]
        columns |= store_columns(per_image)
        columns["annotated_size"] = StoredColumn("int64", np.array(self.sizes, np.int64)[used])
        empty = np.count_nonzero(counts[used] == 0)
        return build_index(
            NameBuffer([self.paths[image] for image in used], encoding="utf-8"),
            None,
            Labels(labels[kept], offsets, are_names=self.classes is not None),
            classes,
            self.warnings,
            versions,
            columns=columns,
            layout=f"{self.layout} Boxes: {len(kept):,}. Images with none: {empty:,}.",
        )

    def _choose_classes(self, title: str, spec: BaseSource) -> tuple[Ids, tuple[str, ...] | None]:
        """Each box's label, or -1 if `keep_classes` leaves the box out, and the classes."""
        labels = np.asarray(self.labels, np.int64)
        classes = spec.classes or (None if self.classes is None else tuple(self.classes))
        if spec.classes and self.classes is not None:
            labels, _ = encode_class_names(self.classes, labels, spec.classes, lambda _: title)
        if labels.min(initial=0) < 0 or (classes and labels.max(initial=0) >= len(classes)):
            raise SourceError(
                f"{title}: the labels run from {labels.min()} to {labels.max()}, but must start at "
                "0 or more, and each needs a name if there are classes"
            )
        if not spec.keep_classes:
            return labels, classes
        names = classes or tuple(map(str, range(labels.max(initial=0) + 1)))
        renumbered, chosen = np.full(len(names), -1), list[str]()
        for wanted in spec.keep_classes:
            if wanted not in (names if isinstance(wanted, str) else range(len(names))):
                raise SourceError(
                    f"{title} has no class {wanted!r}. Its classes are {reprlib.repr(names)}"
                )
            label = names.index(wanted) if isinstance(wanted, str) else wanted
            renumbered[label] = len(chosen)
            chosen.append(names[label])
        return renumbered[labels], tuple(chosen)


def to_corners(boxes: NDArray[np.float64], box_format: str) -> NDArray[np.float64]:
    """Boxes as (left, top, right, bottom), from "xyxy", "xywh" or "cxcywh"."""
    if box_format == "xyxy":
        return boxes
    sides = boxes[:, 2:]
    start = boxes[:, :2] - sides / 2 if box_format == "cxcywh" else boxes[:, :2]
    return np.concatenate([start, start + sides], axis=1)


def first_existing(guesses: Iterable[Path], roots: Roots) -> Path | None:
    """A guess that leads outside the roots is passed over, as if nothing were there."""
    for path in guesses:
        with contextlib.suppress(AccessError):
            if roots.exists(path):
                return path
    return None


def read_annotation_file(path: Path, context: SourceContext, versions: Versions) -> bytes:
    """Raises SampleError if the file is too large, and OSError if it cannot be read."""
    versions[os.fsencode(path)] = version = version_before_reading(context.roots, path)
    content: bytes | int = version.size
    if is_url(path):
        # A gzip-encoded object has more content than its listed size.
        content = context.roots.read_object(path, context.limits.max_record_bytes)
    elif version.size <= context.limits.max_record_bytes:
        content = context.roots.read_head(path, version.size)
    if isinstance(content, int):
        raise SampleError(f"{str(path)!r} is larger than the server's --max-record-bytes")
    return content.removeprefix(b"\xef\xbb\xbf")
