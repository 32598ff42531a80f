"""TFRecord shards as a source whose columns are the records' features."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from feedline_loader.sources.base import Rows, Source, SourceContext
from feedline_loader.sources.tfrecord.example import feature_values
from feedline_loader.sources.tfrecord.index import Index
from feedline_loader.sources.tfrecord.reader import Reader
from feedline_loader.sources.tfrecord.shards import find_shards, naming_warnings
from feedline_loader.sources.tfrecord.side_file import classes_of, read_side_files
from feedline_loader.sources.tfrecord.survey import Survey
from feedline_protocol.errors import FeedlineError, LimitError, SourceError
from feedline_protocol.keyed import Ids
from feedline_protocol.sources import TFRecord

# ImageNet's or DeepLab's key, then TFDS's.
_USUAL_KEYS = {
    "image": ("image/encoded", "image"),
    "label": ("image/class/label", "label"),
    "mask": ("mask", "image/segmentation/class/encoded", "segmentation_mask", "segmentation_label"),
}
_MAX_KEYS_LISTED = 100
_MAX_DAMAGE_LISTED = 5


def open_tfrecord(spec: TFRecord, context: SourceContext) -> Source:
    return TFRecordSource(spec, context)


class TFRecordSource(Source):
    def __init__(self, spec: TFRecord, context: SourceContext) -> None:
        paths = (spec.path,) if isinstance(spec.path, str) else spec.path
        if not paths:
            raise SourceError("TFRecord was given no paths. Name a file, a folder or a glob")
        self._patterns = [context.locate(path) for path in paths]
        self._title = repr(paths[0]) + (f" and {len(paths) - 1} more" if paths[1:] else "")
        self._roots = context.roots
        self._index = index = Index(find_shards(self._patterns, context.roots), context)
        self._reader = Reader(index, context)
        self.count = len(index.lengths)
        self._side_files = read_side_files(index.shards, context.roots)
        self.classes, self.num_classes = classes_of(self._side_files, spec.classes)
        self.has_flags = any(side.has_flags for side in self._side_files.values())
        self.listing_digest = index.listing_digest()
        self.content_digest = index.content_digest()
        self.damage = self._damage(context.keep_damaged)
        self.warnings = list(self.damage)
        if len(paths) == 1 and context.roots.is_folder(self._patterns[0]):
            self.warnings += naming_warnings(index.shards)
        self._check_sizes(context.limits.max_record_bytes)
        self._survey = Survey(index, self._reader, context)
        self._named_keys = {"image": spec.image_key, "label": spec.label_key}

    def require(self, column: str, *, optional: bool = False) -> bool:
        candidates = self._candidates(column)
        if self._survey.first_of(candidates) is not None:
            return True
        # A key that the user named is never optional: its absence is a typing error.
        if optional and not self._named_keys.get(column):
            return False
        raise SourceError(self._missing(column, candidates))

    def names(self, ids: Ids) -> list[bytes]:
        return [
            b"%s#%d" % (os.fsencode(self._index.shards[shard].name), record)
            for shard, record in zip(*self._reader.locate(ids), strict=True)
        ]

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        keys = tuple(map(self._key, columns))
        rows: list[Sequence[Any]] = []
        errors = {}
        for row, payload in enumerate(self._reader.payloads(ids)):
            if isinstance(payload, str):
                errors[row] = payload
            else:
                try:
                    rows.append(feature_values(payload, keys))
                    continue
                except DecodeError:
                    errors[row] = "the record is not a tf.train.Example or SequenceExample"
            rows.append([None] * len(keys))
        return Rows({name: [row[at] for row in rows] for at, name in enumerate(columns)}, errors)

    def records(self, ids: Ids) -> Sequence[memoryview | str]:
        """Each record as it is stored, or why it cannot be read."""
        return list(self._reader.payloads(ids))

    def shard_paths(self) -> list[Path]:
        return [shard.path for shard in self._index.shards]

    def columns(self) -> list[str]:
        """The features, with the image's and the label's as `image` and `label`."""
        usual = {self._key(column): column for column in _USUAL_KEYS}
        return list(dict.fromkeys(usual.get(key, key) for key in self._survey.keys))

    def is_current(self) -> bool:
        try:
            shards = find_shards(self._patterns, self._roots)
            if read_side_files(shards, self._roots) != self._side_files:
                return False
        except FeedlineError:
            return False
        copies = self._index.unpacked.values()
        return shards == self._index.shards and all(copy.exists() for copy in copies)

    def close(self) -> None:
        self._reader.close()

    def _candidates(self, column: str) -> tuple[str, ...]:
        named = self._named_keys.get(column)
        return (named,) if named else _USUAL_KEYS.get(column, (column,))

    def _key(self, column: str) -> str:
        candidates = self._candidates(column)
        return (len(candidates) > 1 and self._survey.first_of(candidates)) or candidates[0]

    def _damage(self, keep: bool) -> list[str]:
        damage = list(self._index.damage())
        if damage and not (keep and self.count):
            more = len(damage) - _MAX_DAMAGE_LISTED
            rest = [f"{more} more shards are damaged"] if more > 0 else []
            raise SourceError("\n".join(damage[:_MAX_DAMAGE_LISTED] + rest))
        return damage

    def _check_sizes(self, limit: int) -> None:
        if not self.count:
            raise SourceError(f"There are no records in {self._title}: every shard is empty")
        largest = self._index.lengths.argmax()
        if (size := int(self._index.lengths[largest])) > limit:
            name = os.fsdecode(self.names(np.array([largest]))[0])
            raise LimitError(
                f"The record {name!r} takes {size:,} bytes, but the server's "
                f"--max-record-bytes is {limit:,}. Raise the limit to read it"
            )

    def _missing(self, column: str, candidates: tuple[str, ...]) -> str:
        keys, searched = self._survey.keys, self._survey.searched
        where = self._title
        if searched < self.count:
            where = f"{searched:,} records drawn from the {self.count:,} of {where}"
        missing = f"There is no feature {' or '.join(map(repr, candidates))} in {where}"
        if not keys:
            return f"{missing}, nor any other: the records are not readable tf.train.Examples"
        listed = ", ".join(map(repr, keys[:_MAX_KEYS_LISTED]))
        if len(keys) > _MAX_KEYS_LISTED:
            listed += f" and {len(keys) - _MAX_KEYS_LISTED} more"
        cure = f" with TFRecord(..., {column}_key=...)" if column in _USUAL_KEYS else ""
        return f"{missing}. The keys there are {listed}. Name one of them{cure}"
