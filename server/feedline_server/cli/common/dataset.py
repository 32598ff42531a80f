"""A data set opened in the command's own process, with no server and no DALI."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from feedline_loader.cores import available_cores
from feedline_loader.images.pillow import configure_pillow
from feedline_loader.sources import Source, SourceContext, open_source
from feedline_loader.sources.files.names import display_name
from feedline_loader.sources.sampling.info import read_sampling_info
from feedline_loader.sources.sampling.values import ValueReader
from feedline_loader.storage.roots import Roots
from feedline_protocol import sources as specs
from feedline_protocol.errors import SourceError
from feedline_protocol.keyed import Ids, key_of, permute
from feedline_protocol.selection import Selection, select_split
from feedline_protocol.spec import walk
from feedline_server.cli.common.terminal import ShowProgress
from feedline_server.options import default_cache_dir

Result = TypeVar("Result")

_SAMPLES_PER_TASK = 16


class SampleProblem(msgspec.Struct):
    id: int
    name: str
    reason: str


@dataclass
class Dataset:
    source: Source
    selection: Selection
    damaged_shards: list[str]
    """A message for each shard that can be read only in part."""
    warnings: list[str]
    show_progress: ShowProgress

    def columns(self) -> list[str]:
        """The source's columns, `image` and `label` first, without those that repeat others."""
        names = [name for name in self.source.columns() if name not in self.source.derived_columns]
        return sorted(names, key=lambda name: (name != "image", name != "label"))

    def name(self, id: int) -> str:
        return display_name(self.source.names(np.array([id]))[0])

    def map_samples(
        self, activity: str, process: Callable[[Ids], list[Result]], shuffle_seed: int | None = None
    ) -> Iterator[tuple[int, Result]]:
        """Run `process` on chunks of ids on all cores. Yields each id and its result, in order."""
        count, threads, done = self.selection.count, available_cores(), 0
        pending: deque[tuple[Ids, Future[list[Result]]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, count, _SAMPLES_PER_TASK):
                stop = min(start + _SAMPLES_PER_TASK, count)
                positions = np.arange(start, stop)
                if shuffle_seed is not None:
                    positions = permute(positions, count, key_of("pack", shuffle_seed))
                ids = self.selection.in_order(positions)
                pending.append((ids, pool.submit(process, ids)))
                while len(pending) > (2 * threads if stop < count else 0):
                    ids, future = pending.popleft()
                    yield from zip(ids.tolist(), future.result(), strict=True)
                    done += len(ids)
                    self.show_progress(activity, done, count)


def local_context() -> SourceContext:
    """A context that can read every file, as the user who runs the command can."""
    return SourceContext(Roots(["/"]), Path.cwd(), default_cache_dir())


@contextlib.contextmanager
def open_dataset(spec: specs.Source, show: ShowProgress, keep_damaged: bool) -> Iterator[Dataset]:
    if any(isinstance(part, specs.Dataset) for part in walk(spec)):
        raise SourceError(
            "This command runs no Python code, so it cannot read sources.Dataset. Give it the "
            "files that the data set reads."
        )
    context = replace(local_context(), progress=show)
    configure_pillow(context.limits.max_pixels)
    damage = []
    try:
        source = open_source(spec, context)
    except SourceError:
        if not keep_damaged:
            raise
        source = open_source(spec, replace(context, keep_damaged=True))
        damage = list(source.damage)
    with contextlib.closing(source):
        warnings = [warning for warning in source.warnings if warning not in damage]
        split = read_sampling_info(ValueReader(source, spec, context), None)
        selection = select_split(spec, source.count, source.part_counts, split.members)
        yield Dataset(source, selection, damage, [*warnings, *split.warnings], show)
