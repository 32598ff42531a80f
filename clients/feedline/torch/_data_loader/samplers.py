"""Running a script's sampler as PyTorch does, and recording what a resume needs to repeat it."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch

from feedline._distributed.ranks import Ranks
from feedline._sampling.schedule import Step
from feedline._sampling.user_sampler import POSITIONS_PER_RANK, SamplerSchedule
from feedline._warnings import warn
from feedline_protocol.errors import RecipeError, StateError
from feedline_protocol.keyed import Ids

_MAX_WRAPPERS = 8
# The attributes of PyTorch's DistributedSampler, and those of Accelerate's BatchSamplerShard.
_RANK_ATTRIBUTES = (("rank", "num_replicas"), ("process_index", "num_processes"))
_MAX_EPOCHS_KEPT = 16


def wrapped(sampler: Any) -> list[Any]:
    """The sampler and those inside it, outermost first. Empty for None."""
    found: list[Any] = []
    while sampler is not None and len(found) < _MAX_WRAPPERS:
        found.append(sampler)
        sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return found


def ranks_of(samplers: Sequence[Any]) -> Ranks | None:
    """The ranks that a sampler shards over, if it shows them."""
    for sampler, names in itertools.product(samplers, _RANK_ATTRIBUTES):
        rank, count = (getattr(sampler, name, None) for name in names)
        if isinstance(rank, int) and isinstance(count, int):
            return Ranks(rank, count)
    return None


class _EpochStart(msgspec.Struct, omit_defaults=True):
    """What decided a sampler's order in one epoch."""

    generator: bytes = b""
    """The state of the generator that the sampler drew from, if it drew."""
    epoch: int | None = None
    """The sampler's own `epoch`."""
    rank: int | None = None
    first_batch: int | None = None
    """A checksum of that rank's first batch."""


class SamplerRecord:
    """Remembers how each recent epoch began, so that a resumed epoch gets the same order."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._starts: dict[int, _EpochStart] = {}
        self._resumed: tuple[int, _EpochStart] | None = None

    # These are looked up at each use, because Accelerate swaps the inner sampler of a new loader.

    @property
    def _with_epoch(self) -> Any:
        return next((each for each in wrapped(self._sampler) if hasattr(each, "set_epoch")), None)

    @property
    def _generator(self) -> torch.Generator | None:
        generators = (getattr(each, "generator", None) for each in wrapped(self._sampler))
        return next((each for each in generators if isinstance(each, torch.Generator)), None)

    def set_epoch(self, epoch: int) -> None:
        if self._with_epoch is not None:
            self._with_epoch.set_epoch(epoch)

    def save(self, running_epoch: int | None) -> dict[str, Any]:
        """The start of the running epoch. Between epochs, the state of the sampler's generator."""
        if running_epoch in self._starts:
            return dict(msgspec.to_builtins(self._starts[running_epoch]))
        generator = _state_of(self._generator) if self._generator else b""
        return dict(msgspec.to_builtins(_EpochStart(generator)))

    def load(self, epoch: int, saved: Mapping[str, Any]) -> None:
        try:
            start = msgspec.convert(saved, _EpochStart)
        except msgspec.ValidationError as error:
            raise StateError(f"The sampler's part of the state is malformed: {error}.") from None
        if self._generator and start.generator:
            _set_state(self._generator, start.generator)
        self._starts, self._resumed = {}, None
        if start.first_batch is not None:
            self._starts, self._resumed = {epoch: start}, (epoch, start)

    def first_step(self, epoch: int, rank: int, steps: Iterator[Step]) -> Step:
        """Start an epoch. PyTorch's samplers draw their order when the first id is read."""
        resumed = self._resumed[1] if self._resumed and self._resumed[0] == epoch else None
        if resumed and resumed.epoch is not None:
            # Set only now, because a trainer may have given the sampler another epoch since.
            self.set_epoch(resumed.epoch)
        own_epoch = getattr(self._with_epoch, "epoch", None)
        generator = self._generator or torch.default_generator
        # The script restores the global generator itself, so it is only borrowed here.
        with torch.random.fork_rng([], enabled=bool(resumed and resumed.generator)):
            if resumed and resumed.generator:
                _set_state(generator, resumed.generator)
            before = _state_of(generator)
            step = next(steps)
            has_drawn = _state_of(generator) != before
        checksum = zlib.crc32(step.rows[:, 2].tobytes())
        if resumed and resumed.rank == rank and resumed.first_batch != checksum:
            warn(
                f"The sampler's order in epoch {epoch} is not the one that the state was saved in, "
                "so the rest of this epoch may miss or repeat samples. Resume with the same batch "
                "size and world size, and make the order depend only on the sampler's epoch."
            )
        own_epoch = own_epoch if isinstance(own_epoch, int) else None
        self._starts[epoch] = _EpochStart(before * has_drawn, own_epoch, rank, checksum)
        self._starts.pop(epoch - _MAX_EPOCHS_KEPT, None)
        self._resumed = None
        return step


@dataclass
class TorchSchedule(SamplerSchedule):
    record: SamplerRecord = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._epoch_sampler = None  # As in PyTorch, only the script calls `set_epoch`.

    def _to_sample_ids(self, batch: Any) -> Ids:
        try:
            return super()._to_sample_ids(batch)
        except RecipeError:
            raise RecipeError(
                f"Feedline reads each sample by one integer from 0 to "
                f"{self.order.selection.count - 1}, but the sampler's indices for a batch are "
                f"{batch!r:.200}. Pass a BatchSampler as batch_sampler=, not as sampler=. For "
                "other indices, such as tuples, use torch.utils.data.DataLoader."
            ) from None

    def _epoch_steps(self, first_epoch: int, epoch: int) -> Iterator[Step]:
        steps = super()._epoch_steps(first_epoch, epoch)
        rank, world_size = self.ranks
        for step in itertools.chain([self.record.first_step(epoch, rank, steps)], steps):
            # A DistributedSampler gives each rank every nth sample of one order. With its position
            # in that order, a sample gets the same augmentation at any world size.
            positions = step.rows[:, 1]
            positions[:] = (positions - rank * POSITIONS_PER_RANK) * world_size + rank
            yield step


def _state_of(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def _set_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.from_numpy(np.frombuffer(state, np.uint8).copy()))
