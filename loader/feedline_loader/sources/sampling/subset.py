"""A source that holds some of another source's samples, with new labels."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from feedline_loader.sources.base import Rows, Source, short_digest
from feedline_protocol.keyed import Ids, Words


class Subset(Source):
    """The samples `ids` of `whole`, which ascend. They are numbered from 0 and have `labels`."""

    def __init__(
        self, whole: Source, ids: Ids, labels: Ids, classes: tuple[str, ...] | None, count: int
    ) -> None:
        """`count` is the number of classes, which need not have names."""
        for name in Source.__annotations__:
            setattr(self, name, getattr(whole, name))
        self.whole, self.ids, self.labels = whole, ids, labels
        self.labels_are_names = self.labels_are_sets = False
        self.count, self.classes, self.num_classes = len(ids), classes, count
        self.listing_digest = short_digest(
            whole.listing_digest.encode(), ids.astype("<i8").data, labels.astype("<i8").data
        )
        kept = f"keep_classes leaves {self.count:,} of the {whole.count:,} samples."
        self.layout = f"{whole.layout} {kept}".lstrip()
        if whole.run_starts is not None:
            bounds = np.append(whole.run_starts, whole.count)
            starts = np.searchsorted(ids, bounds)
            is_used = np.diff(starts) > 0
            self.run_starts = starts[:-1][is_used]
            sizes = np.diff(bounds) if whole.run_sizes is None else whole.run_sizes
            self.run_sizes = sizes[is_used]

    def columns(self) -> list[str]:
        return self.whole.columns()

    def require(self, column: str, *, optional: bool = False) -> bool:
        return self.whole.require(column, optional=optional)

    def names(self, ids: Ids) -> list[bytes]:
        return self.whole.names(self.ids[ids])

    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        return self.read_seeded(ids, columns, self.ids[ids].astype(np.uint64))

    def read_seeded(self, ids: Ids, columns: Sequence[str], seeds: Words) -> Rows:
        stored = [column for column in columns if column != "label"]
        rows = self.whole.read_seeded(self.ids[ids], stored, seeds) if stored else Rows({})
        if "label" in columns:
            rows.columns["label"] = self.labels[ids]
        return rows

    def with_window(self, size: int) -> Source:
        subset = copy.copy(self)
        subset.whole = self.whole.with_window(size)
        return subset

    def image_paths(self, ids: Ids) -> list[str] | None:
        return self.whole.image_paths(self.ids[ids])

    def shard_paths(self) -> list[Path]:
        return self.whole.shard_paths()

    def is_current(self) -> bool:
        return self.whole.is_current()

    def is_intact(self) -> bool:
        return self.whole.is_intact()

    def close(self) -> None:
        self.whole.close()
