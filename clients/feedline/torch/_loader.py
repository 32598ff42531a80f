"""A replacement for `torch.utils.data.DataLoader`."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

import feedline
from feedline._batch.collate import Upload
from feedline._distributed.stores import Store, TorchStore
from feedline._distributed.workers import dataloader_workers
from feedline._transport.discovery import ServerSpec
from feedline._warnings import warn
from feedline.torch import _accelerate
from feedline.torch._upload import PendingUpload, Uploader
from feedline_protocol import ops
from feedline_protocol.errors import RecipeError
from feedline_protocol.recipe import Recipe

# A `loader.dataset` or `loader.sampler` that release 0.1.0 pickled names its class in that module.
sys.modules["feedline.torch._views"] = sys.modules[__name__]


@dataclass(frozen=True)
class DatasetView:
    """The parts of a DataLoader's `dataset` that training scripts use."""

    _loader: "Loader"

    def __len__(self) -> int:
        return self._loader.num_samples

    def __getitem__(self, index: int) -> Any:
        sample = self._loader.sample(index)
        # Counted afterwards, because a `for` loop ends by reading past the last sample.
        self._loader._count_sample_read()
        return sample

    @property
    def classes(self) -> list[str] | None:
        return self._loader.classes

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes or ())}

    @property
    def targets(self) -> list[Any]:
        """The label of each sample, by index. No image is decoded."""
        return self._loader._listing().targets

    @property
    def samples(self) -> list[tuple[str, Any]]:
        """The path and the label of each sample, by index. A sample in a shard has its name."""
        return self._loader._listing().samples

    imgs = samples


@dataclass(frozen=True)
class SamplerView:
    """The parts of a DataLoader's `sampler` that training scripts use."""

    _loader: feedline.Loader

    def __len__(self) -> int:
        return self._loader.rank_samples

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


class Loader(feedline.Loader):
    """Iterates over batches of PyTorch tensors, which share the server's memory.

    Takes the arguments of `feedline.Loader`. With `device`, each batch is uploaded, normalized,
    erased and mixed there while the trainer works on the previous batch. `process_group` is the
    data-parallel process group, or that dimension of a device mesh: the data is sharded over its
    ranks alone.
    """

    def __init__(
        self,
        recipe: Recipe | str,
        server: ServerSpec | None = None,
        *,
        device: torch.device | str | int | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        # Only the group's ranks are kept, because a group cannot be pickled.
        self._group_members = None
        if process_group is not None:
            if options.get("rank") is not None or options.get("world_size") is not None:
                raise RecipeError("Pass process_group, or rank and world_size, but not both.")
            self._group_members = members = _members_of(process_group)
            options["rank"] = members.index(torch.distributed.get_rank())
            options["world_size"] = len(members)
        super().__init__(recipe, server, **options)
        self.device = None if device is None else torch.device(device)
        # User code and single samples need final images on the host, which the server makes faster.
        is_unbatched = self.recipe.batch_size is None and self._uses_recipe_batch_size()
        is_needed_on_host = self.collate_fn or self.transform or is_unbatched
        on_device = self._has_uploader() and not is_needed_on_host
        # A device that compiles its work, as XLA does, would compile again for every new box.
        can_edit = self.device is not None and self.device.type in ("cuda", "cpu")
        self._options = replace(
            self._options, normalizes_on_device=on_device, edits_on_device=on_device and can_edit
        )
        self.trained_steps: int | None = None
        """If set, the default for the `steps` argument of `state_dict()`."""
        self._ignore_set_epoch = False
        self._sample_reads: Counter[int] = Counter()

    def set_epoch(self, epoch: int) -> None:
        if not self._ignore_set_epoch:
            super().set_epoch(epoch)

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        return super().state_dict(self.trained_steps if steps is None else steps)

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        super().load_state_dict(state, strict=strict)
        self.trained_steps = None

    @property
    def dataset(self) -> DatasetView:
        """A view of the samples, with `len()`, indexing, `classes`, `targets` and `samples`."""
        return DatasetView(self)

    @property
    def sampler(self) -> SamplerView:
        """A view with `set_epoch()`, whose length is this rank's number of samples per epoch."""
        return SamplerView(self)

    @property
    def batch_sampler(self) -> Any:
        """The `batch_sampler` argument, the `sampler` argument grouped into batches, or None."""
        # Accelerate reads this just before it builds another loader from this loader's parts.
        _accelerate.watch(self)
        return self._batch_sampler

    @property
    def batch_size(self) -> int | None:
        """The recipe's batch size, or None with a `batch_sampler`."""
        return self.recipe.batch_size if self._uses_recipe_batch_size() else None

    @property
    def drop_last(self) -> bool:
        """Whether an epoch's incomplete last batch is dropped."""
        return self.recipe.last_batch == "drop"

    def _has_parts(self, dataset: Any, batch_sampler: Any) -> bool:
        is_own = isinstance(dataset, DatasetView) and dataset._loader is self
        return is_own and batch_sampler is self._batch_sampler

    def _iterate(self, skipped: int) -> Iterator[Any]:
        if skipped:
            _accelerate.skip_batches(self, skipped)
        return iter(self)

    def _count_sample_read(self) -> None:
        """Warn if a script seems to train on `dataset`, whose augmentations are fixed per epoch."""
        self._sample_reads[self.epoch] += 1
        is_reread = self._sample_reads[self.epoch] > self.num_samples
        if (is_reread or dataloader_workers()) and _is_random(self.recipe):
            warn(
                "loader.dataset gives the same crops and augmentations in every pass, until the "
                "loader's epoch changes. Iterate over the loader itself, which is also "
                "faster, or call loader.set_epoch() before each pass."
            )

    def _find_store(self) -> Store | None:
        return TorchStore(self._group_members) if self._group_members else super()._find_store()

    @staticmethod
    def _to_tensor(array: Any) -> Any:
        return torch.from_numpy(np.asarray(array))

    def _has_uploader(self) -> bool:
        """On the CPU, the server finishes images unless the trainer asks for compact batches."""
        return self.device is not None and (
            self.device.type != "cpu" or bool(self._options.compact)
        )

    def _uploader(self) -> Upload | None:
        return Uploader(self.device) if self.device and self._has_uploader() else None

    def _gpu_uuid(self) -> str | None:
        if self.device is None or self.device.type != "cuda":
            return None
        # A script may read `classes` before it forks its ranks or calls `torch.cuda.set_device`.
        # Asking now would break the fork, and name GPU 0 on every rank.
        index: int | None = self.device.index
        if index is None and not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return None
        try:
            return str(torch.cuda.get_device_properties(self.device).uuid)
        except (AssertionError, AttributeError, RuntimeError):
            # There is no such GPU, this PyTorch is too old to report UUIDs, or this is a forked
            # process, which cannot use CUDA. Any server will do.
            return None

    def _deliver(self, batch: Any) -> Any:
        return batch.wait() if isinstance(batch, PendingUpload) else batch


def _members_of(group: Any) -> list[int]:
    """The global ranks of a process group, or of a device mesh with one dimension."""
    if hasattr(group, "get_group"):
        if group.ndim != 1:
            raise RecipeError(
                f"process_group is a device mesh with {group.ndim} dimensions. Pass only the "
                'data-parallel one, such as mesh["dp"]. If there are several, flatten them.'
            )
        group = group.get_group()
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise RecipeError(
            f"process_group must be a process group that this rank is in, or a device mesh, but "
            f"is {group!r}."
        )
    return torch.distributed.get_process_group_ranks(group)


def _is_random(recipe: Recipe) -> bool:
    others = (ops.ColorJitter, ops.GaussianBlur, ops.TrivialAugmentWide, ops.Noise)
    used = [op for field in recipe.fields for op in field.ops]
    return any(type(op).__name__.startswith("Rand") or isinstance(op, others) for op in used)
