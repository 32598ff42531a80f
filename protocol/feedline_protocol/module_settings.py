"""Finding the settings that a trainer keeps in modules, such as a global `cfg`.

A forked process would see their current values. A worker imports the modules afresh, so the values
must travel with the pickle of the object that uses them.
"""

import dis
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_PILLOW_DEFAULTS = {
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"): False,
    ("PIL.Image", "MAX_IMAGE_PIXELS"): (1 << 30) // 12,
    ("PIL.PngImagePlugin", "MAX_TEXT_CHUNK"): 1 << 20,
}


class Setting(NamedTuple):
    owner: ModuleType | type
    name: str


def pillow_settings() -> Iterator[Setting]:
    """Those that the trainer has changed."""
    for (module_name, name), default in _PILLOW_DEFAULTS.items():
        if getattr(module := sys.modules.get(module_name), name, default) != default:
            assert module is not None
            yield Setting(module, name)


def settings_used_by(definitions: list[Any]) -> Iterator[Setting]:
    """The globals and class attributes that these functions and classes of the user can read.

    The caller may append to `definitions` while it iterates.
    """
    seen: set[int | tuple[int, str]] = set()
    for definition in definitions:
        if id(definition) in seen:
            continue
        seen.add(id(definition))
        if isinstance(definition, type):
            is_users = _is_users(sys.modules.get(definition.__module__))
            definitions += definition.__bases__ if is_users else ()
            found = [Setting(definition, name) for name in vars(definition)] if is_users else []
        else:
            found = _globals_of(definition)
        for setting in found:
            if (key := (id(setting.owner), setting.name)) not in seen:
                seen.add(key)
                value = vars(setting.owner)[setting.name]
                definitions += (inner := _definitions_in(value))
                if not (inner or isinstance(value, ModuleType) or _is_special(setting.name)):
                    yield setting


def _globals_of(function: FunctionType) -> list[Setting]:
    # A decorator's wrapper may have the `__module__` of the function that it wraps.
    if not _is_users(module := sys.modules.get(function.__globals__.get("__name__", ""))):
        return []
    instructions = list(_instructions(function.__code__))
    names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
    attributes = [each.argval for each in instructions if each.opcode in dis.hasname]
    assert module is not None
    found = [Setting(module, name) for name in names if name in vars(module)]
    # For `config.SIZE`, follow the global `config` into its module.
    modules = {module}
    for owner, name in found:
        if _is_users(value := vars(owner)[name]) and value not in modules:
            modules.add(value)
            found += [Setting(value, each) for each in attributes if each in vars(value)]
    return found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _definitions_in(value: Any) -> list[Any]:
    """The class or function that `value` is, and those that it wraps."""
    # `isinstance` would run the code of lazy proxies, so this looks only at the real type.
    kind = type(value)
    if kind in (property, functools.cached_property):
        return _definitions_in(value.fget if kind is property else value.func)
    own = [value] if issubclass(kind, type | FunctionType) else []
    is_wrapper = kind is FunctionType or kind.__module__ == "functools"
    if kind in (staticmethod, classmethod) or (is_wrapper and hasattr(value, "__wrapped__")):
        return own + _definitions_in(value.__wrapped__)
    return own


def _is_users(module: object) -> bool:
    """Whether the value is a module that belongs to neither Python nor an installed library."""
    if type(module) is not ModuleType or module.__name__ in sys.builtin_module_names:
        return False
    path = vars(module).get("__file__") or ""
    return not path.startswith(_STANDARD_LIBRARY) and _LIBRARY_FOLDERS.isdisjoint(
        path.split(os.sep)
    )


def _is_special(name: str) -> bool:
    """Python's own attributes, such as `__dict__`, and those of enums, such as `_member_map_`."""
    return name.startswith("_") and name.endswith("_")
