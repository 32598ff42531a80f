"""The `Loader` that does a `DataLoader`'s work."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from feedline._batch.collate import Collator
from feedline._distributed.ranks import Ranks
from feedline._preview.legend import Legend
from feedline._sampling.order import Order
from feedline._sampling.schedule import Schedule
from feedline._transport.server_pool import ServerPool
from feedline._warnings import warn
from feedline.torch._data_loader.any_dataset import DatasetRoute
from feedline.torch._data_loader.collate import RouteCollator
from feedline.torch._data_loader.routes import choose_route
from feedline.torch._data_loader.samplers import SamplerRecord, TorchSchedule, ranks_of, wrapped
from feedline.torch._data_loader.worker_start import Workers
from feedline.torch._loader import Loader
from feedline_protocol.errors import AccessError
from feedline_protocol.recipe import Recipe


@dataclass(frozen=True)
class Settings:
    """The DataLoader's attributes that a script may change between epochs."""

    collate_fn: Callable[[Any], Any] | None
    """None for PyTorch's default_collate."""
    pin_memory: bool
    workers: Workers | None
    """None if `num_workers` is 0."""


class Backend(Loader):
    """Follows changes to the data set, and adds the seed and the sampler to the state."""

    def __init__(
        self,
        dataset: Any,
        settings: Settings,
        recipe_options: dict[str, Any],
        *,
        is_seed_given: bool,
        **options: Any,
    ) -> None:
        self._settings, self._is_seed_given = settings, is_seed_given
        self._route = choose_route(dataset, settings.workers)
        sampler = (
            options["sampler"] if options["batch_sampler"] is None else options["batch_sampler"]
        )
        self._samplers = wrapped(sampler)
        self._record = SamplerRecord(sampler)
        self._epochs_by_seed: dict[int, int] = {}
        self._announced = ""
        self._has_ranks = options["rank"] is not None or options["world_size"] is not None
        if ranks := ranks_of(self._samplers):
            options["rank"], options["world_size"] = ranks
        elif not self._has_ranks:
            options["rank"], options["world_size"] = 0, 1
        elif self._samplers and options["world_size"] != 1:
            warn(
                "rank and world_size do not shard a sampler: this rank gets all that its sampler "
                "yields. Give each rank its own samples, or pass shuffle= instead of the sampler."
            )
        super().__init__(
            Recipe(self._route.source, self._route.fields, **recipe_options), **options
        )

    def describe(self) -> str:
        if not self._has_ranks or self._samplers:
            return self._route.description
        shard = f"Rank {self.rank} of {self.world_size}, with seed={self.recipe.seed}."
        return f"{self._route.description} {shard}"

    def follow(self, dataset: Any, settings: Settings) -> None:
        """Take over any change to the data set or the settings."""
        if settings != self._settings or not self._route.is_current(dataset):
            route = choose_route(dataset, settings.workers)
            self._settings, self._route = settings, route
            self._change_recipe(source=route.source, fields=route.fields)

    def continue_from(self, old: "Backend") -> None:
        """Take over the progress of a backend that has another batch size or sampler."""
        self._tracker, self._training = old._tracker, old._training
        self._epochs_by_seed, self._announced = old._epochs_by_seed, old._announced
        # Closing it now would stop a private server, and a running loop may still be using it.
        self._retired.callback(old.close)

    def note_drawn_seed(self, seed: int) -> None:
        """A script that seeds PyTorch as it did before an earlier epoch gets that epoch again."""
        if (epoch := self._epochs_by_seed.setdefault(seed, self.epoch)) != self.epoch:
            self.set_epoch(epoch)

    def start_at(self, epoch: int) -> None:
        self.set_epoch(epoch)
        self._epochs_by_seed.clear()
        self._record.set_epoch(epoch)

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        state = super().state_dict(steps)
        if self._samplers:
            is_inside = state["used"] > 0 and not state["ended"]
            state["sampler"] = self._record.save(state["epoch"] if is_inside else None)
        return state

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        # The base class reports a malformed state.
        with suppress(LookupError, TypeError, ValueError):
            if not self._is_seed_given and int(state["identity"]["seed"]) != self.recipe.seed:
                self._change_recipe(seed=int(state["identity"]["seed"]))
        super().load_state_dict(state, strict=strict)
        self._epochs_by_seed.clear()
        if self._samplers:
            self._record.load(state["epoch"], state.get("sampler", {}))

    def _change_recipe(self, **changes: Any) -> None:
        with self._lock():
            self.recipe = self._original_recipe = self.recipe.replace(**changes)
            self._retire_connection()
            self._cached_info = self._cached_order = None
            self._cached_identity = self._loaded_identity = None
            self._info_is_current = False

    def _connect(self) -> ServerPool:
        if isinstance(self._route, DatasetRoute) and not self._options.is_private:
            raise AccessError(
                f"{self._route.description} Only a private server takes a data set object, so "
                "remove server= and FEEDLINE_SERVER. For a shared server, use "
                'feedline.torch.Loader with sources.Dataset("module:factory").'
            )
        return super()._connect()

    def _warn_if_look_moved_sampler(self) -> None:
        """Only the script sets the sampler's epoch, so a look cannot move it."""

    def _make_schedule(self, order: Order, ranks: Ranks) -> Schedule:
        if self._batch_sampler is None:
            return super()._make_schedule(order, ranks)
        return TorchSchedule(self._batch_sampler, order, ranks, self.repeat, record=self._record)

    def _collator(self, recipe: Recipe, **options: Any) -> Collator:
        self._announce()
        pins = self._settings.pin_memory and torch.cuda.is_available()
        return RouteCollator(
            recipe,
            self.fields,
            Legend(),
            self._to_tensor,
            output=None,
            keep_shapes=False,
            unbatched=options["unbatched"],
            collate_fn=self._settings.collate_fn,
            route=self._route,
            pinning_gpu=torch.cuda.current_device() if pins else None,
        )

    def _announce(self) -> None:
        if (text := self.describe()) != self._announced and os.environ.get("RANK", "0") == "0":
            print(f"feedline: {text}", file=sys.stderr)
        self._announced = text
