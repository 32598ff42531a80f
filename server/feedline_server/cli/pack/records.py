"""Encoding a data set's samples as tf.train.Example records with ImageNet's feature names."""

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from feedline_loader.images.arrays import encode_losslessly
from feedline_loader.images.conversion import Conversion
from feedline_loader.images.errors import detect_format
from feedline_loader.images.inspection import read_image_info
from feedline_loader.limits import DataLimits
from feedline_loader.sources.tfrecord.example import FeatureValue, encode_example
from feedline_loader.sources.tfrecord.framing import frame_record
from feedline_protocol.errors import SampleError
from feedline_protocol.keyed import Ids
from feedline_server.cli.common.dataset import Dataset, SampleProblem
from feedline_server.cli.pack.boxes import BOX_COLUMNS, box_features

_FEATURE_KEYS = {
    "image": "image/encoded",
    "label": "image/class/label",
    "class_name": "image/class/text",
    "mask": "image/segmentation/class/encoded",
}


class RecordEncoder:
    """Turns every column of a sample into a feature. Many threads may call it at once."""

    def __init__(self, data: Dataset) -> None:
        self._source = data.source
        self._columns = data.columns()
        if "class_name" in self._source.derived_columns:
            self._columns.append("class_name")
        self._text: set[str] = set()
        self._changes: dict[str, str] = {}

    def text_columns(self) -> tuple[str, ...]:
        """The columns that held text, which a record stores as bytes."""
        return tuple(sorted(self._text - _FEATURE_KEYS.keys()))

    def warnings(self) -> list[str]:
        """What has changed in the columns that a record cannot hold as they are."""
        return [f"The column {name!r} {change}" for name, change in sorted(self._changes.items())]

    def encode(self, ids: Ids) -> list[bytes | str]:
        """For each sample, its framed record, or a string that says why the sample is bad."""
        if (stored := self._source.records(ids)) is not None:
            return [item if isinstance(item, str) else frame_record(bytes(item)) for item in stored]
        rows = self._source.read(ids, self._columns)
        records: list[bytes | str] = []
        for row, name in enumerate(self._source.names(ids)):
            values = {column: rows.columns[column][row] for column in self._columns}
            try:
                records.append(rows.errors.get(row) or frame_record(self._example(name, values)))
            except SampleError as error:
                records.append(str(error))
        return records

    def _example(self, name: bytes, values: dict[str, Any]) -> bytes:
        features: dict[str, FeatureValue] = {}
        if isinstance(image := values.get("image"), np.ndarray) and image.ndim in (2, 3):
            values = values | {"image": encode_losslessly(image)}
        has_boxes = values.keys() >= BOX_COLUMNS
        for column, value in values.items():
            if value is not None and not (has_boxes and column in ("boxes", "annotated_size")):
                key = _FEATURE_KEYS.get(column, column)
                features[key] = self._feature(column, value)
                if isinstance(value, np.ndarray) and value.ndim > 1:
                    features[f"{key}/shape"] = value.shape
        if "image" in values:
            features |= _image_features(name, values, has_boxes)
        return encode_example(features)

    def _feature(self, column: str, value: Any) -> FeatureValue:
        if isinstance(value, str | bytes | memoryview):
            return self._bytes(column, value)
        if isinstance(value, list) and all(isinstance(v, str | bytes | memoryview) for v in value):
            return [self._bytes(column, item) for item in value]
        if isinstance(value, np.ndarray | np.generic):
            return self._numbers(column, np.ravel(value))
        self._changes[column] = "holds nested or mixed values, which are stored as JSON text"
        return self._bytes(column, msgspec.json.encode(value, enc_hook=_to_builtins).decode())

    def _bytes(self, column: str, value: str | bytes | memoryview) -> bytes:
        if not isinstance(value, str):
            return bytes(value)
        self._text.add(column)
        return value.encode(errors="surrogateescape")

    def _numbers(self, column: str, values: Any) -> FeatureValue:
        with np.errstate(over="ignore"):
            stored = values.astype(np.float32 if values.dtype.kind == "f" else np.int64)
        if values.dtype.kind != "f" and stored.tolist() != values.tolist():
            raise SampleError(f"its {column!r} does not fit in the int64 of a record")
        if not np.array_equal(stored, values, equal_nan=True):
            self._changes[column] = "is rounded to float32, the only float type of a record"
        return np.asarray(stored)


def _to_builtins(value: Any) -> Any:
    return value.tolist()


def _image_features(
    name: bytes, values: dict[str, Any], has_boxes: bool
) -> dict[str, FeatureValue]:
    if not isinstance(image := values["image"], bytes | memoryview):
        raise SampleError("it has no image file")
    data = bytes(image)
    # Which bands of a TIFF are colours is for the recipe that reads the shards to say.
    conversion = Conversion(bands=(0,) if detect_format(data) == "TIFF" else None)
    header, _ = read_image_info(data, DataLimits().max_pixels, conversion)
    return {
        "image/filename": name,
        "image/format": header.format.upper().encode(),
        "image/height": [header.height],
        "image/width": [header.width],
        **(box_features(values, header.height, header.width) if has_boxes else {}),
    }


def write_records(
    data: Dataset,
    encoder: RecordEncoder,
    write: Callable[[bytes], None],
    shuffle_seed: int | None,
    skip_bad: bool,
) -> list[SampleProblem]:
    """Pass each sample's record to `write`. Returns the bad samples that were skipped."""
    skipped = []
    for id, record in data.map_samples("Packing", encoder.encode, shuffle_seed):
        if isinstance(record, bytes):
            write(record)
        elif skip_bad:
            skipped.append(SampleProblem(id, data.name(id), record))
        else:
            raise SampleError(
                f"Sample {id}, {data.name(id)!r}, is bad: {record}. Nothing was written. "
                "`feedline check` lists all bad samples, and --skip-bad leaves them out."
            )
    if len(skipped) == data.selection.count:
        raise SampleError(f"Every sample is bad, so nothing was written. The first: {skipped[0]}.")
    return skipped
