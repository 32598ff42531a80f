"""How a recipe refers to an array: by a name or a path, or as an array in the trainer's memory."""

import hashlib
import io
import os
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from feedline_protocol.attachments import Attachment, Digest, attach
from feedline_protocol.errors import RecipeError
from feedline_protocol.spec import Name

_CHUNK_BYTES = 16 << 20


class ArrayInMemory(Attachment, frozen=True):
    """Refers to the array without copying it, since it may take most of the memory."""

    digest: Digest

    @property
    def file_name(self) -> str:
        return f"{self.digest}.npy"

    def not_storable_error(self) -> RecipeError:
        return RecipeError(
            "The recipe holds an array in memory, which a recipe file cannot hold. Save the arrays "
            "with np.savez, and pass Arrays(path) instead."
        )

    def write_to(self, file: IO[bytes]) -> None:
        if _serialize(self.data, file.write) != self.digest:
            raise RecipeError(
                "An array has changed since it was passed to Arrays. Change it before that, or "
                "pass a copy."
            )


if TYPE_CHECKING:
    ArrayArgument = Any
else:
    ArrayArgument = Name | ArrayInMemory | None
"""The annotation of a parameter that `as_array` converts."""


def as_array(value: Any) -> Any:
    """Wrap an array, a tensor or a list. List it in a spec's `_raw_converters`."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | ArrayInMemory):
        return value
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "requires_grad") else value)
        if array.dtype.kind in "OT":  # As pandas gives for a column of text or of arrays.
            is_text = set(map(type, array.flat)) <= {str, np.str_}
            array = np.array(array.tolist())
            if array.dtype.kind == "U" and not is_text:
                raise ValueError("it mixes text and other values")
        if array.dtype.kind not in "biufSU" or not array.ndim:
            raise ValueError(f"it has the type {array.dtype} and the shape {array.shape}")
    except (ValueError, TypeError) as error:
        raise RecipeError(
            f"Arrays takes arrays of numbers or text with rows of one shape, but got a "
            f"{type(value).__name__}: {error}. For images of different sizes, use Items or Dataset."
        ) from None
    return attach(ArrayInMemory, array, _serialize(array, len))


def _serialize(array: NDArray[Any], write: Callable[[Any], object]) -> str:
    """Pass the bytes of an .npy file in C order to `write`, and return their digest."""
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    npy.write_array_header_1_0(start := io.BytesIO(), header)
    digest = hashlib.sha256(start.getvalue())
    write(start.getvalue())
    step = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
    for first in range(0, len(array), step):
        chunk = array[first : first + step].tobytes()
        digest.update(chunk)
        write(chunk)
    return digest.hexdigest()
