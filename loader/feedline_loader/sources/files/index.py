"""The names and labels of a data set of files, stored in a few flat arrays."""

import hashlib
import sys
from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from feedline_loader.sources.base import SourceContext, TableColumn, short_digest
from feedline_loader.sources.files.columns import StoredColumn
from feedline_loader.sources.files.labels import Labels
from feedline_loader.storage.index_cache import Arrays
from feedline_loader.storage.object_store.urls import ABSOLUTE_PREFIXES
from feedline_loader.storage.versions import FileVersion, are_unchanged
from feedline_protocol.keyed import Ids

try:
    from feedline_loader.storage._read import take_names
except ImportError:
    HAS_EXTENSION = False
else:
    HAS_EXTENSION = True

INDEX_VERSION = 10
"""Part of every cache key. Increase it when the layout or the parsing of the data changes."""

_COLUMN_PARTS = ("values", "offsets", "missing")
_LOCALE_ENCODING = sys.getfilesystemencoding()

ChooseEncoding = Callable[[Sequence[str]], str]


class NameBuffer:
    """Collects names in chunks, so that millions of them never exist as Python objects at once."""

    def __init__(
        self, names: Sequence[str] = (), encoding: str | ChooseEncoding = _LOCALE_ENCODING
    ) -> None:
        """The locale's encoding suits names from the file system."""
        self.count = 0
        self._encoding = encoding
        self._chunks: list[bytes] = []
        self._absolute_bounds: list[bytes] = []
        """The smallest and largest absolute name of each chunk, to find their common folder."""
        self.extend(names)

    def extend(self, names: Sequence[str]) -> None:
        if not names:
            return
        text = "\0" + "\0".join(names)
        encoding = self._encoding if isinstance(self._encoding, str) else self._encoding(names)
        chunk = text.encode(encoding, "surrogateescape")
        if any(b"\0" + prefix in chunk for prefix in ABSOLUTE_PREFIXES):
            absolute = [name for name in chunk.split(b"\0") if name.startswith(ABSOLUTE_PREFIXES)]
            self._absolute_bounds += min(absolute), max(absolute)
        self._chunks.append(chunk)
        self.count += len(names)

    def digest(self) -> bytes:
        """A hash of the names, each with a NUL before it.

        The common folder of absolute names is left out, so moving the data keeps the hash.
        """
        folder = min(self._absolute_bounds, default=b"")
        last = max(self._absolute_bounds, default=b"")
        while folder and not (folder.endswith(b"/") and last.startswith(folder)):
            folder = folder[:-1]
        digest = hashlib.sha256()
        for chunk in self._chunks:
            digest.update(chunk.replace(b"\0" + folder, b"\0") if folder else chunk)
        return digest.digest()

    def drain(self) -> tuple[NDArray[np.uint8], Ids]:
        """Move the names into one blob, and return it with their offsets.

        Each offset points at the NUL before a name. One extra offset gives the blob's length.
        """
        blob = np.empty(sum(map(len, self._chunks)), np.uint8)
        offsets = np.full(self.count + 1, len(blob), np.int64)
        end, row = len(blob), self.count
        while self._chunks:
            chunk = np.frombuffer(self._chunks.pop(), np.uint8)
            starts = np.flatnonzero(chunk == 0)
            end, row = end - len(chunk), row - len(starts)
            blob[end : end + len(chunk)] = chunk
            offsets[row : row + len(starts)] = starts + end
        return blob, offsets


class Metadata(msgspec.Struct, frozen=True):
    listing_digest: str
    classes: tuple[str, ...] | None
    num_classes: int | None
    is_multi_hot: bool
    labels_are_names: bool
    warnings: tuple[str, ...]
    versions: dict[bytes, FileVersion]
    """The version of each list file or folder that the index was built from."""
    table_columns: dict[str, TableColumn]
    layout: str
    aliases: dict[str, int | None]
    """The headings of the paths (None) and labels (the position in a label, or -1 for all of
    it). They can be read, but `columns()` leaves them out."""
    labels_are_sets: bool
    label_warning: str


class FileIndex:
    """Looks up samples' names, mask names and labels in the arrays that `build_index` makes."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.metadata = msgspec.msgpack.decode(arrays["summary"].data, type=Metadata)
        self.count = len(arrays["offsets"]) - 1
        self.has_masks = "masks" in arrays
        labels, offsets = arrays.get("labels"), arrays.get("label_offsets")
        self.labels = (
            None if labels is None else Labels(labels, offsets, self.metadata.is_multi_hot)
        )
        self.columns = {
            name: StoredColumn(
                column.dtype,
                arrays[f"values {name}"],
                arrays.get(f"offsets {name}"),
                arrays.get(f"missing {name}"),
            )
            for name, column in self.metadata.table_columns.items()
        }

    def names(self, ids: Ids) -> list[bytes]:
        return self._take("names", "offsets", ids)

    def mask_names(self, ids: Ids) -> list[bytes]:
        return self._take("masks", "mask_offsets", ids) if self.has_masks else []

    def _take(self, blob_key: str, offsets_key: str, ids: Ids) -> list[bytes]:
        if HAS_EXTENSION:
            ids = np.ascontiguousarray(ids, np.int64)
            return take_names(self.arrays[blob_key], self.arrays[offsets_key], ids)
        blob, offsets = self.arrays[blob_key].data, self.arrays[offsets_key]
        spans = zip(offsets[ids].tolist(), offsets[ids + 1].tolist(), strict=True)
        return [blob[start + 1 : end].tobytes() for start, end in spans]


def build_index(
    names: NameBuffer,
    masks: NameBuffer | None,
    labels: Labels | None,
    classes: tuple[str, ...] | None,
    warnings: Sequence[str],
    versions: dict[bytes, FileVersion],
    *,
    columns: Mapping[str, StoredColumn] | None = None,
    layout: str = "",
    aliases: Mapping[str, int | None] | None = None,
    label_warning: str = "",
) -> FileIndex:
    # Checkpoints store the listing digest, so what is hashed must never change.
    hashed: list[bytes | memoryview] = [names.digest()]
    arrays: Arrays = {}
    arrays["names"], arrays["offsets"] = names.drain()
    num_classes, is_multi_hot = None, False
    if labels is not None:
        hashed += labels.digest_parts()
        num_classes, is_multi_hot = labels.num_classes(), labels.is_multi_hot
        arrays["labels"] = labels.values
        if labels.offsets is not None:
            arrays["label_offsets"] = labels.offsets
    if masks is not None:
        hashed.append(masks.digest())
        arrays["masks"], arrays["mask_offsets"] = masks.drain()
    if classes is not None:
        num_classes = len(classes)
    built_in = {"image", "mask", "path", "label", *["class_name"] * bool(classes and labels)}
    described = {}
    for name, column in (columns or {}).items():
        if name in built_in:
            name = f"table.{name}"
        column_hash = xxhash.xxh3_64()
        for part in _COLUMN_PARTS:
            if (array := getattr(column, part)) is not None:
                arrays[f"{part} {name}"] = array = np.ascontiguousarray(array)
                column_hash.update(f"{part} {array.dtype} {array.shape}".encode())
                column_hash.update(array.reshape(-1).view(np.uint8).data)
        warning = (
            f"The column {name!r} looks like numbers, but is read as text because of "
            f"{column.stray_text!r:.80}. Write plain numbers, or give its field the op Text()"
        )
        described[name] = TableColumn(
            column.dtype, column_hash.hexdigest(), warning if column.stray_text else ""
        )
    metadata = Metadata(
        listing_digest=short_digest(*hashed),
        classes=classes,
        num_classes=num_classes,
        is_multi_hot=is_multi_hot,
        labels_are_names=labels is not None and labels.are_names,
        warnings=tuple(warnings),
        versions=versions,
        table_columns=described,
        layout=layout,
        aliases={name: at for name, at in (aliases or {}).items() if name not in built_in},
        labels_are_sets=labels is not None and labels.are_sets,
        label_warning=label_warning,
    )
    arrays["summary"] = np.frombuffer(msgspec.msgpack.encode(metadata), np.uint8)
    return FileIndex(arrays)


def cached_index(context: SourceContext, key: str, build: Callable[[], FileIndex]) -> FileIndex:
    """The index stored under `key`, rebuilt if its list file or folders have changed."""

    def is_valid(stored: Arrays) -> bool:
        versions = FileIndex(stored).metadata.versions
        return context.keep_stale or are_unchanged(context.roots, versions)

    # The roots are in the key because they decide which symlinks may be followed.
    full_key = f"files {INDEX_VERSION} {_LOCALE_ENCODING} {context.roots.paths} {key}"
    return FileIndex(context.cached(full_key, lambda: build().arrays, is_valid))
