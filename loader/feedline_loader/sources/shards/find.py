"""Finds the shards that a source's paths, globs and brace patterns refer to."""

import contextlib
import itertools
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from feedline_loader.sources.base import SourceContext
from feedline_loader.sources.shards.braces import expand_braces, has_braces
from feedline_loader.sources.shards.format import ShardFormat
from feedline_loader.storage.index_cache import Arrays
from feedline_loader.storage.object_store.urls import is_url
from feedline_loader.storage.roots import Roots
from feedline_protocol.errors import FeedlineError, SourceError

_NUMBERED_NAME = re.compile(r"(.*)-\d+-of-(\d+)")
_SPLIT_NAME = re.compile(r"(?i).*?(?<![a-z])(train(ing)?|val(id(ation)?)?|test|eval)(?![a-z])")


class Shard(NamedTuple):
    name: str
    """Relative to the deepest folder that contains all of the source's shards."""
    path: Path
    size: int
    mtime_ns: int
    ctime_ns: int
    """Reveals a replacement that has the same size and modification time."""

    @property
    def version(self) -> tuple[int, int, int]:
        return self.size, self.mtime_ns, self.ctime_ns


class ShardList:
    """A source's shards, as they were when it was opened. `paths` is the source's `path` option."""

    def __init__(
        self, paths: str | Sequence[str], shard_format: ShardFormat, context: SourceContext
    ) -> None:
        paths = (paths,) if isinstance(paths, str) else paths
        if not paths:
            raise SourceError("The source was given no paths. Name a file, a folder or a glob")
        self.format, self.context = shard_format, context
        self.title = repr(paths[0]) + (f" and {len(paths) - 1} more" if paths[1:] else "")
        """How messages refer to the source."""
        self._patterns = [context.locate(path) for path in paths]
        self._shards = find_shards(self._patterns, shard_format, context.roots)

    def __len__(self) -> int:
        return len(self._shards)

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._shards)

    def __getitem__(self, number: int) -> Shard:
        return self._shards[number]

    def cached(
        self,
        name_and_version: str,
        build: Callable[[], Arrays],
        is_valid: Callable[[Arrays], bool] = lambda arrays: True,
    ) -> Arrays:
        """Like `cached_arrays`, for arrays that must be rebuilt when any shard changes."""
        versions = np.array([shard.version for shard in self], np.int64)
        key = f"{self.format.name.lower()} {name_and_version}"
        return self.context.cached(
            "\0".join([key, *(str(shard.path) for shard in self)]),
            lambda: {"stamps": versions, **build()},
            is_valid=lambda stored: np.array_equal(stored["stamps"], versions) and is_valid(stored),
        )

    def warnings(self) -> Iterator[str]:
        """Missing shards and mixed splits, if the source is a whole folder."""
        if len(self._patterns) == 1 and self.context.roots.is_folder(self._patterns[0]):
            yield from _shard_set_warnings(self._shards)

    def is_current(self) -> bool:
        try:
            return find_shards(self._patterns, self.format, self.context.roots) == self._shards
        except FeedlineError:
            return False

    def is_intact(self) -> bool:
        try:
            for shard in self:
                raise_if_changed(shard, self.context.roots)
        except FeedlineError:
            return False
        return True


def stat_shard(name: str, path: Path, roots: Roots) -> Shard:
    status = roots.stat(path)
    return Shard(name, path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def raise_if_changed(shard: Shard, roots: Roots) -> None:
    """Raise SourceError if the shard has changed or was removed since it was opened.

    Without this check, a changed shard's samples would count as bad samples, which `on_error`
    could silently skip.
    """
    try:
        if stat_shard(shard.name, shard.path, roots) == shard:
            return
        event = "has changed"
    except FileNotFoundError:
        event = "was removed"
    except OSError as error:
        raise read_error(shard.path, error) from error
    raise SourceError(
        f"The shard {str(shard.path)!r} {event} since the data set was opened. "
        "Restore it, or start a new run on the new data"
    )


def find_shards(patterns: Sequence[Path], shard_format: ShardFormat, roots: Roots) -> list[Shard]:
    """The shards in the given files, folders and globs, without duplicates and sorted by name."""
    roots = roots.snapshot()
    try:
        paths = {
            path
            for pattern in patterns
            for single in without_braces(pattern, roots)
            for path in _expand(single, shard_format, roots)
        }
        levels = zip(*(path.parent.parts for path in paths), strict=False)
        common = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
        shards = [stat_shard("/".join(path.parts[common:]), path, roots) for path in paths]
    except OSError as error:
        raise read_error(error.filename, error) from error
    return sorted(shards, key=lambda shard: os.fsencode(shard.name))


def without_braces(pattern: Path, roots: Roots) -> list[Path]:
    """The paths or globs that a brace pattern names. A path that exists is taken literally."""
    if not has_braces(str(pattern)) or roots.exists(pattern):
        return [pattern]
    paths = [type(pattern)(path) for path in expand_braces(str(pattern))]
    if is_url(pattern):
        # One listing, which a snapshot keeps, saves several requests for each shard.
        for folder in {path.parent for path in paths}:
            with contextlib.suppress(OSError, FeedlineError):
                roots.listdir(folder)
    return paths


def read_error(path: str | bytes | Path, error: OSError) -> SourceError:
    return SourceError(
        f"Cannot read {os.fsdecode(path)!r}: {error.strerror}. "
        "Check that it exists and that the server's user may read it"
    )


def _shard_set_warnings(shards: Sequence[Shard]) -> Iterator[str]:
    """Detects missing shards and mixed splits by names like `train-00003-of-00016` or `val-07`."""
    matches = filter(None, (_NUMBERED_NAME.match(shard.name) for shard in shards))
    sets = Counter((match[1], int(match[2])) for match in matches)
    splits = filter(None, (_SPLIT_NAME.match(shard.name) for shard in shards))
    by_split = list(dict.fromkeys(match[0] for match in splits))
    names, wildcard = ([name for name, _ in sets], "-*") if len(sets) > 1 else (by_split, "*")
    if len(names) > 1:
        yield (
            f"The folder holds several sets of shards ({', '.join(map(repr, names))}), which are "
            f"read as one data set. To read one set, give a glob such as {names[0] + wildcard!r}"
        )
    for (name, expected), found in sets.items():
        if found < expected:
            yield f"Only {found} of the {expected} shards of {name!r} are in the folder"


def _expand(pattern: Path, shard_format: ShardFormat, roots: Roots) -> list[Path]:
    pattern = pattern.absolute()
    real = roots.resolve(pattern)
    if is_url(pattern):
        pattern = real
    elif ".." in pattern.parts:
        # Resolve "..", so that shard names do not depend on how the folder was written.
        last = len(pattern.parts) - pattern.parts[::-1].index("..")
        pattern = Path(*pattern.parts[:last]).resolve().joinpath(*pattern.parts[last:])
    if is_folder := roots.is_folder(real):
        listing = roots.listdir(pattern)
        names = listing.files + listing.outside
        files = [pattern / name for name in sorted(names) if not name.startswith(".")]
    elif roots.exists(real):
        return [pattern]
    elif not (matches := roots.glob(pattern)):
        raise SourceError(f"No file or folder matches {str(pattern)!r}. Check the path")
    else:
        files = [path for path in matches if not stat.S_ISDIR(roots.stat(path).st_mode)]
    # A file whose name differs from a shard's only in its digits is a shard too, even if it is
    # empty or corrupt.
    name_patterns: set[str] = set()
    for path in files:
        if _name_without_numbers(path) not in name_patterns and shard_format.matches(path, roots):
            name_patterns.add(_name_without_numbers(path))
    if not name_patterns and not is_folder and files:
        return files  # Indexing will report what these files are.
    if not name_patterns:
        raise SourceError(
            f"There are no {shard_format.name} files in {str(pattern)!r}. Name the folder that "
            "holds the shards themselves, or a glob such as 'data/**/train-*'"
        )
    return [path for path in files if _name_without_numbers(path) in name_patterns]


def _name_without_numbers(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name)
