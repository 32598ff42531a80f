"""Pickling a user's object, so that a private server's workers get what a fork would give them."""

import marshal
import mmap
import os
import pkgutil
import random
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from feedline_protocol.errors import MissingExtraError, RecipeError


def is_importable(module: ModuleType) -> bool:
    """Whether a new process with this `sys.path` finds the same top-level package."""
    top = module.__name__.partition(".")[0]
    if top in ("__main__", "__mp_main__"):
        return False
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    loaded = getattr(sys.modules.get(top), "__spec__", None)
    return spec is not None and (loaded is None or spec.origin == loaded.origin)


def dump(value: object, name: str, file: Any) -> None:
    """Write the pickle to anything that has `write`. `name` is for the error message."""
    try:
        import cloudpickle
    except ImportError as error:
        feature = 'Passing an object instead of "module:name"'
        raise MissingExtraError.for_feature(feature, "server") from error
    seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    by_value: list[ModuleType] = []
    storages: dict[object, Any] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, CodeType):
                # cloudpickle would drop the file's name, which the user's tracebacks need.
                return marshal.loads, (marshal.dumps(part, 2),)
            # A function that uses `from random import random` would get a copy of the generator.
            if part is random._inst:
                return pkgutil.resolve_name, ("random:_inst",)
            if part is np.random.mtrand._rand:
                return pkgutil.resolve_name, ("numpy.random.mtrand:_rand",)
            # A module that was loaded from a file's path cannot be imported by its name, so its
            # functions and classes must be copied, like those of __main__.
            owner = part.__module__ if isinstance(part, FunctionType | type) else None
            if owner not in seen and (module := sys.modules.get(owner or "")):
                seen.add(owner)
                if not is_importable(module):
                    cloudpickle.register_pickle_by_value(module)
                    by_value.append(module)
            reduced = _reduce_memmap(part) or _reduce_tensor_view(part, storages)
            return reduced or super().reducer_override(part)

    try:
        Pickler(file).dump(value)
    except Exception as error:
        raise RecipeError(
            f"{name} cannot be pickled, so it cannot be sent to the server's worker processes: "
            f"{type(error).__name__}: {error}. Open files, locks and connections at their first "
            'use instead of in __init__, or pass "module:name".'
        ) from error
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _reduce_memmap(part: Any) -> Any:
    """Map the file again. NumPy would copy its contents, which may not fit in memory."""
    if type(part) is not np.memmap or part.mode == "c" or not part.filename:
        return None
    whole: Any = part
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole.base, mmap.mmap) and os.path.exists(part.filename)):
        return None
    start = whole.offset + part.ctypes.data - whole.ctypes.data
    mode = "r" if part.mode == "r" else "r+"
    return _map_file, (part.filename, mode, part.shape, part.dtype, start, part.strides)


def _map_file(path: str, mode: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode=mode), start, strides)


def _reduce_tensor_view(part: Any, storages: dict[object, Any]) -> Any:
    """Write each storage once. For `list(zip(x, y))`, PyTorch would write all of x for each row."""
    torch = sys.modules.get("torch")
    if torch is None or type(part) is not torch.Tensor or part.layout != torch.strided:
        return None
    is_special = part.requires_grad or part.is_quantized or part.is_conj() or part.is_neg()
    if is_special or vars(part) or part.nbytes >= (storage := part.untyped_storage()).nbytes():
        return None
    if (key := (storage.data_ptr(), part.dtype)) not in storages:
        storages[key] = part.new_empty(0).set_(storage)
    if part is storages[key]:
        return None
    return torch.as_strided, (storages[key], part.shape, part.stride(), part.storage_offset())
