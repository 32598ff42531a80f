"""The report of `feedline check` and its text form. The struct fields are the `--json` keys."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from feedline_server.cli.common.dataset import SampleProblem
from feedline_server.cli.common.terminal import pluralize, print_line, print_table

_COMMON_SIZES_SHOWN = 3


class RotatedImage(msgspec.Struct):
    id: int
    name: str
    orientation: int


class Duplicates(msgspec.Struct):
    ids: list[int]
    names: list[str]
    labels_differ: bool


class MinMedianMax(msgspec.Struct):
    min: int
    median: int
    max: int

    @classmethod
    def of(cls, values: list[int], counts: list[int]) -> "MinMedianMax":
        order = np.argsort(values)
        middle = np.searchsorted(np.cumsum(np.array(counts)[order]), sum(counts) / 2)
        return cls(min(values), values[order[middle]], max(values))

    def __str__(self) -> str:
        return f"{self.min} to {self.max}, median {self.median}"


class SizeCount(msgspec.Struct):
    height: int
    width: int
    count: int


class Sizes(msgspec.Struct):
    height: MinMedianMax
    width: MinMedianMax
    commonest: list[SizeCount]

    @classmethod
    def of(cls, sizes: Counter[tuple[int, int]]) -> "Sizes":
        counts = list(sizes.values())
        height, width = (MinMedianMax.of([size[axis] for size in sizes], counts) for axis in (0, 1))
        common = [SizeCount(*size, count) for size, count in sizes.most_common(_COMMON_SIZES_SHOWN)]
        return cls(height, width, common)


class ClassCount(msgspec.Struct):
    label: int | None
    name: str | None
    count: int


class Labels(msgspec.Struct):
    kind: Literal["integer", "float", "flags", "text"]
    min: float | None
    max: float | None
    classes: list[ClassCount]


class Report(msgspec.Struct):
    samples: int
    bad: list[SampleProblem] = []
    damaged_shards: list[str] = []
    flawed: list[SampleProblem] = []
    """Images that decode although the decoder reports a defect."""
    formats: dict[str, int] = {}
    sizes: Sizes | None = None
    rotated: list[RotatedImage] = []
    labels: Labels | None = None
    duplicates: list[Duplicates] = []
    warnings: list[str] = []
    layout: str = ""
    degraded: list[SampleProblem] = []
    """Images that are mostly lost in the conversion to 8-bit RGB."""
    bad_boxes: list[SampleProblem] = []
    """Boxes that are empty or reach outside their image."""


def print_report(report: Report, limit: int) -> None:
    def print_list(title: str, headings: list[str], rows: Sequence[Sequence[object]]) -> None:
        if rows:
            print_line()
            print_line(f"{title} ({len(rows):,})")
            print_table(headings, rows[:limit])
            if len(rows) > limit:
                print_line(f"and {len(rows) - limit:,} more; raise --limit, or use --json")

    print_table(["", ""], _overview(report))
    classes = report.labels.classes if report.labels else []
    class_rows = [("" if c.label is None else c.label, c.count, c.name or "") for c in classes]
    print_list("Classes", ["label", "samples", "name"], class_rows)
    rotated_rows = [(image.id, image.orientation, image.name) for image in report.rotated]
    print_list("Rotated by EXIF", ["id", "orientation", "name"], rotated_rows)
    duplicate_rows = [
        (len(group.ids), "differ" if group.labels_differ else "agree", _join(group.names, limit))
        for group in report.duplicates
    ]
    print_list("Exact duplicates", ["copies", "labels", "names"], duplicate_rows)
    for title, problems in (
        ("Mostly lost in decoding", report.degraded),
        ("Empty or outside boxes", report.bad_boxes),
        ("Flawed, but decoded", report.flawed),
        ("Bad samples", report.bad),
    ):
        print_list(title, ["id", "name", "reason"], list(map(msgspec.structs.astuple, problems)))
    print_list("Damaged shards", [""], [[message] for message in report.damaged_shards])
    print_line()
    for warning in report.warnings:
        print_line(f"Warning: {warning}")
    shards = len(report.damaged_shards)
    damage = f", and {pluralize(shards, 'damaged shard')}" if shards else ""
    print_line(f"{len(report.bad):,} bad of {pluralize(report.samples, 'sample')}{damage}")


def _join(names: list[str], limit: int) -> str:
    return ", ".join(map(repr, names[:limit])) + (", ..." if len(names) > limit else "")


def _overview(report: Report) -> list[tuple[str, str]]:
    lines = [("Samples", f"{report.samples:,}")]
    if report.layout:
        lines.append(("Layout", report.layout))
    if sizes := report.sizes:
        common = (f"{size.height} x {size.width} ({size.count:,})" for size in sizes.commonest)
        lines += [
            ("Formats", ", ".join(f"{name} ({count:,})" for name, count in report.formats.items())),
            ("Height", str(sizes.height)),
            ("Width", str(sizes.width)),
            ("Most common", ", ".join(common)),
        ]
    if (labels := report.labels) is None:
        return [*lines, ("Labels", "none")]
    bounds = (f"{x:.6g}" if isinstance(x, float) else str(x) for x in (labels.min, labels.max))
    text = labels.kind + ("" if labels.min is None else f", {' to '.join(bounds)}")
    if counts := [entry.count for entry in labels.classes]:
        minimum = f"{min(counts):,} to " if min(counts) < max(counts) else ""
        text += f"; {minimum}{pluralize(max(counts), 'sample')} per class"
    return [*lines, ("Labels", text)]
