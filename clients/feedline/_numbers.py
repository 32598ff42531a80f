"""Checking the counts that a user passes."""

import operator
from contextlib import suppress
from typing import Any

from feedline_protocol.errors import RecipeError


def whole_number(name: str, value: Any, least: int = 0) -> int:
    """NumPy's integers pass. A bool does not, since `repeat=True` would silently mean once."""
    with suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    raise RecipeError(f"{name} must be a whole number, at least {least}, but is {value!r}.")
