"""Seeding every random generator that a user's code may draw from, before each sample."""

import functools
import gc
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from feedline_protocol.keyed import mix

_SEEDED_LIBRARIES = ("torch", "cv2")
# The functions and classes of these packages do not refer to a user's generators.
_LIBRARIES = {
    *sys.stdlib_module_names,
    *("PIL", "albumentations", "cv2", "numpy", "pandas", "scipy", "torch", "torchvision"),
}
# A longer container holds data rather than transforms, and may have millions of items.
_MAX_ITEMS = 1000
_MAX_OBJECTS = 200_000

_Seed = Callable[[int], object]


class Seeder:
    """Seeds the global generators, and those that `loaded` holds or refers to."""

    def __init__(self, loaded: object) -> None:
        self._own: list[_Seed] = []
        # Albumentations gives each transform two generators. Seeding one pair is much faster.
        shared = np.random.default_rng(0), random.Random(0)
        for part in _reachable(loaded):
            if _is_albumentations(part):
                part.set_random_state(*shared)
            elif seed := _seed_function(part):
                self._own.append(seed)
        self._missing = frozenset(_SEEDED_LIBRARIES)
        self._functions: list[_Seed] = []
        self.update()

    def update(self) -> bool:
        """Find the libraries that have been imported since. Returns whether there were any."""
        if self._functions and sys.modules.keys().isdisjoint(self._missing):
            return False
        torch, cv2 = map(sys.modules.get, _SEEDED_LIBRARIES)
        # Each generator keeps its place in the list, and so its seeds, whatever has been imported.
        self._functions = [
            random.seed,
            lambda seed: np.random.seed(seed >> 32),
            torch.default_generator.manual_seed if torch else bool,
            (lambda seed: cv2.setRNGSeed(seed >> 33)) if cv2 else bool,
            *self._own,
        ]
        self._missing = self._missing.difference(sys.modules)
        return True

    def derive(self, seeds: list[int]) -> list[list[int]]:
        """For each sample, a seed for each generator. Equal seeds could give equal streams."""
        derived = mix(np.array(seeds, np.uint64)[:, None], np.arange(len(self._functions)))
        return list(derived.tolist())

    def seed(self, derived: list[int]) -> None:
        for function, seed in zip(self._functions, derived, strict=True):
            function(seed)


def _is_albumentations(part: Any) -> bool:
    is_transform = callable(getattr(type(part), "set_random_state", None))
    return is_transform and any(_package(kind) == "albumentations" for kind in type(part).__mro__)


def _seed_function(part: Any) -> _Seed | None:
    kind = type(part)
    if issubclass(kind, random.Random) and part is not random.random.__self__:  # type: ignore[attr-defined]
        return functools.partial(part.seed)
    if issubclass(kind, np.random.RandomState) and part is not np.random.mtrand._rand:
        return lambda seed: part.seed(seed >> 32)
    if issubclass(kind, np.random.Generator):
        return functools.partial(_seed_bit_generator, part.bit_generator)
    if (torch := sys.modules.get("torch")) and kind is torch.Generator:
        return None if part is torch.default_generator else part.manual_seed
    return None


def _seed_bit_generator(generator: Any, seed: int) -> None:
    generator.state = type(generator)(seed).state


def _reachable(start: object) -> Iterator[Any]:
    """The objects that `start` refers to, nearest first, in the same order in every process."""
    seen: dict[int, object] = {}
    queue = deque([start])
    while queue and len(seen) < _MAX_OBJECTS:
        if id(part := queue.popleft()) not in seen:
            seen[id(part)] = part
            # The caller may replace the part's generators, so its references are listed afterwards.
            yield part
            queue += _references(part)


def _references(part: Any) -> list[Any]:
    # `isinstance` would run the code of lazy proxies, so this looks only at the real type.
    kind = type(part)
    if kind is FunctionType:
        return _references_of_function(part)
    if issubclass(kind, type):
        return [] if _package(part) in _LIBRARIES else [*vars(part).values(), *part.__bases__]
    # The order of a set differs between processes.
    if issubclass(kind, ModuleType | set | frozenset):
        return []
    return gc.get_referents(part)[:_MAX_ITEMS]


def _references_of_function(function: FunctionType) -> list[Any]:
    found: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:
            continue
    if _package(function) not in _LIBRARIES:
        names = list(_names_in(function.__code__))
        for value in map(function.__globals__.get, names):
            # For `config.transform`, the code holds the names "config" and "transform".
            is_users_module = type(value) is ModuleType and value.__name__ not in _LIBRARIES
            found += map(vars(value).get, names) if is_users_module else [value]
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]
