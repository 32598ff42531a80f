"""A server's settings: flags over FEEDLINE_* variables over a TOML file."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from feedline import presets
from feedline_protocol.errors import RecipeError, ServerError
from feedline_protocol.recipe import Recipe
from feedline_protocol.sources import Source
from feedline_server.options import ServerOptions

CONFIG_VERSION = 1
CONFIG_VARIABLE = "FEEDLINE_CONFIG"
VARIABLES = {f"FEEDLINE_{name.upper()}": name for name in ServerOptions.__struct_fields__}

_OTHER_VARIABLES = {"FEEDLINE_SERVER", "FEEDLINE_KEY", CONFIG_VARIABLE}
_LISTS = ("root", "bind")
_PATHS = ("root", "keys", "cache_dir", "socket_dir")
_PRESETS = {name: each for name in presets.__all__ if callable(each := getattr(presets, name))}


@dataclass(frozen=True)
class Settings:
    options: ServerOptions
    recipes: dict[str, Recipe]


class _Outline(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)] = 1
    recipes: dict[str, dict[str, Any]] = {}


def read_settings(
    flags: Mapping[str, Any], environment: Mapping[str, str], config: str | Path | None = None
) -> Settings:
    config = config or environment.get(CONFIG_VARIABLE)
    values, recipes = _read_file(Path(config)) if config else ({}, {})
    for variable, name in VARIABLES.items():
        # Compose passes a variable that is not set on as an empty one.
        if (text := environment.get(variable)) and name not in flags:
            values[name] = [each.strip() for each in text.split(",")] if name in _LISTS else text
            _check({name: values[name]}, variable)
    return Settings(ServerOptions.from_mapping({**values, **flags}), recipes)


def misspelt_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Only near misses: Kubernetes adds FEEDLINE_PORT and the like for a Service of that name."""
    known = [*VARIABLES, *_OTHER_VARIABLES]
    endings = [name.removeprefix("FEEDLINE_") for name in known]
    return {
        name: f"FEEDLINE_{meant}"
        for name in environment
        if name.startswith("FEEDLINE_") and name not in known and not name.endswith("_PORT")
        for meant in difflib.get_close_matches(name.removeprefix("FEEDLINE_"), endings, 1, 0.8)
    }


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Recipe]]:
    try:
        document = msgspec.toml.decode(path.read_text("utf-8-sig"))
        outline = msgspec.convert(document, _Outline)
    except OSError as error:
        raise ServerError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ServerError(f"{path} is not a valid configuration in TOML: {error}") from None
    if outline.version > CONFIG_VERSION:
        raise ServerError(
            f"{path} has format version {outline.version}, and this Feedline reads up to "
            f"{CONFIG_VERSION}. Upgrade Feedline."
        )
    values = {
        name.replace("-", "_"): value
        for name, value in document.items()
        if name not in _Outline.__struct_fields__
    }
    checked = _check(values, str(path))
    folder = path.absolute().parent
    for name in values.keys() & _PATHS:
        given = getattr(checked, name)
        is_list = isinstance(given, tuple)
        values[name] = [_from(folder, each) for each in given] if is_list else _from(folder, given)
    recipes = {}
    for name, table in outline.recipes.items():
        try:
            recipes[name] = _recipe(table, folder)
        except (RecipeError, OSError, TypeError, msgspec.ValidationError) as error:
            raise RecipeError(f"{path}, recipe {name!r}: {error}") from None
    return values, recipes


def _check(values: Mapping[str, Any], origin: str) -> ServerOptions:
    try:
        return ServerOptions.from_mapping(values)
    except ServerError as error:
        raise ServerError(f"{origin}: {error}") from None


def _from(folder: Path, path: str) -> str:
    return str(folder / os.path.expanduser(path)) if path and "://" not in path else path


def _recipe(table: dict[str, Any], folder: Path) -> Recipe:
    if "preset" in table:
        if (preset := _PRESETS.get(str(name := table.pop("preset")))) is None:
            raise RecipeError(f"There is no preset {name!r}. There are: {', '.join(_PRESETS)}.")
        if isinstance(table.get("source"), dict):
            table["source"] = msgspec.convert(table["source"], Source)
        arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in table.items()}
        made: Recipe = preset(**arguments)
        return made
    if "file" in table:
        path = Path(_from(folder, table.pop("file")))
        read = Recipe.from_json if path.suffix.lower() == ".json" else Recipe.from_toml
        return Recipe.from_dict(read(path.read_bytes()).to_dict() | table)
    return Recipe.from_dict(table)
