"""A loader that `fit`, `evaluate` and `predict` take on Keras's PyTorch and JAX back ends."""

import sys
from collections.abc import Iterator
from typing import Any

import keras

# The public base class, PyDataset, reads batches by index and in a random order of its own. That
# leaves nothing to prefetch, and allows no short epoch after a resume.
from keras.src.trainers.data_adapters.generator_data_adapter import GeneratorDataAdapter
from keras.src.trainers.epoch_iterator import EpochIterator

from feedline._distributed.ranks import Ranks, jax_ranks
from feedline._keras.loader import KerasLoader
from feedline._transport.discovery import ServerSpec
from feedline_protocol.errors import RecipeError
from feedline_protocol.recipe import Recipe


class _Loader(KerasLoader):
    def _framework_ranks(self) -> Ranks | None:
        # With model parallelism, several processes must load the same samples.
        if (split := keras.distribution.distribution()) and split.num_processes > 1:
            return Ranks(split.data_shard_id, split.num_data_shards)
        return jax_ranks() if keras.backend.backend() == "jax" else super()._framework_ranks()


class Dataset(GeneratorDataAdapter):  # type: ignore[misc]
    """The base class converts the batches of `generator()` for the back end."""

    def __init__(self, loader: KerasLoader) -> None:
        self.loader = loader
        self.peek = loader.peek
        self.state_dict = loader.state_dict
        self.load_state_dict = loader.load_state_dict

    def generator(self) -> Iterator[Any]:
        return map(_plain, self.loader)

    __iter__ = generator

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def num_batches(self) -> int | None:
        # Keras reads this first, where it would drop these arguments of `fit` without a word.
        arguments = sys._getframe(1).f_locals
        is_keras = isinstance(arguments.get("self"), EpochIterator)
        for name in ("y", "sample_weight", "class_weight"):
            if is_keras and arguments.get(name) is not None:
                raise RecipeError(
                    f"Keras would ignore {name}= for this data set. Deliver the values in each "
                    "batch, as (inputs, targets, weights), with output= or transform=."
                )
        return self.loader.steps_per_pass


def dataset(recipe: Recipe | str, server: ServerSpec | None = None, **options: Any) -> Dataset:
    """Batches for `fit`, `evaluate` and `predict`. Each iterator over them runs a new epoch.

    Takes the arguments of `feedline.Loader`. The result also has the attributes `loader`, `peek`,
    `state_dict` and `load_state_dict`.
    """
    return Dataset(_Loader(recipe, server, **options))


def _plain(batch: Any) -> Any:
    """Keras would take a `Batch`, which is not a dict, for a single array."""
    return dict(batch) if hasattr(batch, "keys") else batch
