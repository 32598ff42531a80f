"""Keeping Feedline in the loaders that Accelerate's `prepare` and `skip_first_batches` return.

Both functions take a loader apart, wrap its batch sampler, and construct PyTorch's DataLoader from
the parts. Accelerate has no hook for that, so this module replaces the name `DataLoader` in
`accelerate.data_loader` with a function. Loaders that are not Feedline's are built as before.
"""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from feedline.torch._data_loader.samplers import wrapped

_loaders = weakref.WeakValueDictionary[int, Any]()
"""The loader that was taken apart last comes last. It may share its parts with earlier ones."""


def watch(loader: data.DataLoader[Any]) -> None:
    """Make sure that Feedline serves any loader that Accelerate builds from this loader's parts."""
    if module := sys.modules.get("accelerate.data_loader"):
        _loaders.pop(id(loader), None)
        _loaders[id(loader)] = loader
        vars(module)["DataLoader"] = _build


def _build(dataset: Any, **options: Any) -> data.DataLoader[Any]:
    skipped, only_skips = 0, True
    # Without batching, there is no batch sampler to compare.
    for sampler in wrapped(options.get("batch_sampler")) or [None]:
        for origin in reversed(list(_loaders.values())):
            if origin.dataset is dataset and vars(origin)["batch_sampler"] is sampler:
                if skipped and only_skips:
                    return _Skipping(origin, skipped, options)
                loader: data.DataLoader[Any] = origin._rebuild(options)
                return loader
        skipped += getattr(sampler, "skip_batches", 0)
        only_skips &= hasattr(sampler, "skip_batches")
    return data.DataLoader(dataset, **options)


class _Skipping(data.DataLoader[Any]):
    """The origin's next epoch without its first batches, which are not read."""

    def __init__(self, origin: Any, skipped: int, options: dict[str, Any]) -> None:
        super().__init__(origin.dataset, **options)
        self._origin, self._skipped = origin, skipped
        self.state_dict, self.load_state_dict = origin.state_dict, origin.load_state_dict

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches: Iterator[Any] = self._origin._iterate(self._skipped)
        return batches

    def __len__(self) -> int:
        return max(0, len(self._origin) - self._skipped)

    def check_worker_number_rationality(self) -> None:
        """The server decides the number of workers, so PyTorch's warning does not apply."""
