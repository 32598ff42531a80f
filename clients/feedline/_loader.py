"""The `Loader` class, which every framework adapter extends."""

import copy
import dataclasses
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, TypeVar

import numpy as np

from feedline._arguments import check_int, refuse_unknown_arguments
from feedline._batch.collate import Collator, Output, Upload
from feedline._checkpoint.cursor import Cursor
from feedline._checkpoint.passes import PassTracker, lock
from feedline._checkpoint.state import RunIdentity, read_state, write_state
from feedline._checkpoint.training import TrainingProgress
from feedline._distributed.consistency import ConsistencyCheck, register_recipe
from feedline._distributed.ranks import Ranks, find_ranks, torch_ranks
from feedline._distributed.stores import Store, find_store
from feedline._distributed.workers import check_use_in_worker, dataloader_workers
from feedline._indexing import IndexedReader
from feedline._iterator import Prefetcher
from feedline._listing import Listing
from feedline._old_pickles import is_old_loader, restore_old_loader
from feedline._preview.legend import Legend
from feedline._resizing import with_image_size
from feedline._sampling.aspect_buckets import BucketSchedule
from feedline._sampling.order import Order
from feedline._sampling.sampler_epoch import find_epoch_sampler, note_initial_epoch
from feedline._sampling.schedule import RecipeSchedule, Schedule, Step
from feedline._sampling.user_sampler import (
    BatchedSampler,
    SamplerSchedule,
    as_batch_sampler,
    is_generator,
)
from feedline._stats import ErrorBudget, Stats, describe_bad_sample
from feedline._transport.discovery import ConnectionOptions, ServerSpec
from feedline._transport.grouping import Grouper
from feedline._transport.query import named_recipe
from feedline._transport.server_pool import ServerPool
from feedline._warnings import warn
from feedline.presets._torchvision import warn_if_random_per_batch
from feedline_protocol.errors import RecipeError, StateError
from feedline_protocol.framing import text_of
from feedline_protocol.messages import DatasetInfo, FieldSpec
from feedline_protocol.nested import WHOLE_SAMPLE
from feedline_protocol.ops import Resize
from feedline_protocol.ops.base import Size
from feedline_protocol.recipe import Recipe

Self = TypeVar("Self", bound="Loader")

_PROCESS_STATE = (
    "_rlock",
    "_pool",
    "_close_pool",
    "_prefetcher",
    "_indexed",
    "_cached_listing",
    "_retired",
    "_consistency",
    "_training",
)


class Loader:
    """Iterates over a recipe's batches as NumPy arrays. Each `for` loop (a pass) is a new epoch.

    The loader connects at first use, and again after `close()`, a fork or a copy.

    Args:
        recipe: A `Recipe`, or the name of a recipe in the server's configuration file.
        server: An address, a list of addresses, a function that returns the current addresses,
            or an object with `addresses()`. Defaults to FEEDLINE_SERVER, or else a private server,
            which is a subprocess that this process starts for its own loaders.
        rank, world_size: By default, read at first use from the framework or the launcher.
        start_epoch: The first epoch.
        repeat: The number of epochs in one pass. None repeats forever.
        output: Field names in the structure to deliver, such as `("image", "label")`.
            By default each batch is a `Batch`, unless the recipe has no fields.
        collate_fn: Builds the batch from a list of samples.
        transform: Applied to each batch on a background thread. Its result is delivered.
        sampler: This rank's sample ids, which are grouped into batches of the recipe's size.
        batch_sampler: This rank's batches as lists of ids. Replaces the recipe's order.
        timeout: Seconds to wait while no server answers.
        key: A client key file from `feedline keygen`. Defaults to FEEDLINE_KEY.
        server_options: Settings for the private server, named like `feedline serve`'s flags.
        prefetch: The number of batches to request ahead. The default keeps the servers busy.
        shared_memory: If False, batches are sent over the socket even on the same host.
        compact: If True, the server sends images as uint8, and the client normalizes them to the
            values that the server would have produced. The default is True if shared memory is not
            in use or PyTorch's `device=` will finish the images.
        keep_shapes: Keep the rows of skipped bad samples, with `batch.mask` False for each.
    """

    def __init__(
        self,
        recipe: Recipe | str,
        server: ServerSpec | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        start_epoch: int = 0,
        repeat: int | None = 1,
        output: Output | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        timeout: float = 60.0,
        key: str | os.PathLike[str] | None = None,
        server_options: Mapping[str, Any] | None = None,
        prefetch: int | None = None,
        shared_memory: bool = True,
        compact: bool | None = None,
        keep_shapes: bool = False,
        **unknown: NoReturn,
    ) -> None:
        refuse_unknown_arguments(unknown, Loader)
        if isinstance(recipe, str):
            recipe = named_recipe(recipe, server, key=key, timeout=timeout)
        if not isinstance(recipe, Recipe):
            raise RecipeError(
                f"A Loader takes a Recipe, but got a {type(recipe).__name__}. "
                "Create a recipe first, for example presets.imagenet_train(path, batch_size=64)."
            )
        self.recipe = self._original_recipe = recipe
        self.repeat = None if repeat is None else check_int("repeat, unless None,", repeat, 1)
        self.output = WHOLE_SAMPLE if output is None and recipe.gives_whole_samples else output
        self.collate_fn = collate_fn
        self.transform = transform
        self._prefetch = None if prefetch is None else check_int("prefetch", prefetch)
        self._options = ConnectionOptions.from_arguments(
            server, server_options, timeout, shared_memory, key, compact
        )
        self._batch_sampler = as_batch_sampler(recipe, sampler, batch_sampler)
        if recipe.batch_size is not None or batch_sampler is not None:
            warn_if_random_per_batch(transform)
        note_initial_epoch(find_epoch_sampler(self._batch_sampler))
        self._keep_shapes = keep_shapes
        self._is_made_in_worker = dataloader_workers() > 0
        self._rank_arguments = (rank, world_size)
        self._image_size: Size | None = None
        self._loaded_identity: RunIdentity | None = None
        self._tracker = PassTracker(check_int("start_epoch", start_epoch), self.repeat)
        self._stats, self._error_budget = Stats(recipe), ErrorBudget(recipe)
        self._cached_info: DatasetInfo | None = None
        self._info_is_current = False
        self._cached_order: Order | None = None
        self._cached_identity: RunIdentity | None = None
        self._reset_process_state()
        register_recipe(recipe)

    def __iter__(self) -> Iterator[Any]:
        """Start a pass. `set_epoch` can still change its epoch until the first `next()`."""
        return self._run_pass(self._tracker.clock)

    def __len__(self) -> int:
        """The number of batches that this rank gets in one epoch."""
        return self._start().schedule.steps_per_epoch()

    def __bool__(self) -> bool:
        return True

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def rank(self) -> int:
        """This process's rank, from 0 to `world_size - 1`."""
        return self._ranks().rank

    @property
    def world_size(self) -> int:
        """The number of ranks that each epoch is sharded over."""
        return self._ranks().world_size

    @property
    def num_samples(self) -> int:
        """The number of samples in an epoch, over all ranks."""
        return self._order().count

    @property
    def rank_samples(self) -> int:
        """The number of rows that this rank gets in an epoch."""
        return self._start().schedule.rows_per_epoch()

    @property
    def classes(self) -> list[str] | None:
        """The class names, indexed by label, or None if the source does not name its classes."""
        names = self._dataset_info().classes
        return None if names is None else [text_of(name) for name in names]

    @property
    def num_classes(self) -> int | None:
        """The number of classes, or None if the source does not know it."""
        return self._dataset_info().num_classes

    @property
    def fields(self) -> dict[str, FieldSpec]:
        """Each field's dtype and the shape of one sample, by field name."""
        return {spec.name: spec for spec in self._dataset_info().fields}

    @property
    def epoch(self) -> int:
        """The epoch that the next pass starts in."""
        return self._tracker.epoch

    @property
    def steps(self) -> int:
        """The number of batches delivered since the loader was created or a state was loaded."""
        return self._tracker.followed.steps

    @property
    def upcoming_steps(self) -> int | None:
        """The number of batches in the next pass, or None if it is endless or unknown."""
        return self._start().schedule.remaining_steps(self._tracker.next_start())

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at `epoch`.

        If a loaded state is partway through that epoch, the pass resumes from the state instead.
        """
        self._tracker.set_epoch(check_int("An epoch", epoch))

    def set_size(self, size: Size | None) -> None:
        """Change the image size from the next pass on. None restores the recipe's size.

        Other sizes in the recipe scale in proportion. The position in the epoch does not change.
        """
        original = self._original_recipe
        recipe = original if size is None else with_image_size(original, size)
        with self._lock():
            if recipe != self.recipe:
                # Keep the old connection open until the next pass: a running pass may be using it,
                # and closing it now would stop a private server.
                self._retire_connection()
                self._info_is_current = False
            self.recipe, self._image_size = recipe, size and Resize(size).size

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """A JSON-safe checkpoint of the loader's position after the batches delivered so far.

        If the framework reads ahead of training, pass the number of batches trained on as `steps`.
        """
        identity = self._loaded_identity or self._identity()
        with lock:
            is_counted = steps is None and self._training.is_active
            cursor = self._training.cursor if is_counted else self._tracker.cursor_to_save(steps)
        return write_state(cursor, identity, self._image_size)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Make the next pass resume from a `state_dict()`, at any world size or batch size.

        Raises `StateError` if the state is for other data or another recipe, unless `strict=False`.
        """
        recipe, identity = self._original_recipe, self._identity()
        cursor, size, self._loaded_identity = read_state(
            state, recipe, identity, strict, self.num_samples
        )
        self._tracker.restore(cursor)
        if size != self._image_size:
            self.set_size(size)

    def rewind(self, steps: int) -> None:
        """Make the next pass resume just after the first `steps` batches that were delivered."""
        self._tracker.rewind(steps)

    def peek(self) -> Any:
        """The first batch that the next `for` loop will give.

        The loader's position does not change, so one rank can call this without the others.
        """
        if is_generator(self._batch_sampler) and self._tracker.followed.is_running:
            raise RecipeError(
                "The sampler is a generator, so peek() would take its batch from the running loop. "
                "Call peek() before the loop, or pass a sampler whose __iter__ starts again."
            )
        return self._deliver(self._start().peek())

    def sample(self, index: int) -> Any:
        """Fetch the sample at `index` in the source's order. The loader's position is unchanged."""
        reader, collate = self._start_indexing()
        if not -(count := self._order().selection.count) <= index < count:
            raise IndexError(f"There is no sample {index}: the loader has {count}, counted from 0.")
        rows, reply = reader.read(self.epoch, range(count)[index])
        # The sample belongs to no epoch, so it does not count against the error budget.
        for bad in reply.bad:
            self._stats.counts["bad_samples"] += 1
            warn(f"Replaced the bad sample {describe_bad_sample(bad)}")
        collate = dataclasses.replace(collate, output=self.output)
        return collate(Step(rows, np.ones(1, bool), Cursor.start_of(0)), reply)

    def stats(self) -> dict[str, Any]:
        """Batch and sample counts, the seconds per stage, and a `"verdict"` on the bottleneck."""
        return self._stats.report()

    def close(self) -> None:
        """Disconnect from the servers. Batches stay valid, and the next use reconnects."""
        with self._rlock:
            self._retire_connection()
            self._retired.close()

    # Hooks for the adapters. `_to_tensor` and the uploader must not hold a reference to the
    # loader, or the loader is never collected.

    _read_ahead_steps = 0
    """How far the framework is expected to read ahead of the script."""

    def _framework_ranks(self) -> Ranks | None:
        return torch_ranks()

    def _find_store(self) -> Store | None:
        """The key-value store of the ranks that the data is sharded over, if they have one."""
        return find_store(self._ranks())

    def _start_training(self, epoch: int, steps_per_epoch: int | None) -> None:
        """Start counting trained steps. A framework's callback passes the trainer's `epoch`."""

        def start_of_epoch() -> Cursor:
            schedule = self._start().schedule
            steps_per_pass = schedule.remaining_steps(Cursor.start_of(0))
            is_longer = self.repeat is None or (steps_per_epoch or 0) > (steps_per_pass or math.inf)
            if epoch and steps_per_epoch and is_longer:
                with suppress(TypeError):  # The sampler has no length.
                    return schedule.cursor_after(epoch * steps_per_epoch)
            return Cursor.start_of(epoch * (self.repeat or 1))

        self._training.start(epoch, start_of_epoch)

    @staticmethod
    def _to_tensor(array: Any) -> Any:
        return array

    def _uploader(self) -> Upload | None:
        """A function that moves a batch to a device. It runs on the transform thread."""
        return None

    def _gpu_uuid(self) -> str | None:
        """The UUID of the GPU that batches go to. The loader prefers a server on that GPU."""
        return None

    def _deliver(self, batch: Any) -> Any:
        """Convert a batch just before it is yielded. Runs on the trainer's thread."""
        return batch

    # State that belongs to one process. A forked or copied loader builds its own.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _PROCESS_STATE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if is_old_loader(state):
            restore_old_loader(self, state)
        else:
            vars(self).update(state)
            self._reset_process_state()

    def _reset_process_state(self) -> None:
        self._pid = os.getpid()
        self._rlock = threading.RLock()
        self._first_ranks: Ranks | None = None
        self._pool: ServerPool | None = None
        self._close_pool: Callable[[], object] | None = None
        self._prefetcher: Prefetcher | None = None
        self._indexed: tuple[IndexedReader, Collator] | None = None
        self._cached_listing: Listing | None = None
        self._retired = ExitStack()
        self._consistency: ConsistencyCheck | None = None
        self._tracker = copy.copy(self._tracker)
        self._training = TrainingProgress(self._tracker)

    def _reset_if_forked(self) -> None:
        if self._pid != os.getpid():
            self._reset_process_state()

    def _lock(self) -> threading.RLock:
        self._reset_if_forked()
        return self._rlock

    def _retire_connection(self) -> None:
        """Stop using the connection. It stays open until `_retired` is closed."""
        if self._close_pool is not None:
            self._retired.callback(self._close_pool)
        if self._prefetcher is not None:
            self._retired.callback(self._prefetcher.close)
        self._pool = self._prefetcher = self._indexed = self._close_pool = None

    def _retire_failed_connection(self) -> None:
        """Drop a failed connection so that the next use retries: the cause may be fixed by now."""
        if self._pool is not None and self._pool.has_failed:
            self._retire_connection()

    # Parts that are built at first use.

    def _run_pass(self, created_at: int) -> Iterator[Any]:
        if dataloader_workers():
            check_use_in_worker(
                self.world_size,
                self._framework_ranks(),
                is_made_in_worker=self._is_made_in_worker,
                has_sampler=self._batch_sampler is not None,
                has_own_epoch=self._tracker.set_position is not None,
            )
        self._warn_if_look_moved_sampler()
        prefetcher = self._start()
        with self._lock():
            # Close retired connections, unless a loop that began before `set_size` may be using
            # one.
            loop = self._tracker.open_loop or self._tracker.followed
            if not loop.is_running:
                self._retired.close()
            self._consistency = self._consistency or self._make_consistency_check()
        yield from prefetcher.run_pass(created_at, self._consistency, self._deliver)

    def _warn_if_look_moved_sampler(self) -> None:
        """Warn if reading one batch, as in `next(iter(loader))`, used up a sampler's epoch.

        The consistency check between ranks skips loaders with a sampler, so it cannot catch this.
        """
        has_epoch_sampler = find_epoch_sampler(self._batch_sampler) is not None
        if self._tracker.has_look_used_an_epoch and has_epoch_sampler and self.world_size > 1:
            warn(
                "An iterator that gave one batch has used up an epoch of this rank's sampler. "
                "Unless every rank did the same, their shards now overlap, even if the script "
                "calls sampler.set_epoch(). Use loader.peek() instead, or call loader.set_epoch()."
            )

    def _make_consistency_check(self) -> ConsistencyCheck | None:
        # The check uses the process group's key-value store. A DataLoader worker inherits its
        # parent's connection to that store, and must not use it.
        if self.world_size == 1 or self._batch_sampler is not None or dataloader_workers():
            return None
        if (store := self._find_store()) is None:
            return None
        identity, varies = self._identity(), self._order().varies_by_epoch
        return ConsistencyCheck(
            self.rank, store, self.recipe, identity, varies, self._read_ahead_steps
        )

    def _find_ranks(self) -> Ranks:
        rank, world_size = self._rank_arguments
        rank = None if rank is None else check_int("rank", rank)
        world_size = None if world_size is None else check_int("world_size", world_size, 1)
        return find_ranks(rank, world_size, self._framework_ranks())

    def _ranks(self) -> Ranks:
        self._reset_if_forked()
        ranks = self._find_ranks()
        if self._first_ranks not in (None, ranks):
            raise StateError(
                f"This loader was first used as {self._first_ranks}, and now finds {ranks}. Start "
                "the process group before iterating or calling len(), or pass rank= and "
                "world_size=."
            )
        self._first_ranks = ranks
        return ranks

    def _connect(self) -> ServerPool:
        with self._lock():
            self._retire_failed_connection()
            if self._pool is None:
                ranks, gpu = self._find_ranks(), self._gpu_uuid()
                pool = ServerPool(self._options, self.recipe, ranks, self._cached_info, gpu)
                close_pool = weakref.finalize(self, pool.close)
                try:
                    info = pool.wait(pool.dataset)
                except BaseException:
                    close_pool()
                    raise
                self._pool, self._close_pool = pool, close_pool
                self._cached_info, self._info_is_current = info, True
                for message in info.warnings:
                    warn(message)
            return self._pool

    def _dataset_info(self) -> DatasetInfo:
        if not self._info_is_current:
            self._connect()
        assert self._cached_info is not None
        return self._cached_info

    def _order(self) -> Order:
        if self._cached_order is None:
            self._cached_order = Order(self.recipe, self._dataset_info())
        return self._cached_order

    def _listing(self) -> Listing:
        if self._cached_listing is None:
            info, ids = self._dataset_info(), self._order().selection.all_ids()
            connect = functools.partial(
                ServerPool,
                dataclasses.replace(self._options, shared_memory=False),
                ranks=self._find_ranks(),
                preferred_gpu=self._gpu_uuid(),
            )
            self._cached_listing = Listing(self.recipe, info, ids, connect)
        return self._cached_listing

    def _identity(self) -> RunIdentity:
        if self._cached_identity is None:
            self._cached_identity = RunIdentity.from_recipe(
                self._original_recipe, self._dataset_info(), self._batch_sampler is not None
            )
        return self._cached_identity

    def _uses_recipe_batch_size(self) -> bool:
        return isinstance(self._batch_sampler, BatchedSampler | None)

    def _collator(self, recipe: Recipe, **options: Any) -> Collator:
        legend = Legend(recipe.fields, self.classes)
        return Collator(
            recipe, self.fields, legend, self._to_tensor, self.output, self._keep_shapes, **options
        )

    def _start(self) -> Prefetcher:
        ranks = self._ranks()
        with self._lock():
            self._retire_failed_connection()
            if self._prefetcher is None:
                self._prefetcher = self._make_prefetcher(ranks)
            return self._prefetcher

    def _start_indexing(self) -> tuple[IndexedReader, Collator]:
        with self._lock():
            pool = self._connect()
            if self._indexed is None:
                grouper = Grouper(pool, self.recipe, self.fields, unbatched=True)
                self._indexed = (
                    IndexedReader(grouper, self._order().selection, self._prefetch),
                    self._collator(self.recipe.replace(on_error="replace"), unbatched=True),
                )
            return self._indexed

    def _make_schedule(self, order: Order, ranks: Ranks) -> Schedule:
        if self._batch_sampler is None:
            return self._recipe_schedule(self.repeat)
        return SamplerSchedule(self._batch_sampler, order, ranks, self.repeat)

    def _recipe_schedule(self, repeat: int | None) -> Schedule:
        if self.recipe.has_bucketed_batches:
            buckets = np.frombuffer(self._dataset_info().per_sample.buckets, np.uint8)
            return BucketSchedule(self.recipe, self._order(), buckets, self._ranks(), repeat)
        return RecipeSchedule(self.recipe, self._order(), self._ranks(), repeat)

    def _make_prefetcher(self, ranks: Ranks) -> Prefetcher:
        upload = self._uploader()  # First, because it settles which GPU `_gpu_uuid` names.
        pool, order = self._connect(), self._order()
        collate = self._collator(
            self.recipe,
            unbatched=self.recipe.batch_size is None and self._uses_recipe_batch_size(),
            collate_fn=self.collate_fn,
            transform=self.transform,
            upload=upload,
        )
        schedule = self._make_schedule(order, ranks)
        self._error_budget.rank_samples = order.count // ranks.world_size
        return Prefetcher(
            pool, schedule, collate, self._tracker, self._stats, self._error_budget, self._prefetch
        )
