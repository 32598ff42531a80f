"""Pickling a user's object, so that a private server's workers get what a fork would give them."""

import io
import itertools
import marshal
import mmap
import os
import pickle
import pkgutil
import random
import sys
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import IO, Any

import numpy as np

from feedline_protocol.errors import MissingExtraError, RecipeError
from feedline_protocol.module_settings import pillow_settings, settings_used_by

# A larger global holds data rather than a setting.
_MAX_SETTING_BYTES = 1 << 20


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
    """Write the object and the settings that it uses to anything that has `write`.

    `name` is for the error message.
    """
    definitions: list[Any] = []
    _dump(value, name, file, definitions)
    settings = []
    for owner, attribute in itertools.chain(pillow_settings(), settings_used_by(definitions)):
        # A class that cannot be imported has been copied with its attributes.
        if (place := _import_name(owner)) and (
            data := _dump_setting(vars(owner)[attribute], definitions)
        ):
            settings.append((place, attribute, data))
    torch = sys.modules.get("torch")
    dtype = torch.get_default_dtype() if torch else None
    pickle.dump((settings, dtype if torch and dtype != torch.float32 else None), file)


def load(file: IO[bytes]) -> Any:
    """Read what `dump` wrote, and apply the settings to this process."""
    value = pickle.load(file)
    settings, dtype = pickle.load(file)
    for place, attribute, data in settings:
        owner = pkgutil.resolve_name(place)
        # An unchanged value keeps its identity, which matters for a sentinel or an enum member.
        if attribute not in vars(owner) or data != _dump_setting(vars(owner)[attribute], []):
            setattr(owner, attribute, pickle.loads(data))
    if dtype is not None:
        sys.modules["torch"].set_default_dtype(dtype)
    return value


def _import_name(owner: ModuleType | type) -> str | None:
    """The name by which a new process finds the module or class, if it can."""
    is_class = isinstance(owner, type)
    name = f"{owner.__module__}:{owner.__qualname__}" if is_class else f"{owner.__name__}:"
    with suppress(LookupError, AttributeError, ValueError):
        if is_importable(sys.modules[name.partition(":")[0]]):
            return name if pkgutil.resolve_name(name) is owner else None
    return None


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_SETTING_BYTES:
            raise OverflowError
        return super().write(data)


def _dump_setting(value: object, definitions: list[Any]) -> bytes | None:
    """None for data, or for a value such as a lock. A worker keeps what its import gave it."""
    with suppress(RecipeError):
        _dump(value, "", file := _SmallFile(), definitions)
        return file.getvalue()
    return None


def _dump(value: object, name: str, file: Any, definitions: list[Any]) -> None:
    """Appends the classes and functions that the pickle holds or names to `definitions`."""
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
            owner = None
            if isinstance(part, FunctionType | type):
                owner = part.__module__
                definitions.append(part)
            # A module that was loaded from a file's path cannot be imported by its name, so its
            # functions and classes must be copied, like those of __main__.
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
