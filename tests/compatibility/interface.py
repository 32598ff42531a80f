"""Describes the public Python names and the command line as JSON, and compares two descriptions.

`python interface.py MODULE [NAME ...]` prints a description, so that each framework can have a
process of its own. A description never says which private module or class defines something.
"""

import ast
import enum
import importlib
import importlib.metadata
import inspect
import json
import pkgutil
import re
import subprocess
import sys
import textwrap
import typing
from unittest import mock

import msgspec

import feedline
import feedline_protocol

ADAPTERS = {
    "feedline.torch": "torch",
    "feedline.torch.lightning": "lightning",
    "feedline.tensorflow": "tensorflow",
    "feedline.mindspore": "mindspore",
    "feedline.paddle": "paddle",
    "feedline.ray": "ray",
}
SPECIAL_METHODS = re.compile(r"__(iter|len|bool|call|enter|exit|getitem|setitem)__")


def public_modules():
    walk = pkgutil.walk_packages(feedline_protocol.__path__, "feedline_protocol.")
    protocol = [module.name for module in walk if "._" not in module.name]
    return [
        "feedline",
        "feedline.ops",
        "feedline.presets",
        "feedline.sources",
        *protocol,
        *ADAPTERS,
    ]


def describe_module(name, names=()):
    """Describes those of `names` that the module has; by default, all its public names."""
    if name not in ADAPTERS:
        return _module(name, names)
    run = subprocess.run([sys.executable, __file__, name, *names], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


def incompatibilities(old, new, where=""):
    """What `new` lacks or changes. Dicts and lists may grow, but not by a required parameter."""
    if isinstance(old, dict) and isinstance(new, dict):
        found = []
        for key, value in old.items():
            if key in new:
                found += incompatibilities(value, new[key], f"{where}/{key}")
            else:
                found.append(f"{where}/{key} is gone")
        if new.get("positional_only") and not old.get("positional_only"):
            found.append(f"{where} is no longer a keyword")
        if where.endswith("/parameters"):
            added = [key for key in new if key not in old and new[key].get("required")]
            found += [f"{where}/{key} is new and required" for key in added]
        return found
    if isinstance(old, list) and isinstance(new, list):
        return [f"{where} lacks {item}" for item in old if item not in new]
    return [] if old == new else [f"{where} was {old} and is {new}"]


def main_function():
    """What the `feedline` command calls."""
    return importlib.metadata.entry_points(group="console_scripts")["feedline"].load()


def describe_commands():
    import typer

    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        main_function()()
    return _command(typer.main.get_command(call.call_args.args[0]))


def _command(command):
    parameters = {}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        # `serve` leaves its defaults to the server, and only shows them.
        shown = getattr(each, "show_default", None)
        default = each.default.value if isinstance(each.default, enum.Enum) else each.default
        entry = {
            "required": each.required,
            "default": shown if isinstance(shown, str) else str(default),
            "repeatable": each.multiple or each.nargs == -1,
        }
        if choices := _accepted(each.type_descriptor.annotation):
            entry["accepts"] = choices
        if each.envvar:
            entry["variable"] = each.envvar
        if each in arguments:
            parameters[f"argument {arguments.index(each)}"] = entry
        else:
            for flag in each.opts + each.secondary_opts:
                parameters[flag] = {**entry, "takes_value": not each.is_flag}
    commands = {name: _command(each) for name, each in getattr(command, "commands", {}).items()}
    return {"parameters": parameters, "commands": commands}


def _module(name, names):
    module = importlib.import_module(name)
    names = names or getattr(module, "__all__", None) or _defined_names(module)
    return {name: _value(name, getattr(module, name)) for name in names if hasattr(module, name)}


def _defined_names(module):
    """Without `__all__`, the public names are those that a module defines, not imports."""
    names = []
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names += [target.id for target in getattr(node, "targets", None) or [node.target]]
    names = [name for name in names if not name.startswith("_")]
    return [name for name in names if not isinstance(getattr(module, name), typing.TypeVar)]


def _value(name, value):
    if typing.get_origin(value):
        return {"accepts": _accepted(value)}
    if inspect.isclass(value):
        return _class(value)
    if callable(value):
        return {"parameters": _parameters(value)}
    # The version of a stored format may rise. The stored samples show that old ones still open.
    if isinstance(value, int | float | str | bytes | tuple) and not name.endswith("_VERSION"):
        return {"value": repr(value)}
    return {}


def _accepted(annotation):
    """The literals, built-in types and structs in an annotation."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return sorted(map(repr, arguments))
    if origin is not None:
        return sorted({name for argument in arguments for name in _accepted(argument)})
    if not inspect.isclass(annotation):
        return []
    if issubclass(annotation, enum.Enum):
        return sorted(repr(member.value) for member in annotation)
    is_named = annotation.__module__ == "builtins" or issubclass(annotation, msgspec.Struct)
    return [annotation.__name__] if is_named else []


def _parameters(function):
    described = {}
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            described["*" if each.kind is each.VAR_POSITIONAL else "**"] = {}
            continue
        entry = (
            {"required": True} if each.default is each.empty else {"default": repr(each.default)}
        )
        if each.kind is not each.KEYWORD_ONLY:
            entry["position"] = position
        if each.kind is each.POSITIONAL_ONLY:
            entry["positional_only"] = True
        described[each.name] = entry
    return described


def _class(cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("feedline")]
    bases = {base for each in own for base in each.__bases__ if base not in own}
    bases |= {base for base in cls.__mro__[1:] if _is_public_base(base)}
    described = {"bases": sorted({base.__name__ for base in bases} - {"object"}), "members": {}}
    for name in sorted({name for base in own for name in _member_names(base)}):
        if not name.startswith("_") or SPECIAL_METHODS.fullmatch(name):
            described["members"][name] = _member(cls, name)
    if issubclass(cls, msgspec.Struct):
        config = cls.__struct_config__
        described["tag"] = f"{config.tag_field}={config.tag}" if config.tag else None
        described["array_like"] = config.array_like
        for field in msgspec.structs.fields(cls):
            encoded = {"encoded_as": field.encode_name, "accepts": _accepted(field.type)}
            described["members"][field.name] = encoded
    if not issubclass(cls, BaseException | enum.Enum):
        described["parameters"] = _parameters(cls)
    return described


def _is_public_base(base):
    if base.__module__.startswith("feedline_protocol"):
        return not base.__name__.startswith("_")
    return base.__module__ in ("builtins", "collections.abc") or base in vars(feedline).values()


def _member_names(cls):
    """Also the attributes that only instances have."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    assigned = [
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    ]
    return [*vars(cls), *inspect.get_annotations(cls), *assigned]


def _member(cls, name):
    member = getattr(cls, name, None)
    if inspect.isfunction(member) or inspect.ismethod(member):
        return {"parameters": _parameters(member)}
    is_read_only = isinstance(member, property) and member.fset is None
    return {"access": ["get"] if is_read_only else ["get", "set"]}


if __name__ == "__main__":
    print(json.dumps(_module(sys.argv[1], sys.argv[2:])))
