"""A stand-in for DataLoader."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import feedline
from feedline.torch._upload import Uploader, arrived
from feedline.torch._views import DatasetView, SamplerView
from feedline_protocol.recipe import Recipe


class Loader(feedline.Loader):
    """Batches of tensors that share the server's memory.

    It takes `feedline.Loader`'s arguments, and `device`: where to upload each batch, through
    pinned memory, while the trainer works on the one before.
    """

    def __init__(
        self,
        recipe: Recipe,
        server: str | Sequence[str] | None = None,
        *,
        device: torch.device | str | int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(recipe, server, **options)
        self.device = None if device is None else torch.device(device)

    @property
    def dataset(self) -> DatasetView:
        return DatasetView(self)

    @property
    def sampler(self) -> SamplerView:
        return SamplerView(self)

    @property
    def batch_sampler(self) -> Any:
        return self._user_sampler

    @property
    def batch_size(self) -> int | None:
        return self.recipe.batch_size if self._user_sampler is None else None

    @property
    def drop_last(self) -> bool:
        return self.recipe.last_batch == "drop"

    def _converter(self) -> Callable[[Any], Any]:
        return lambda array: torch.from_numpy(np.asarray(array))

    def _stager(self) -> Callable[[Any], Any] | None:
        if self.device is None or self.device.type == "cpu":
            return None
        return Uploader(self.device)

    def _hand_over(self, batch: Any) -> Any:
        return arrived(batch)
