"""The class that scripts and trainers see. PyTorch's own class checks and keeps the arguments."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch.utils import data

from feedline._arguments import check_int
from feedline._transport.discovery import ServerSpec
from feedline.torch import _accelerate
from feedline.torch._data_loader.backend import Backend, Settings
from feedline.torch._data_loader.worker_start import Workers
from feedline_protocol.errors import RecipeError
from feedline_protocol.recipe import OnError

T = TypeVar("T")


class DataLoader(data.DataLoader[T]):
    """`torch.utils.data.DataLoader`, with a Feedline server in the place of its workers.

    An `ImageFolder`, or a `Subset` of one, is read and transformed natively. Any other map-style
    data set runs in the server's worker processes. The loader prints which at its first use.

    Takes PyTorch's arguments, and these:

    Args:
        server, key, server_options: As for `feedline.Loader`.
        rank, world_size: Shard each epoch without a sampler. As in PyTorch, nothing is sharded by
            default.
        seed: Decides the order and all random augmentations. By default it is drawn from
            `generator`, or else from PyTorch's global generator. With `rank` or `world_size`, all
            ranks must agree, so the default is `generator`'s own seed, or else 0.
        on_error: What to do with a bad sample, as for `Recipe`.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[list[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        server: ServerSpec | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int | None = None,
        on_error: OnError = "raise",
        key: str | os.PathLike[str] | None = None,
        server_options: Mapping[str, Any] | None = None,
    ) -> None:
        _check_dataset(dataset)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        # Lightning copies a loader by passing its public attributes to the constructor.
        self.in_order = in_order
        self.server, self.key, self.server_options = server, key, server_options
        self.rank, self.world_size, self.on_error = rank, world_size, on_error
        self.seed = None if seed is None else check_int("seed", seed)
        self._shuffle = bool(shuffle)
        is_given = sampler is not None or batch_sampler is not None
        self._default_sampler = None if is_given else self.sampler

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """Start the next epoch. Changes to the data set take effect, as they do in PyTorch."""
        return _Batches(self, self._iterate())

    def __len__(self) -> int:
        return len(self._backend()) if self._is_sharded else super().__len__()

    def __enter__(self) -> "DataLoader[T]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def epoch(self) -> int:
        """The epoch of the next `for` loop."""
        return self._backend().epoch if self._is_started else 0

    def set_epoch(self, epoch: int) -> None:
        """Start the next `for` loop at `epoch`, and tell the sampler if it has `set_epoch`."""
        self._backend().start_at(epoch)

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """A JSON-safe checkpoint of the position after the batches delivered so far."""
        return self._backend().state_dict(steps)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Make the next `for` loop resume from a `state_dict()`, with the state's seed."""
        self._backend(drawn=0).load_state_dict(state, strict=strict)

    def peek(self) -> Any:
        """The first batch that the next `for` loop will give. The position does not change."""
        return self._backend().peek()

    def describe(self) -> str:
        """Whether the data set is read natively or runs in worker processes, and why."""
        return self._backend().describe()

    def stats(self) -> dict[str, Any]:
        """Batch and sample counts, the seconds per stage, and a `"verdict"` on the bottleneck."""
        return self._backend().stats()

    def close(self) -> None:
        """Disconnect from the servers. Batches stay valid, and the next use reconnects."""
        if self._is_started:
            self._backend().close()

    def check_worker_number_rationality(self) -> None:
        """The server decides the number of workers, so PyTorch's warning does not apply."""

    @property
    def batch_sampler(self) -> Any:
        # Accelerate reads this just before it builds another loader from this loader's parts.
        _accelerate.watch(self)
        return vars(self)["batch_sampler"]

    @batch_sampler.setter
    def batch_sampler(self, sampler: Any) -> None:
        vars(self)["batch_sampler"] = sampler

    def _has_parts(self, dataset: Any, batch_sampler: Any) -> bool:
        return dataset is self.dataset and batch_sampler is vars(self)["batch_sampler"]

    def _rebuild(self, options: dict[str, Any]) -> "DataLoader[T]":
        """A loader with other PyTorch arguments. Their sampler shards, so the ranks are dropped."""
        names = ("server", "seed", "on_error", "key", "server_options")
        return DataLoader(self.dataset, **options, **{name: getattr(self, name) for name in names})

    def _iterate(self, skipped: int = 0) -> Iterator[Any]:
        drawn = self._draw_seed() if self._draws_seeds else None
        with suppress(TypeError):  # The sampler has no length.
            if not super().__len__() and not self._is_sharded:
                return iter(())
        backend = self._backend(drawn, follows_changes=not self.persistent_workers)
        if drawn is not None:
            backend.note_drawn_seed(drawn)
        if skipped:
            _accelerate.skip_batches(backend, skipped)
        return iter(backend)

    @property
    def _is_started(self) -> bool:
        return "_started" in vars(self)

    @property
    def _has_ranks(self) -> bool:
        return self.rank is not None or self.world_size is not None

    @property
    def _batching(self) -> tuple[Any, int | None, bool]:
        """The script's sampler or batch sampler if it has one, the batch size, and `drop_last`.

        PyTorch forbids setting these on a loader, so scripts set them on its batch sampler.
        """
        batches = vars(self)["batch_sampler"]
        if self._default_sampler is None:
            return self.sampler if batches is None else batches, self.batch_size, self.drop_last
        if batches is None:
            return None, None, False
        sampler = None if batches.sampler is self._default_sampler else batches
        return sampler, batches.batch_size, batches.drop_last

    @property
    def _has_sampler(self) -> bool:
        return self._batching[0] is not None

    @property
    def _is_sharded(self) -> bool:
        return self._has_ranks and not self._has_sampler

    @property
    def _draws_seeds(self) -> bool:
        return self.seed is None and not self._has_ranks

    def _draw_seed(self) -> int:
        """PyTorch makes this draw for each iterator, so a sampler's own draws stay the same."""
        return int(torch.empty((), dtype=torch.int64).random_(generator=self.generator))

    def _backend(self, drawn: int | None = None, *, follows_changes: bool = False) -> Backend:
        """Made at first use, because scripts set seeds and transforms after creating the loader."""
        if not self._is_started:
            # Not an assignment, which Lightning would record and repeat on its copy of the loader.
            vars(self)["_started"] = self._make_backend(self._first_seed(drawn)), self._batching
        backend: Backend
        backend, batching = vars(self)["_started"]
        if batching != self._batching:
            old, backend = backend, self._make_backend(backend.recipe.seed)
            backend.continue_from(old)
            vars(self)["_started"] = backend, self._batching
        elif follows_changes:
            backend.follow(self.dataset, self._settings())
        return backend

    def _first_seed(self, drawn: int | None) -> int:
        if self._draws_seeds:
            return self._draw_seed() if drawn is None else drawn
        if self.seed is None:
            return self.generator.initial_seed() if self.generator else 0
        return self.seed

    def _make_backend(self, seed: int) -> Backend:
        sampler, batch_size, drop_last = self._batching
        is_batched = self.batch_sampler is not None
        return Backend(
            self.dataset,
            self._settings(),
            {
                "batch_size": batch_size,
                "shuffle": self._shuffle,
                "seed": seed,
                "last_batch": "drop" if drop_last else "partial",
                "on_error": self.on_error,
            },
            is_seed_given=self.seed is not None,
            sampler=None if is_batched else sampler,
            batch_sampler=sampler if is_batched else None,
            rank=self.rank,
            world_size=self.world_size,
            server=self.server,
            key=self.key,
            server_options=self.server_options,
            **({"timeout": self.timeout} if self.timeout else {}),
        )

    def _settings(self) -> Settings:
        is_default = self.batch_sampler is not None and self.collate_fn is data.default_collate
        return Settings(
            collate_fn=None if is_default else self.collate_fn,
            pin_memory=self.pin_memory,
            workers=Workers(self.worker_init_fn) if self.num_workers else None,
        )


class _Batches:
    """An iterator that has a length, as PyTorch's has."""

    def __init__(self, loader: DataLoader[Any], batches: Iterator[Any]) -> None:
        self._loader = loader
        self._batches = batches

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._loader)


def _check_dataset(dataset: Any) -> None:
    kind = type(dataset)
    if isinstance(dataset, str | os.PathLike):
        raise RecipeError(
            f"DataLoader takes a data set object, but got {dataset!r}. For a path or a "
            '"module:factory", use feedline.torch.Loader with a recipe.'
        )
    is_iterable_style = isinstance(dataset, data.IterableDataset)
    if is_iterable_style or not (hasattr(kind, "__getitem__") and hasattr(kind, "__len__")):
        found = "is an IterableDataset" if is_iterable_style else "lacks one of them"
        raise RecipeError(
            "Feedline reads samples by index, so a data set needs __getitem__ and __len__, and "
            f"{kind.__qualname__} {found}. Use torch.utils.data.DataLoader for it, or read the "
            "data with one of feedline.sources, such as WebDataset or Parquet."
        )
