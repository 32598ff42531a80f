"""The base of all recipe parts: frozen data, checked against its annotations when it is made."""

import functools
import math
import os
import reprlib
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NoReturn, get_args, get_origin

import msgspec
import numpy as np

from feedline_protocol.errors import RecipeError

Positive = Annotated[int, msgspec.Meta(ge=1)]
NonNegative = Annotated[int, msgspec.Meta(ge=0)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
Seed = Annotated[int, msgspec.Meta(ge=0)]
Name = Annotated[str, msgspec.Meta(min_length=1)]


class Spec(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Defaults are left out when encoding, so a new parameter changes no stored digest."""

    def __post_init__(self) -> None:
        for name, annotation in _annotations(type(self)):
            value = getattr(self, name)
            try:
                checked = msgspec.convert(_plain(value), annotation)
            except msgspec.ValidationError as error:
                self.refuse(name, _rule(annotation, value, error))
            numbers = checked if isinstance(checked, tuple) else (checked,)
            if any(isinstance(n, float) and not math.isfinite(n) for n in numbers):
                self.refuse(name, "must be finite")
            msgspec.structs.force_setattr(self, name, checked)
        self.check()

    def check(self) -> None:
        """Refuse what the annotations alone cannot."""

    def refuse(self, parameter: str, rule: str) -> NoReturn:
        value = reprlib.repr(getattr(self, parameter))
        raise RecipeError(f"{type(self).__name__}: {parameter} {rule}, but is {value}") from None

    def check_range(self, parameter: str) -> None:
        low, high = getattr(self, parameter)
        if low > high:
            self.refuse(parameter, "must be (low, high) with low <= high")


@functools.cache
def _annotations(spec: type[Spec]) -> list[tuple[str, Any]]:
    return [(field.name, field.type) for field in msgspec.structs.fields(spec)]


def _plain(value: Any) -> Any:
    """Paths, NumPy values and any sequence, as the built-in types that a recipe holds."""
    if isinstance(value, str | bytes | dict):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    if isinstance(value, Iterable) and not isinstance(value, set | frozenset):
        return [_plain(item) for item in value]
    return value


def _rule(annotation: Any, value: Any, error: msgspec.ValidationError) -> str:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, type) and issubclass(item, Spec):
            return f"must have {item.__name__}(...) with its brackets, and not the class"
    if get_origin(annotation) is Literal:
        return "must be one of " + ", ".join(map(repr, get_args(annotation)))
    return f"is not valid ({error})"
