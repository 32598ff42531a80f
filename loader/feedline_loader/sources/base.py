"""The interface that every source implements, and the context that a source is opened with."""

import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feedline_loader.blobs import StoredColumn
from feedline_loader.limits import DataLimits
from feedline_loader.storage.cache_files import ReportProgress
from feedline_loader.storage.index_cache import Arrays, cached_arrays
from feedline_loader.storage.object_store.urls import as_path, is_url
from feedline_loader.storage.roots import Roots
from feedline_loader.user_code.pool import Workers
from feedline_protocol.columns import Column as Column
from feedline_protocol.errors import AccessError
from feedline_protocol.keyed import Ids, Words

_ANY_URL = re.compile(r"[A-Za-z][\w+.:-]*://")


@dataclass(frozen=True)
class SourceContext:
    """What the server provides for opening a source."""

    roots: Roots
    base: Path
    """The folder that a recipe's relative paths start from."""
    cache_dir: Path
    limits: DataLimits = field(default_factory=DataLimits)
    keep_damaged: bool = False
    """Whether to serve the good records of a truncated shard, with a warning."""
    keep_stale: bool = False
    """Whether to use a cached listing of files even if the data has changed since, so that a
    training job that is already running keeps its samples."""
    progress: ReportProgress = lambda activity, done, total: None
    warn: Callable[[str], None] = logging.getLogger(__name__).warning
    """Reports a problem of the server, such as a full cache folder, rather than of the data."""

    workers: Workers = field(default_factory=Workers)
    """Runs users' code. By default no code is allowed."""

    def cached(
        self,
        key: str,
        build: Callable[[], Arrays],
        is_valid: Callable[[Arrays], bool] = lambda arrays: True,
    ) -> Arrays:
        """`cached_arrays` in the server's cache folder."""
        return cached_arrays(self.cache_dir, key, build, is_valid, self.progress, self.warn)

    def locate(self, path: str) -> Path:
        """The full location of a path or URL from a recipe."""
        if is_url(path):
            return as_path(path)
        if _ANY_URL.match(path):
            raise AccessError(
                f"{path!r} is a kind of URL that Feedline does not read. Give a path, or a plain "
                "s3:// or gs:// URL"
            )
        return self.base / path


@dataclass
class Rows:
    columns: dict[str, StoredColumn]
    """Each column is an array whose first axis is the rows, or a list of bytes-like objects,
    strings or arrays. In TFRecord, an int64 or float feature is always a 1-D array, and a bytes
    feature is its single value, or a Python list if it has no values or several. A column of
    images may be a `Blobs` instead of a list, and its rows then cannot be assigned."""
    errors: dict[int, str] = field(default_factory=dict)
    """Why a row could not be read, by row number. That row's values are meaningless."""
    image_sizes: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """Optional, by column: each row's height and width if it is an image file that needs no
    preparation under any `Decode` options. Zeros if that is not known."""
    names: list[bytes] | None = None
    """Optional: `Source.names` of the rows, if reading them has looked the names up anyway."""


class TableColumn(NamedTuple):
    dtype: str
    """A NumPy dtype name, "str" or "object". A field's default is given in this type."""
    digest: str
    """A hash of the values. A source's own digests leave them out, so that editing a column
    affects only the recipes that read it."""
    warning: str = ""
    """For a recipe that reads the column."""


class Source(ABC):
    """An open data set. Many threads read it at once."""

    count: int
    classes: tuple[str, ...] | None
    num_classes: int | None
    listing_digest: str
    """A hash of the samples' names, order and labels. Moving the data does not change it."""
    content_digest: str
    """A hash of metadata that is cheap to read, such as file sizes or stored checksums."""
    layout: str = ""
    """A sentence or two on how the data was understood, such as which column holds the paths and
    which the labels. `peek` and `check` print it."""
    folder: bytes = b""
    """If each sample is a file: the folder that relative names start from."""
    warnings: Sequence[str] = ()
    label_warning: str = ""
    """For a recipe that reads the labels."""
    damage: Sequence[str] = ()
    """The subset of `warnings` that report unreadable data."""
    part_counts: tuple[int, ...] = ()
    """For a mix, the number of samples in each of its sources."""
    run_starts: Ids | None = None
    """The first sample id of each run, in ascending order from 0. A run is a shard or a row group:
    samples that are stored together. None if the source has no runs."""
    run_sizes: Ids | None = None
    """The number of samples that each run stores, if the source leaves some of them out."""
    prefers_window: bool = False
    """Whether reading one sample reads its whole run, so that the data is shuffled in windows
    unless the recipe says otherwise. It must not depend on where the data is stored."""
    max_default_window: int = 0
    """If it prefers a window: how many samples fit in one. Saved states depend on this."""
    runs_code: bool = False
    """Whether the samples come from a user's code. Batches are then read with `read_seeded`."""
    is_multi_hot: bool = False
    """Whether labels are multi-hot: one flag per class, which is 1 if the class is present."""
    labels_are_names: bool = False
    """Whether labels are stored as class names, and get their numbers from their position in
    `classes`. False if they are stored as numbers."""
    labels_are_sets: bool = False
    """Whether each label lists the numbers of the sample's classes, as opposed to flags."""
    table_columns: Mapping[str, TableColumn] = MappingProxyType({})
    """The further columns of a table of files, such as captions and weights."""
    derived_columns: Sequence[str] = ()
    """The columns that only repeat a sample's name or label, so that `peek` leaves them out."""

    @abstractmethod
    def columns(self) -> list[str]:
        """The names of the columns. Stored values that `image`, `label` or `mask` stand for are
        listed under those names only, so that a caller that reads every column gets them once."""

    @abstractmethod
    def require(self, column: str, *, optional: bool = False) -> bool:
        """Whether the column exists. Unless `optional`, a missing column raises a SourceError
        that lists the available columns."""

    @abstractmethod
    def names(self, ids: Ids) -> list[bytes]:
        """Each sample's path relative to the source, or `shard#record`, as file name bytes."""

    @abstractmethod
    def read(self, ids: Ids, columns: Sequence[str]) -> Rows:
        """Read one row per id. A list column has None where a record lacks the feature."""

    def read_seeded(self, ids: Ids, columns: Sequence[str], seeds: Words) -> Rows:
        """Like `read`, with each row's seed, which depends on the seed, epoch and position."""
        return self.read(ids, columns)

    @abstractmethod
    def is_current(self) -> bool:
        """Whether reopening the source would give the same samples. Must be fast."""

    def is_intact(self) -> bool:
        """Whether the samples that this source lists are unchanged. Added samples are ignored."""
        return self.is_current()

    def with_window(self, size: int) -> "Source":
        """The same samples, read in the way that suits a shuffle in windows of `size` samples.

        The result shares this source's open files, and is not closed by itself.
        """
        return self

    def image_paths(self, ids: Ids) -> list[str] | None:
        """Each sample's full path, or None unless every image is a file of its own."""
        return None

    def shard_paths(self) -> list[Path]:
        """The files that hold many samples each."""
        return []

    def records(self, ids: Ids) -> Sequence[memoryview | str] | None:
        """Each sample's stored tf.train.Example, or the reason why it cannot be read. None if the
        samples are stored in another form."""
        return None

    def close(self) -> None:  # noqa: B027 (most sources hold nothing open)
        """Close any open files."""


def short_digest(*parts: bytes | memoryview) -> str:
    """The hash used for a source's digests. Checkpoints store them, so it must never change."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]
