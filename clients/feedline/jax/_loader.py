"""A loader whose batches are JAX arrays, on a device or sharded over a mesh."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import feedline
from feedline._batch.batch import Batch
from feedline._batch.collate import Upload
from feedline._distributed.ranks import Ranks, jax_ranks
from feedline._transport.discovery import ServerSpec
from feedline._transport.shared_memory import MappedSlot
from feedline_protocol.errors import BatchError, RecipeError
from feedline_protocol.recipe import Recipe

# Only the fields cross `jit`. Names and ids differ in every batch, and would make it compile again.
jax.tree_util.register_pytree_with_keys(
    Batch,
    lambda batch: ([(jax.tree_util.DictKey(name), batch[name]) for name in batch], tuple(batch)),
    lambda names, values: Batch(dict(zip(names, values, strict=True))),
)


class Loader(feedline.Loader):
    """Iterates over batches of JAX arrays, which are placed while the previous step runs.

    Takes the arguments of `feedline.Loader`. `collate_fn` and `transform` work on NumPy arrays.

    Args:
        device: The device for all arrays. By default, JAX chooses.
        sharding: A `NamedSharding` whose first axis is the batch's. If its mesh spans several
            processes, each loads the recipe's `batch_size` rows of the global arrays.
    """

    def __init__(
        self,
        recipe: Recipe | str,
        server: ServerSpec | None = None,
        *,
        device: Any = None,
        sharding: Any = None,
        **options: Any,
    ) -> None:
        if device is not None and sharding is not None:
            raise RecipeError("Pass device or sharding, but not both.")
        self.device = sharding if device is None else device
        kinds = (jax.Device, NamedSharding, jax.sharding.SingleDeviceSharding)
        if not (self.device is None or isinstance(self.device, kinds)):
            raise RecipeError(
                "Batches go to a device, such as jax.devices()[0], or to a NamedSharding, such as "
                f'NamedSharding(mesh, PartitionSpec("data")), but not to {self.device!r}.'
            )
        super().__init__(recipe, server, **options)
        self._keep_shapes |= self._splits_batches()

    def _splits_batches(self) -> bool:
        return isinstance(self.device, NamedSharding) and len(_all_shards(self.device)) > 1

    def _framework_ranks(self) -> Ranks | None:
        if not isinstance(self.device, NamedSharding) or self.device.is_fully_addressable:
            return jax_ranks()
        # Processes that hold the same rows, as in model parallelism, must load the same samples.
        shards = _shards_by_process(self.device)
        groups = sorted({tuple(sorted(each)) for each in shards.values()})
        return Ranks(groups.index(tuple(sorted(shards[jax.process_index()]))), len(groups))

    def _uploader(self) -> Upload:
        if self._splits_batches() and self._uses_recipe_batch_size():
            self._check_batches_split_evenly()
        return Uploader(self.device)

    def _check_batches_split_evenly(self) -> None:
        """Raise now, rather than at the last step of the first epoch."""
        size, last_batch = self.recipe.batch_size or 1, self.recipe.last_batch
        if size % (shards := len(_shards_by_process(self.device)[jax.process_index()])):
            raise RecipeError(
                f"The sharding splits this process's batch into {shards} parts, so batch_size must "
                f"be a multiple of {shards}, but is {self.recipe.batch_size}."
            )
        is_bucketed = self.recipe.has_bucketed_batches
        if is_bucketed and self.world_size > 1 and not self.device.is_fully_addressable:
            raise RecipeError(
                "With AspectBuckets the processes' batches differ in size, so they cannot form "
                "one array. Pass a sharding over this process's own devices."
            )
        epochs = {"partial": 1, "wrap": self.repeat or 0}.get(last_batch, 0)
        if epochs and (is_bucketed or epochs * self.num_samples % (size * self.world_size)):
            raise RecipeError(
                f"With last_batch={last_batch!r} the last batch is short, and may not split evenly "
                'over the devices. Use last_batch="pad" and the batch\'s mask, or "drop".'
            )


@dataclass(frozen=True)
class Uploader:
    """JAX holds on to each NumPy array while it reads it, so the server cannot reuse its slot."""

    device: Any

    def __call__(self, batch: Any, slots: Sequence[MappedSlot] = ()) -> Any:
        return jax.tree.map(self._place, batch, is_leaf=lambda value: isinstance(value, Batch))

    def _place(self, value: Any) -> Any:
        if isinstance(value, Batch):
            return value.with_fields({name: self(column) for name, column in value.items()})
        if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind in "OSU":
            return value
        _check_integers_fit(value)
        if not isinstance(self.device, NamedSharding):
            return jax.device_put(value, self.device)
        # Labels have fewer axes than images.
        sharding = self.device.update(spec=PartitionSpec(*self.device.spec[: value.ndim]))
        try:
            return jax.make_array_from_process_local_data(sharding, np.asarray(value))
        except ValueError as error:
            raise BatchError(
                f"An array of shape {value.shape} cannot be split as {sharding.spec}. Every batch "
                "needs the same number of rows, and a ragged field must end with Pad()."
            ) from error


def _check_integers_fit(values: Any) -> None:
    """JAX would silently keep only the low 32 bits."""
    dtype = jax.dtypes.canonicalize_dtype(values.dtype)
    is_narrowed = dtype != values.dtype and dtype.kind in "iu"
    if is_narrowed and (changed := values[values.astype(dtype) != values]).size:
        raise BatchError(
            f"The batch holds the number {changed[0]}, which does not fit in JAX's {dtype}. Leave "
            'that field out of output=, or call jax.config.update("jax_enable_x64", True).'
        )


def _shards_by_process(sharding: Any) -> dict[int, set[int]]:
    """For each process, where the parts of the batch axis start that its devices hold."""
    batch_axis = sharding.update(spec=PartitionSpec(*sharding.spec[:1]))
    shards = defaultdict(set)
    for device, (rows,) in batch_axis.devices_indices_map((sharding.mesh.size,)).items():
        shards[device.process_index].add(rows.start or 0)
    return shards


def _all_shards(sharding: Any) -> set[int]:
    return set().union(*_shards_by_process(sharding).values())
