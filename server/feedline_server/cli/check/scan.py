"""Reading and decoding every sample of a data set for `feedline check`."""

import hashlib
from array import array
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_loader.images.conversion import Conversion
from feedline_loader.images.inspection import ImageInfo, inspect_image
from feedline_loader.images.masks import MaskValues
from feedline_loader.images.pairs import check_sizes
from feedline_loader.images.pillow import decode_mask
from feedline_loader.limits import DataLimits
from feedline_loader.row_errors import BadRows
from feedline_loader.sources.base import Rows, Source
from feedline_protocol.errors import SampleError, SourceError
from feedline_protocol.keyed import Ids
from feedline_protocol.ops import Decode, Mask, RawPixels, SameGeometry
from feedline_protocol.recipe import Recipe
from feedline_server.cli.check.boxes import find_bad_boxes, find_box_ops
from feedline_server.cli.check.labels import LabelCounter
from feedline_server.cli.check.report import Duplicates, Report, RotatedImage, Sizes
from feedline_server.cli.common.dataset import Dataset, SampleProblem
from feedline_server.cli.common.terminal import pluralize

_MAX_PIXELS = DataLimits().max_pixels
_DIGEST_BYTES = 16


@dataclass
class _Sample:
    images: list[ImageInfo]
    digest: bytes
    label: Any
    bad_boxes: list[str]


class _SampleChecker:
    """Reads and decodes the recipe's image, mask and label columns, or the default columns."""

    def __init__(self, source: Source, recipe: Recipe | None) -> None:
        self._source = source
        self.image_ops: dict[str, Decode | RawPixels] = {}
        self.masks: dict[str, MaskValues] = {}
        self.boxes = find_box_ops(source, recipe)
        self._pairs = _find_pairs(recipe) if recipe else []
        label_column = "label"
        if recipe is None and source.require("image", optional=True):
            self.image_ops["image"] = Decode()
        if recipe is None and source.require("mask", optional=True):
            self.masks["mask"] = MaskValues(Mask())
        for field in recipe.fields if recipe else ():
            for op in field.ops:
                if isinstance(op, Mask) and not op.raw:
                    self.masks[field.column or field.name] = MaskValues(op)
            column = field.source_column()
            if column is None or not source.require(column, optional=field.optional):
                continue
            if field.ops and isinstance(field.ops[0], Decode | RawPixels):
                self.image_ops.setdefault(column, field.ops[0])
            elif field.name == "label":
                label_column = column
        self.label_column = label_column if source.require(label_column, optional=True) else None
        shape_columns = [column for op in self.image_ops.values() for column in op.extra_columns()]
        box_columns = [column for op in self.boxes for column in op.extra_columns()]
        wanted = [*self.image_ops, *shape_columns, *box_columns, *self.masks, self.label_column]
        # Ask for at least one column, even an absent one, so that every record is parsed.
        self._columns = list(dict.fromkeys(filter(None, wanted))) or ["image"]

    def check(self, ids: Ids) -> list[_Sample | str]:
        """For each id, the decoded sample, or a string that says why the sample is bad."""
        rows = self._source.read(ids, self._columns)
        return [rows.errors.get(row) or self._try_decode(rows, row) for row in range(len(ids))]

    def _try_decode(self, rows: Rows, row: int) -> _Sample | str:
        try:
            return self._decode({name: cells[row] for name, cells in rows.columns.items()})
        except SampleError as error:
            return str(error)
        except BadRows as failure:
            return failure.reasons[0]

    def labels_differ(self, ids: Ids) -> bool:
        if self.label_column is None:
            return False
        first, *others = self._source.read(ids, [self.label_column]).columns[self.label_column]
        return not all(np.array_equal(first, other) for other in others)

    def _decode(self, values: dict[str, Any]) -> _Sample:
        images, digest = [], b""
        for column, op in self.image_ops.items():
            value = values[column]
            if isinstance(op, Decode) and isinstance(value, bytes | memoryview):
                images.append(inspect_image(bytes(value), _MAX_PIXELS, Conversion.of(op)))
            else:
                # Imported here because it loads DALI, which only raw pixels need.
                from feedline_loader.batch.pixels import load_images

                row: dict[str, Any] = {name: [cell] for name, cell in values.items()}
                size = load_images(op, column, row, _MAX_PIXELS).sizes[0]
                images.append(ImageInfo("raw pixels", *size.tolist()))
            digest = digest or hashlib.sha256(value).digest()[:_DIGEST_BYTES]
        for column, mask_values in self.masks.items():
            if isinstance(values[column], bytes | memoryview):
                mask = decode_mask(values[column], _MAX_PIXELS)
                mask_values.add(mask)
                size = mask.shape
                # Accept both orientations: a mask may be drawn before or after EXIF rotation.
                if images and sorted(size) != sorted((images[0].height, images[0].width)):
                    raise SampleError(f"its mask is {size[1]}x{size[0]}, not the image's size")
        sizes: dict[str | None, tuple[int, int]] = {
            column: _decoded_size(image, op)
            for (column, op), image in zip(self.image_ops.items(), images, strict=True)
        }
        for pair, own, followed in self._pairs:
            check_sizes(pair, np.array([sizes[own]]), np.array([sizes[followed]]))
        bad_boxes = [
            text
            for size in list(sizes.values())[:1]
            for each in self.boxes
            for text in find_bad_boxes(each, values, size)
        ]
        label = values[self.label_column] if self.label_column else None
        return _Sample(images, digest, label, bad_boxes)


def _find_pairs(recipe: Recipe) -> list[tuple[SameGeometry, str | None, str | None]]:
    """Each SameGeometry op, its field's column, and the column of the field that it follows."""
    columns = {field.name: field.source_column() for field in recipe.fields}
    return [
        (op, columns[field.name], columns[op.image])
        for field in recipe.fields
        for op in field.ops
        if isinstance(op, SameGeometry)
    ]


def _decoded_size(image: ImageInfo, op: Decode | RawPixels) -> tuple[int, int]:
    is_turned = isinstance(op, Decode) and op.exif and image.orientation > 4
    return (image.width, image.height) if is_turned else (image.height, image.width)


def scan_dataset(data: Dataset, recipe: Recipe | None) -> Report:
    checker = _SampleChecker(data.source, recipe)
    report = Report(data.selection.count, [], data.damaged_shards, warnings=list(data.warnings))
    report.layout = data.source.layout
    labels = LabelCounter(data.source)
    formats: Counter[str] = Counter()
    sizes: Counter[tuple[int, int]] = Counter()
    digests, digest_ids = bytearray(), array("q")
    for id, sample in data.map_samples("Checking", checker.check):
        if isinstance(sample, str):
            report.bad.append(SampleProblem(id, data.name(id), sample))
            continue
        labels.add(sample.label)
        report.bad_boxes += [SampleProblem(id, data.name(id), text) for text in sample.bad_boxes]
        if sample.digest:
            digests += sample.digest
            digest_ids.append(id)
        for image in sample.images:
            formats[image.format] += 1
            sizes[image.height, image.width] += 1
            if image.orientation != 1:
                report.rotated.append(RotatedImage(id, data.name(id), image.orientation))
            if image.warning:
                report.flawed.append(SampleProblem(id, data.name(id), image.warning))
            if image.loss:
                report.degraded.append(SampleProblem(id, data.name(id), image.loss))
    if report.degraded:
        first, count = report.degraded[0], pluralize(len(report.degraded), "image")
        report.warnings.append(f"Decoding loses most of {count}. {first.name!r}: {first.reason}")
    if report.bad_boxes:
        report.warnings.append(
            f"{len(report.bad_boxes):,} of the boxes are empty or outside their image. The loader "
            "clips them, and drops those with no area"
        )
    if checker.masks and recipe is None and len(report.bad) == report.samples:
        report.warnings.append("If the masks are target images, pass --preset paired")
    report.warnings += [text for values in checker.masks.values() for text in values.warnings()]
    report.formats = dict(formats.most_common())
    report.sizes = Sizes.of(sizes) if sizes else None
    report.duplicates = [
        Duplicates(group.tolist(), list(map(data.name, group)), checker.labels_differ(group))
        for group in _group_duplicates(digests, np.array(digest_ids))
    ]
    if checker.label_column:
        report.labels, label_warnings = labels.summarize()
        report.warnings += label_warnings
    if not checker.image_ops:
        report.warnings.append(_describe_absent_images(data.source))
    return report


def _describe_absent_images(source: Source) -> str:
    warning = "The samples were read, but no image was decoded"
    try:
        source.require("image")
    except SourceError as error:
        return f"{warning}. {str(error).rstrip('.')}. Give options as --set NAME=VALUE"
    return warning


def _group_duplicates(digests: bytearray, ids: Ids) -> list[Ids]:
    keys = np.frombuffer(digests, f"S{_DIGEST_BYTES}")
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[group] > 1)
    if not repeated.size:
        return []
    repeated = repeated[np.argsort(group[repeated], kind="stable")]
    groups = np.split(ids[repeated], np.flatnonzero(np.diff(group[repeated])) + 1)
    return sorted(groups, key=lambda duplicates: duplicates[0])
