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

# The size of a seed for the global generators of Python, NumPy, PyTorch and OpenCV.
_GLOBAL_SEED_BITS = np.array([64, 32, 64, 31], np.uint64)
_PYTHON_GENERATOR: Any = random.random.__self__  # type: ignore[attr-defined]
_seed_twister = super(random.Random, _PYTHON_GENERATOR).seed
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
        self._modules = len(sys.modules)
        self._generators = self._find_generators()

    def update(self) -> bool:
        """Find the libraries that have been imported since. Returns whether there were any."""
        if len(sys.modules) == self._modules:
            return False
        known = self._generators
        self._modules, self._generators = len(sys.modules), self._find_generators()
        return self._generators.keys() != known.keys()

    def derive(self, seeds: list[int]) -> list[list[int]]:
        """For each sample, a seed for each generator. Equal seeds could give equal streams."""
        counters = np.arange(len(_GLOBAL_SEED_BITS) + len(self._own))
        derived = mix(np.array(seeds, np.uint64)[:, None], counters)
        derived[:, : len(_GLOBAL_SEED_BITS)] >>= 64 - _GLOBAL_SEED_BITS
        return list(derived.tolist())

    def seed(self, derived: list[int]) -> None:
        for place, function in self._generators.items():
            function(derived[place])

    def _find_generators(self) -> dict[int, _Seed]:
        """Each generator keeps its place, and so its seeds, whatever has been imported."""
        torch, cv2 = sys.modules.get("torch"), sys.modules.get("cv2")
        functions = (
            _seed_python,
            np.random.seed,
            torch.default_generator.manual_seed if torch else None,
            cv2.setRNGSeed if cv2 else None,
            *self._own,
        )
        return {place: function for place, function in enumerate(functions) if function}


def _seed_python(seed: int) -> None:
    """Like `random.seed`, whose checks of the type take half as long as the seeding itself."""
    _seed_twister(seed)
    _PYTHON_GENERATOR.gauss_next = None


def _is_albumentations(part: Any) -> bool:
    is_transform = callable(getattr(type(part), "set_random_state", None))
    return is_transform and any(_package(kind) == "albumentations" for kind in type(part).__mro__)


def _seed_function(part: Any) -> _Seed | None:
    kind = type(part)
    if issubclass(kind, random.Random) and part is not _PYTHON_GENERATOR:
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
