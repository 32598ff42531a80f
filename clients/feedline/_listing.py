"""The labels and paths of all of a loader's samples, as `dataset.targets` and `dataset.samples`."""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import msgspec
import numpy as np

from feedline._sampling.order import make_rows
from feedline._transport.server_pool import ServerPool
from feedline._transport.unpacking import ReceivedBatch
from feedline._warnings import warn
from feedline_protocol.errors import RecipeError, SourceError
from feedline_protocol.framing import text_of
from feedline_protocol.keyed import Ids
from feedline_protocol.messages import NO_LABEL, DatasetInfo
from feedline_protocol.ops import Noise
from feedline_protocol.recipe import Field, Recipe
from feedline_protocol.sampling import Sampling
from feedline_protocol.sources import Mix

_ROWS_PER_REQUEST = 1024
# A recipe needs a field, and this one makes the server read nothing.
_NO_COLUMN = Field("unused", (Noise(1),))


class NoLabelsError(SourceError, AttributeError):
    """Also an AttributeError, so that `hasattr(dataset, "targets")` is False without labels."""


class Listing:
    """Lists the samples `ids` of the recipe's source. `connect` opens a recipe on its servers."""

    def __init__(
        self, recipe: Recipe, info: DatasetInfo, ids: Ids, connect: Callable[..., ServerPool]
    ) -> None:
        self._recipe = recipe.replace(fields=[_NO_COLUMN], shuffle=True, sampling=None)
        self._info, self._ids, self._connect = info, ids, connect

    @functools.cached_property
    def targets(self) -> list[Any]:
        try:
            # For this sampling a server sends all the labels at once, from its cache.
            with self._open(sampling=Sampling("balanced")) as pool:
                labels = np.frombuffer(pool.wait(pool.dataset).labels, "<i8")[self._ids]
        except SourceError as error:
            reason = str(error).replace('weights="balanced"', "dataset.targets")
            raise NoLabelsError(reason) from None
        except RecipeError:  # The labels are not single integers.
            return self._fetch_labels()
        if missing := int((labels == NO_LABEL).sum()):
            warn(f"{missing} sample(s) have no readable label. Their target is -1.")
        return list(np.where(labels == NO_LABEL, -1, labels).tolist())

    @functools.cached_property
    def samples(self) -> list[tuple[str, Any]]:
        targets = self.targets
        names = [name for batch in self._fetch_all(_NO_COLUMN) for name in batch.names]
        return list(zip(self._paths(names), targets, strict=True))

    def _fetch_labels(self) -> list[Any]:
        targets: list[Any] = []
        for batch in self._fetch_all(Field("label")):
            labels = [np.asarray(row).tolist() for row in batch.columns["label"]]
            for bad in batch.bad:
                warn(f"The label of {text_of(bad.name)!r} cannot be read. Its target is -1.")
                labels[bad.row] = -1
            targets += labels
        return targets

    def _paths(self, names: list[str]) -> Iterator[str]:
        """The path of each sample that is a file, and the name of any other sample."""
        source = self._recipe.source
        parts = source.sources if isinstance(source, Mix) else (source,)
        folders = [""] * len(parts)
        for number, folder in enumerate(map(text_of, self._info.folders)):
            # Like torchvision, spell the folder as the script did.
            given = getattr(parts[number], "root", None) or getattr(parts[number], "path", None)
            is_same = isinstance(given, str) and os.path.realpath(given) == folder
            folders[number] = str(given) if is_same else folder
        for name in names:
            part, path = name.split(":", 1) if isinstance(source, Mix) else ("0", name)
            folder = folders[int(part)]
            yield name if not folder else path if "://" in path else os.path.join(folder, path)

    def _fetch_all(self, field: Field) -> Iterator[ReceivedBatch]:
        with self._open(fields=[field]) as pool:
            pool.wait(pool.dataset)
            pending: deque[Future[ReceivedBatch]] = deque()
            for first in range(0, len(self._ids), _ROWS_PER_REQUEST):
                ids = self._ids[first : first + _ROWS_PER_REQUEST]
                pending.append(pool.fetch(make_rows(0, ids, ids)))
                if len(pending) >= pool.prefetch_depth():
                    yield pool.wait(pending.popleft())
            while pending:
                yield pool.wait(pending.popleft())

    def _open(self, **changes: Any) -> contextlib.closing[ServerPool]:
        # The content digest covers the columns that a recipe reads, so it may differ.
        expected = msgspec.structs.replace(self._info, content_digest="")
        return contextlib.closing(self._connect(self._recipe.replace(**changes), expected=expected))
