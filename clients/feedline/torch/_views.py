"""What training scripts read from a DataLoader's `dataset` and `sampler`."""

from dataclasses import dataclass
from typing import Any

from feedline._loader import Loader


@dataclass(frozen=True)
class DatasetView:
    _loader: Loader

    def __len__(self) -> int:
        return self._loader.num_samples

    def __getitem__(self, index: int) -> Any:
        return self._loader.sample(index)

    @property
    def classes(self) -> list[str] | None:
        return self._loader.classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes or ())}


@dataclass(frozen=True)
class SamplerView:
    _loader: Loader

    def __len__(self) -> int:
        """The samples that this rank gets in an epoch."""
        return self._loader.rank_samples

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
