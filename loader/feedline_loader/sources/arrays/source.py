"""The source behind `Arrays`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline_loader.sources.arrays import names as array_names
from feedline_loader.sources.arrays.files import NUMPY, ArrayFile, StoredArray
from feedline_loader.sources.base import (
    Column,
    Rows,
    Source,
    SourceContext,
    TableColumn,
    short_digest,
)
from feedline_loader.sources.files.labels import (
    Labels,
    check_numeric,
    class_name_warnings,
    encode_class_names,
)
from feedline_loader.storage.roots import Roots
from feedline_protocol.arrays import ArrayInMemory
from feedline_protocol.errors import AccessError, LimitError, SourceError
from feedline_protocol.keyed import Ids
from feedline_protocol.sources import Arrays

_MAIN_COLUMNS = ("image", "label", "mask")
_CHANNEL_COUNTS = (1, 3, 4)
# The content digest hashes some rows. Checkpoints store it, so these numbers must never change.
_MAX_HASHED_ROWS = 64
_MAX_HASHED_BYTES = 16 << 20


class ArraySource(Source):
    """Its digests depend only on the values, not on the files that they are stored in."""

    def __init__(self, spec: Arrays, context: SourceContext) -> None:
        self._context = context
        self._files: dict[Path, ArrayFile] = {}
        self._arrays = self._find_arrays(spec)
        for column, array in self._arrays.items():
            _check_type(column, array)
        images = self._arrays["image"]
        self._is_planar = _is_planar(images, spec.channels_first)
        self.count = images.shape[0]
        for column, array in self._arrays.items():
            self._check_rows(column, array)
        self._labels, self.classes, self.num_classes = None, spec.classes, None
        if "label" in self._arrays:
            self._labels, self.classes = _parse_labels(self._arrays["label"], spec.classes)
            self.num_classes = self._labels.num_classes()
            self.is_multi_hot = self._labels.is_multi_hot
            self.labels_are_names = self._labels.are_names
            self.labels_are_sets = self._labels.are_sets
            if self.classes and not spec.classes:
                self.warnings = class_name_warnings(self.classes)
        else:
            self.warnings = array_names.unused_label_warnings(self._arrays)
        if self.classes:
            self.num_classes = len(self.classes)
        label_parts = self._labels.digest_parts() if self._labels else []
        self.listing_digest = short_digest(b"arrays %d" % self.count, *label_parts)
        self.content_digest = self._hash_rows()
        self.table_columns = {
            name: TableColumn(_type_name(array), str(array.crc))
            for name, array in self._arrays.items()
            if name not in _MAIN_COLUMNS
        }
        self.derived_columns = ["class_name"] if self._labels and self.classes else []
        self.layout = self._describe()

    def columns(self) -> list[str]:
        return [*self._arrays, *self.derived_columns]

    def require(self, column: str, *, optional: bool = False) -> bool:
        if column in self.columns() or optional:
            return column in self.columns()
        hint = f". Pass {column}= with an array, its name or its file"
        raise SourceError(
            f"Arrays has no column {column!r}. It has: {', '.join(self.columns())}"
            + hint * (column in ("label", "mask"))
        )

    def names(self, ids: Ids) -> list[bytes]:
        return [b"image#%d" % id for id in ids.tolist()]

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        rows = Rows({})
        for column in columns:
            self.require(column)
            rows.columns[column] = self._read_column(column, ids, rows.errors)
        return rows

    def is_current(self) -> bool:
        return all(file.shards.is_intact() for file in self._files.values())

    def close(self) -> None:
        for file in self._files.values():
            file.reader.close()

    def _read_column(self, column: str, ids: Ids, errors: dict[int, str]) -> Column:
        if self._labels and column == "label":
            return self._labels.take(ids)
        if self._labels and self.classes and column == "class_name":
            return [self._labels.names(label, self.classes) for label in self._labels.take(ids)]
        values = self._arrays[column].take(ids, errors)
        if column == "image" and self._is_planar:
            return np.ascontiguousarray(values.transpose(0, 2, 3, 1))
        if column == "mask" and values.ndim == 4:
            axis = 3 if values.shape[3] == 1 else 1
            return values.squeeze(axis) if values.shape[axis] == 1 else values
        return list(values.tolist()) if values.dtype.kind in "SU" else values

    def _find_arrays(self, spec: Arrays) -> dict[str, StoredArray]:
        """The array of each column. The other arrays of an .npz file keep their names."""
        main = self._open(self._context.locate(spec.path), self._context) if spec.path else None
        given = {"image": spec.image, "label": spec.label, "mask": spec.mask}
        found = {column: self._named(name, column, main) for column, name in given.items() if name}
        if main is None:
            return found
        images = found.get("image") or array_names.find_images(main.arrays, main.shards.title)
        found = {"image": images, **found}
        for column in ("label", "mask"):
            partner = array_names.find_partner(column, images.name, main.arrays)
            if column not in found and partner and partner not in found.values():
                found[column] = partner
        for name, array in main.arrays.items():
            is_column = array.shape[:1] == images.shape[:1] and array.dtype.kind in "biufSU"
            is_taken = array in found.values() or name in (*given, "class_name", "")
            if is_column and not is_taken and not array_names.belongs_to_a_part(name):
                found[name] = array
        return found

    def _named(self, name: str | ArrayInMemory, column: str, main: ArrayFile | None) -> StoredArray:
        context = self._context
        if isinstance(name, ArrayInMemory):
            array = self._open_attached(name).arrays[""]
            array.title = "in memory"
            return array
        if main and name in main.arrays:
            return main.arrays[name]
        if main and not NUMPY.file_name.search(name):
            raise SourceError(
                f"Arrays: {column}={name!r} is not in {main.shards.title}, which holds "
                f"{array_names.describe(main.arrays)}"
            )
        arrays = self._open(context.locate(name), context).arrays
        if len(arrays) != 1:
            raise SourceError(
                f"Arrays: {column}={name!r} holds {array_names.describe(arrays)}. Pass the file as "
                f"the path and an array's name as {column}="
            )
        return next(iter(arrays.values()))

    def _open_attached(self, array: ArrayInMemory) -> ArrayFile:
        folder = self._context.workers.options.private_folder
        if folder is None:
            raise AccessError(
                "Arrays in memory can be read only by a loader's private server. For any other "
                "server, save them with np.savez where it can read them, and pass Arrays(path)"
            )
        if not (path := folder / array.file_name).exists():
            raise SourceError(
                "The recipe was rebuilt from a dict, which does not hold the values of arrays in "
                "memory. Pickle the recipe instead, or save the arrays and pass Arrays(path)"
            )
        return self._open(path, replace(self._context, roots=Roots([folder]), cache_dir=folder))

    def _open(self, path: Path, context: SourceContext) -> ArrayFile:
        if path not in self._files:
            self._files[path] = ArrayFile(path, context)
        return self._files[path]

    def _check_rows(self, column: str, array: StoredArray) -> None:
        subject = f"Arrays: the {column} array {array.title}"
        if array.shape[:1] != (self.count,):
            raise SourceError(
                f"{subject} has the shape {array.shape}, but there are {self.count} images. Give "
                "a row for each image"
            )
        if array.row_bytes > (limit := self._context.limits.max_record_bytes):
            raise LimitError(
                f"{subject} has rows of {array.row_bytes:,} bytes, above the server's "
                f"--max-record-bytes of {limit:,}"
            )

    def _hash_rows(self) -> str:
        row_bytes = self._arrays["image"].row_bytes
        count = max(1, min(self.count, _MAX_HASHED_ROWS, _MAX_HASHED_BYTES // row_bytes))
        ids = np.arange(count) * self.count // count
        columns = [column for column in ("image", "mask") if column in self._arrays]
        rows = [np.asarray(values) for values in self.read(ids, columns).columns.values()]
        return short_digest(*(b"%r" % (r.shape,) + r.tobytes() for r in rows))

    def _describe(self) -> str:
        sentences = [
            f"The {column}s are the array {array.title}, {_type_name(array)} {array.shape}."
            for column, array in self._arrays.items()
            if column in _MAIN_COLUMNS
        ]
        if self.table_columns:
            sentences.append(f"Other columns: {', '.join(self.table_columns)}.")
        if self._is_planar:
            sentences.append("The images have their channels first.")
        if not self._arrays["image"].is_read_in_place:
            sentences.append("The images are held in memory: they cannot be read in place.")
        return " ".join(sentences)


def _type_name(array: StoredArray) -> str:
    return {"U": "str", "S": "object"}.get(array.dtype.kind, array.dtype.name)


def _check_type(column: str, array: StoredArray) -> None:
    if array.dtype.kind not in ("biuf" if column in ("image", "mask") else "biufSU"):
        reason = ", and pickles are never loaded" if array.dtype.hasobject else ""
        raise SourceError(
            f"Arrays: the {column} array {array.title} has the type {array.dtype}{reason}. Save it "
            "as numbers of one shape, or for class names with .astype(str)"
        )


def _is_planar(images: StoredArray, channels_first: bool | None) -> bool:
    """Whether the channels come first. Raises unless the shape is one of images."""
    shape = images.shape
    subject = f"Arrays: the image array {images.title} has the shape {shape}"
    if len(shape) not in (3, 4) or 0 in shape:
        raise SourceError(
            f"{subject}, but images are (count, height, width) or (count, height, width, channels)"
            ". Reshape flat rows first, as in x.reshape(-1, 28, 28) or x.reshape(-1, 3, 32, 32)"
        )
    if len(shape) == 3 or channels_first is not None:
        return len(shape) == 4 and bool(channels_first)
    if (is_planar := shape[1] in _CHANNEL_COUNTS) == (shape[3] in _CHANNEL_COUNTS):
        raise SourceError(
            f"{subject}, which does not show where the channels are. Pass channels_first=True or "
            "False"
        )
    return is_planar


def _parse_labels(
    array: StoredArray, classes: tuple[str, ...] | None
) -> tuple[Labels, tuple[str, ...] | None]:
    if len(array.shape) > 2 or 0 in array.shape:
        raise SourceError(
            f"Arrays: the label array {array.title} has the shape {array.shape}, but labels are "
            "(count,) or (count, k). Pass segmentation masks as mask="
        )
    values: NDArray[Any] = array.load()
    width = values.size // len(values)
    values = values.reshape(-1) if width == 1 else values  # Keras and MedMNIST store (count, 1).

    def locate(position: int) -> str:
        return f"Arrays, row {position // width} of the labels"

    if values.dtype.kind in "SU":
        distinct, codes = np.unique(values.reshape(-1), return_inverse=True)
        names = [
            n if isinstance(n, str) else n.decode(errors="surrogateescape")
            for n in distinct.tolist()
        ]
        numbers, classes = encode_class_names(names, codes, classes, locate)
        return Labels(numbers.reshape(values.shape), are_names=True), classes
    is_float = values.dtype.kind == "f"
    # Whole floats may be the targets of a regression, unless classes= says that they are classes.
    if is_float and classes and width == 1:
        is_float = not np.isin(values, np.arange(len(classes))).all()
    values = values.astype(np.float32 if is_float else np.int64, copy=False)
    return check_numeric(Labels(values), classes, locate), classes
