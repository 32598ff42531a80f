"""A server's settings. Flags override FEEDLINE_* variables, which override the TOML file."""

import difflib
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from feedline_protocol.errors import RecipeError, ServerError
from feedline_protocol.recipe import Recipe
from feedline_protocol.sources import Source
from feedline_server.cli.common.inputs import find_preset
from feedline_server.options import LIST_OPTIONS, ServerOptions

CONFIG_VERSION = 1
CONFIG_VARIABLE = "FEEDLINE_CONFIG"
VARIABLES = {f"FEEDLINE_{name.upper()}": name for name in ServerOptions.__struct_fields__}

_OTHER_VARIABLES = {"FEEDLINE_SERVER", "FEEDLINE_KEY", CONFIG_VARIABLE}
_PATH_OPTIONS = ("root", "keys", "cache_dir", "socket_dir")


class Settings(NamedTuple):
    options: ServerOptions
    recipes: dict[str, Recipe]


class _ReservedKeys(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)] = 1
    recipes: dict[str, dict[str, Any]] = {}


def read_settings(
    flags: Mapping[str, Any], environment: Mapping[str, str], config: str | Path | None = None
) -> Settings:
    config = config or environment.get(CONFIG_VARIABLE)
    values, recipes = _read_file(Path(config)) if config else ({}, {})
    for variable, name in VARIABLES.items():
        # Docker Compose passes an unset variable as an empty string.
        if (text := environment.get(variable)) and name not in flags:
            values[name] = list(map(str.strip, text.split(","))) if name in LIST_OPTIONS else text
            _validate({name: values[name]}, variable)
    return Settings(ServerOptions.from_mapping({**values, **flags}), recipes)


def misspelt_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Maps likely typos to known names. Skips *_PORT variables, which Kubernetes sets."""
    known = [*VARIABLES, *_OTHER_VARIABLES]
    suffixes = [name.removeprefix("FEEDLINE_") for name in known]
    return {
        name: f"FEEDLINE_{match}"
        for name in environment
        if name.startswith("FEEDLINE_") and name not in known and not name.endswith("_PORT")
        for match in difflib.get_close_matches(name.removeprefix("FEEDLINE_"), suffixes, 1, 0.8)
    }


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Recipe]]:
    try:
        document = msgspec.toml.decode(path.read_text("utf-8-sig"))
        reserved = msgspec.convert(document, _ReservedKeys)
    except OSError as error:
        raise ServerError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ServerError(f"{path} is not a valid configuration in TOML: {error}") from None
    if reserved.version > CONFIG_VERSION:
        raise ServerError(
            f"{path} has format version {reserved.version}, and this Feedline reads up to "
            f"{CONFIG_VERSION}. Upgrade Feedline."
        )
    values = {
        name.replace("-", "_"): value
        for name, value in document.items()
        if name not in _ReservedKeys.__struct_fields__
    }
    checked = _validate(values, str(path))
    resolve = partial(_resolve_path, path.absolute().parent)
    for name in values.keys() & _PATH_OPTIONS:
        given = getattr(checked, name)
        values[name] = list(map(resolve, given)) if name in LIST_OPTIONS else resolve(given)
    recipes = {}
    for name, table in reserved.recipes.items():
        try:
            recipes[name] = _parse_recipe(table, resolve)
        except (RecipeError, OSError, TypeError, msgspec.ValidationError) as error:
            raise RecipeError(f"{path}, recipe {name!r}: {error}") from None
    return values, recipes


def _validate(values: Mapping[str, Any], origin: str) -> ServerOptions:
    try:
        return ServerOptions.from_mapping(values)
    except ServerError as error:
        raise ServerError(f"{origin}: {error}") from None


def _resolve_path(folder: Path, path: str) -> str:
    return str(folder / os.path.expanduser(path)) if path and "://" not in path else path


def _parse_recipe(table: dict[str, Any], resolve: Callable[[str], str]) -> Recipe:
    if "preset" in table:
        preset = find_preset(str(table.pop("preset")))
        if isinstance(table.get("source"), dict):
            table["source"] = msgspec.convert(table["source"], Source)
        arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in table.items()}
        return preset(**arguments)
    if "file" in table:
        path = Path(resolve(table.pop("file")))
        read = Recipe.from_json if path.suffix.lower() == ".json" else Recipe.from_toml
        return Recipe.from_dict(read(path.read_bytes()).to_dict() | table)
    return Recipe.from_dict(table)
