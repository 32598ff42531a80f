"""Opens the loaders and batches that release 0.1.0 pickled, whose private classes have moved."""

import dataclasses
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from feedline._checkpoint.cursor import Cursor
from feedline._checkpoint.passes import Pass
from feedline._preview.legend import Legend
from feedline_protocol import selection


class _BatchedSampler(SimpleNamespace):
    """Tells a stored `sampler` from a `batch_sampler`."""


# pickle looks each class up in `sys.modules`. Most of these only have to hold their attributes.
_OLD_CLASSES = {
    "feedline._legend.Legend": Legend,
    "feedline._order.Order": SimpleNamespace,
    "feedline._progress.Progress": SimpleNamespace,
    "feedline._sampler.InBatches": _BatchedSampler,
    "feedline._schedule.Place": Cursor,
    "feedline._tally.Tally": SimpleNamespace,
    "feedline._transport.target.Target": SimpleNamespace,
    "feedline._weighted.WeightedEpochs": SimpleNamespace,
}
for _path, _replacement in _OLD_CLASSES.items():
    _module, _, _name = _path.rpartition(".")
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _replacement)
vars(selection)["_Listed"] = SimpleNamespace

_OLD_ATTRIBUTES = {
    "_closer", "_connection", "_data", "_feed", "_fields_are_known", "_first_recipe",
    "_given_ranks", "_keeps_place", "_known_order", "_outdated", "_peers", "_process", "_progress",
    "_ranks", "_size", "_starting", "_tally", "_target", "_user_sampler",
    "_ended_short", "_looks_in_a_row", "_start", "trained",  # Only in TensorFlow's loader.
}  # fmt: skip


def is_old_loader(state: dict[str, Any]) -> bool:
    return "_first_recipe" in state


def restore_old_loader(loader: Any, state: dict[str, Any]) -> None:
    """Initialize `loader` with the stored arguments, and move it to the stored position."""
    target, progress, sampler = state["_target"], state["_progress"], state["_user_sampler"]
    names = ("repeat", "output", "collate_fn", "transform", "device")
    arguments = {name: state[name] for name in names if name in state}
    arguments["rank"], arguments["world_size"] = state["_given_ranks"]
    if isinstance(sampler, _BatchedSampler):
        arguments["sampler"] = sampler.sampler
    else:
        arguments["batch_sampler"] = sampler
    # The `__init__` of a user's subclass may take other arguments.
    base: Any = next(cls for cls in type(loader).__mro__ if cls.__module__.startswith("feedline."))
    base.__init__(loader, state["_first_recipe"], compact=target.compact, **arguments)

    kept = ("addresses", "server_options", "timeout", "shared_memory", "key", "working_folder")
    options = {name: getattr(target, name) for name in kept}
    loader._options = dataclasses.replace(loader._options, lookup=target.look_up, **options)
    loader.set_size(state["_size"])
    vars(loader).update({name: state[name] for name in state.keys() - _OLD_ATTRIBUTES})

    position = Pass(progress.place, progress.place, progress.steps, progress._history)
    if state.get("trained") not in (None, progress.steps):  # Keras had prefetched further.
        position = position.position_after(state["trained"])
    if progress._pending is None:  # A loop had begun, so the next loop runs a new epoch.
        loader._tracker.continue_from(position, Cursor.start_of(progress.place.epoch + 1))
    elif progress.steps or progress.place != Cursor.start_of(0):
        loader._tracker.move_to(position)
    if progress._epoch_was_asked_for:
        loader._tracker.set_epoch(progress.place.epoch)
