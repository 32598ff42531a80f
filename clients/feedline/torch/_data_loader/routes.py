"""Choosing how a data set is served: natively, or by running it in worker processes."""

from typing import Any, Protocol

from feedline._batch.batch import Batch
from feedline.torch._data_loader.any_dataset import DatasetRoute
from feedline.torch._data_loader.image_folder import NativeRoute, NotNative
from feedline.torch._data_loader.worker_start import Workers
from feedline_protocol.recipe import Field
from feedline_protocol.sources import Source


class Route(Protocol):
    """The source and fields that serve a data set, and the way back from rows to its samples."""

    @property
    def source(self) -> Source: ...

    @property
    def fields(self) -> tuple[Field, ...]: ...

    description: str
    calls_script: bool
    """Whether making samples or batches calls a function of the script."""

    def is_current(self, dataset: Any) -> bool:
        """Whether the data set is as it was when the route was chosen."""

    def samples(self, rows: Batch, *, copy: bool) -> list[Any]:
        """The samples as the data set returns them. With `copy`, they share no memory."""

    def default_collate(self, rows: Batch) -> Any:
        """What PyTorch's `default_collate` makes of `samples`, with no copy where possible."""


def choose_route(dataset: Any, workers: Workers | None) -> Route:
    try:
        return NativeRoute(dataset, has_worker_init_fn=bool(workers and workers.init_fn))
    except NotNative as reason:
        return DatasetRoute(dataset, workers, str(reason))
