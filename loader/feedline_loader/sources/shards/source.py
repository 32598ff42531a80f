"""The part of a source that is the same for every format of shards."""

import copy
import os
from typing import TypeVar

import numpy as np

from feedline_loader.sources.base import Source
from feedline_loader.sources.shards.files import ShardFiles
from feedline_loader.sources.shards.index import ShardIndex
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids

_MAX_DAMAGE_LISTED = 5

_Self = TypeVar("_Self", bound="ShardSource")


class ShardSource(Source):
    """Raises SourceError if there are no samples, or damage that the recipe does not accept."""

    def __init__(self, index: ShardIndex) -> None:
        self.index, self.files = index, ShardFiles(index)
        self.count = index.count
        self.run_starts = np.unique(index.first_ids)[:-1]  # Empty shards are not runs.
        self.damage = checked_damage(index)
        self.warnings = [*self.damage, *index.shards.warnings()]
        self._name_prefixes = [os.fsencode(shard.name) + b"#" for shard in index.shards]
        if not self.count:
            raise SourceError(
                f"There are no {index.shards.format.unit}s in {index.shards.title}: "
                "every shard is empty"
            )

    def names(self, ids: Ids) -> list[bytes]:
        return [
            b"%s%d" % (self._name_prefixes[shard], number)
            for shard, number in zip(*self.index.locate(ids), strict=True)
        ]

    def with_window(self: _Self, size: int) -> _Self:
        source = copy.copy(self)
        source.files = self.files.with_window(size / self.count)
        return source

    def is_current(self) -> bool:
        return self.index.is_current()

    def is_intact(self) -> bool:
        return self.index.shards.is_intact()

    def close(self) -> None:
        self.files.close()


def checked_damage(index: ShardIndex) -> list[str]:
    """The reports of damaged shards. Raises them unless the good samples are to be served."""
    damage = list(index.damage_warnings())
    if damage and not (index.shards.context.keep_damaged and index.count):
        lines = damage[:_MAX_DAMAGE_LISTED]
        if unlisted := len(damage) - len(lines):
            lines.append(f"{unlisted} more shards are damaged")
        raise SourceError("\n".join(lines))
    return damage
