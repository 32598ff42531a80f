"""The base of all recipe parts: frozen structs that check their annotations when constructed."""

import contextlib
import functools
import math
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal, NoReturn, get_args, get_origin

import msgspec
import numpy as np

from feedline_protocol.errors import RecipeError

Positive = Annotated[int, msgspec.Meta(ge=1)]
NonNegative = Annotated[int, msgspec.Meta(ge=0)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
Seed = Annotated[int, msgspec.Meta(ge=0)]
Name = Annotated[str, msgspec.Meta(min_length=1)]
TWO_ITEMS = msgspec.Meta(min_length=2, max_length=2)


class Spec(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A validated struct.

    Encoding omits defaults, so a new parameter does not change the digests of existing recipes.
    """

    _converters: ClassVar[dict[str, Callable[[Any], Any]]] = {}
    """Maps a parameter's name to a function that converts its value before the type check."""
    _raw_converters: ClassVar[dict[str, Callable[[Any], Any]]] = {}
    """Like `_converters`, but the function gets the argument as it was passed, whatever it is."""
    _rules: ClassVar[dict[str, str]] = {}
    """Maps a parameter's name to the text that replaces msgspec's message about a wrong value."""

    def __post_init__(self) -> None:
        for name, annotation in _annotations(type(self)):
            value = self._raw_converters.get(name, _to_builtin)(getattr(self, name))
            if converter := self._converters.get(name):
                value = converter(value)
            try:
                checked = msgspec.convert(value, annotation)
            except msgspec.ValidationError as error:
                self.refuse(name, _describe_rule(annotation, value, error, self._rules.get(name)))
            if _has_oversized_integer(checked):
                remedy = f" (pass {name} % 2**64)" if name.endswith("seed") else ""
                self.refuse(name, f"must fit in 64 bits{remedy}")
            numbers = checked if isinstance(checked, tuple) else (checked,)
            if any(isinstance(n, float) and not math.isfinite(n) for n in numbers):
                self.refuse(name, "must be finite")
            msgspec.structs.force_setattr(self, name, checked)
        self.check()

    def check(self) -> None:
        """Raise RecipeError for invalid values that the annotations do not rule out."""

    def refuse(self, parameter: str, rule: str) -> NoReturn:
        """Raise a RecipeError that names the parameter, the `rule` that it breaks and its value."""
        value = reprlib.repr(getattr(self, parameter))
        raise RecipeError(f"{type(self).__name__}: {parameter} {rule}, but is {value}") from None

    def check_range(self, parameter: str) -> None:
        """Raise RecipeError unless the parameter is (low, high) with low <= high."""
        low, high = getattr(self, parameter)
        if low > high:
            self.refuse(parameter, "must be (low, high) with low <= high")


def bools_to_ints(value: Any) -> Any:
    """Replace True and False with 1 and 0, also inside lists."""
    if isinstance(value, list):
        return [bools_to_ints(item) for item in value]
    return int(value) if isinstance(value, bool) else value


@functools.cache
def _annotations(spec: type[Spec]) -> list[tuple[str, Any]]:
    return [(field.name, field.type) for field in msgspec.structs.fields(spec)]


def _to_builtin(value: Any) -> Any:
    """Convert paths, arrays, tensors and sequences to the built-in types that a recipe holds."""
    if type(value) in (int, float) or isinstance(value, str | bytes | dict):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, np.generic | np.ndarray) and value.dtype != object:
        return value.tolist()
    if hasattr(type(value), "__array__"):
        # `tolist` also works where NumPy's conversion fails: on a GPU, or with gradients.
        return _to_builtin((value if hasattr(value, "tolist") else np.asarray(value)).tolist())
    if isinstance(value, Iterable) and not isinstance(value, set | frozenset):
        return [_to_builtin(item) for item in value]
    return value


def _has_oversized_integer(value: Any) -> bool:
    """Whether a value holds an integer that a message to a server cannot carry."""
    try:
        # Far faster than a loop over the labels of a large `Items`.
        with contextlib.suppress(UnicodeError):
            msgspec.msgpack.encode(value)
    except OverflowError:
        return True
    return False


def _describe_rule(annotation: Any, value: Any, error: Exception, rule: str | None) -> str:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, type) and issubclass(item, Spec):
            return f"must have {item.__name__}(...) with parentheses, not the class itself"
    if get_origin(annotation) is Literal:
        return "must be one of " + ", ".join(map(repr, get_args(annotation)))
    return rule or f"is not valid ({error})"


def walk(part: object) -> Iterator[Spec]:
    """Every spec in a recipe, or in a part of one."""
    if isinstance(part, Spec):
        yield part
        for value in msgspec.structs.astuple(part):
            yield from walk(value)
    elif isinstance(part, tuple) and part and isinstance(part[0], Spec):
        for item in part:
            yield from walk(item)
