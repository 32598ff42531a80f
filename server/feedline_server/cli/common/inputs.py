"""Building a source or a recipe from a command's SOURCE, --preset and --set arguments."""

import ast
import contextlib
import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import typer

from feedline import presets
from feedline_protocol.errors import FeedlineError, RecipeError
from feedline_protocol.recipe import Recipe
from feedline_protocol.sources import Auto, BoxSource, BoxTable, Folder, ListFile, Source, Split

_SOURCE_HELP = "The path of a data set in any format, or a .toml or .json recipe."
_SET_HELP = "Set an option of the source, preset or recipe, such as root=photos. Can be repeated."
SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE_HELP)]
Settings = Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help=_SET_HELP)]

_PRESETS: dict[str, Callable[..., Recipe]] = {
    name: value for name in sorted(presets.__all__) if callable(value := getattr(presets, name))
}
_SOURCE_TYPES: dict[str, type[Source]] = {
    kind.__struct_config__.tag: kind
    for kind in get_args(Source)
    if kind.__struct_fields__[0] in ("path", "annotations", "root")
}


def is_recipe_file(argument: str) -> bool:
    if not argument.lower().endswith((".toml", ".json")) or Path(argument).is_dir():
        return False
    # Annotations may be JSON too. A file of no known format is taken for a list.
    return isinstance(_detect(Auto(argument)), Auto | ListFile)


def _read_recipe(path: Path) -> Recipe:
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix.lower() == ".toml":
            return Recipe.from_toml(text)
        # Unlike msgspec, json reports the line number of a syntax error.
        return Recipe.from_dict(json.loads(text))
    except json.JSONDecodeError as error:
        raise RecipeError(f"The recipe {str(path)!r} is not valid JSON: {error}.") from None
    except OSError as error:
        raise RecipeError(f"The recipe {str(path)!r} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise RecipeError(
            f"The recipe {str(path)!r} is not UTF-8 (see byte {error.start}). Save it as UTF-8."
        ) from None
    except RecipeError as error:
        raise RecipeError(f"{str(path)!r}: {error}") from None


def split_assignments(flag: str, example: str, texts: list[str] | None) -> Iterator[list[str]]:
    """The name and the value in each NAME=VALUE argument of a flag."""
    for text in texts or ():
        if "=" not in text:
            raise RecipeError(f"{flag} takes NAME=VALUE, such as {example}, but got {text!r}.")
        yield text.split("=", 1)


def parse_settings(settings: list[str] | None) -> dict[str, str]:
    pairs = split_assignments("--set", "root=photos", settings)
    return {name.strip().replace("-", "_"): text for name, text in pairs}


def parse_source(argument: str, settings: dict[str, str]) -> tuple[Source, Recipe | None]:
    """The source, and the recipe if SOURCE is a recipe file. Pops the `settings` that it uses."""
    if is_recipe_file(argument):
        recipe = _read_recipe(Path(argument))
        source = _apply_settings(recipe.source, settings)
        return source, recipe.replace(source=source)
    return _apply_settings(Auto(argument), settings), None


def parse_path(path: str, settings: dict[str, str]) -> Source:
    """The source at a path. It must take all of `settings`."""
    source = _apply_settings(Auto(path), settings)
    reject_unused(settings, source)
    return source


def reject_unused(settings: dict[str, str], source: Source) -> None:
    if settings:
        source = _detect(source) if isinstance(source, Auto) else source
        kinds = _SOURCE_TYPES.values() if isinstance(source, Auto) else [type(source)]
        known = {name for kind in kinds for name in kind.__struct_fields__[1:]}
        raise RecipeError(
            f"This source has no option {min(settings)!r}. Its options are: "
            f"{', '.join(sorted(known | {'type'}))}."
        )


def has_boxes(source: Source) -> bool:
    return isinstance(_detect(source) if isinstance(source, Auto) else source, BoxSource)


def find_preset(name: str) -> Callable[..., Recipe]:
    if name not in _PRESETS:
        raise RecipeError(f"There is no preset {name!r}. The presets are: {', '.join(_PRESETS)}.")
    return _PRESETS[name]


def preset_recipe(name: str, argument: str, settings: dict[str, str], batch_size: int) -> Recipe:
    preset = find_preset(name.replace("-", "_"))
    if is_recipe_file(argument):
        raise RecipeError("--preset makes a recipe from a source. Leave it out for a recipe file.")
    signature = inspect.signature(preset)
    parameters = {key: settings.pop(key) for key in list(settings) if key in signature.parameters}
    source, _ = parse_source(argument, settings)
    options = {"batch_size": batch_size} | parse_values(parameters | settings)
    try:
        signature.bind(source, **options)
        return preset(source, **options)
    except TypeError as error:
        raise RecipeError(
            f"The preset {name}: {error}. Give the preset's arguments with --set NAME=VALUE."
        ) from None


def parse_values(settings: dict[str, str]) -> dict[str, Any]:
    return {name: _parse_value(text) for name, text in settings.items()}


def _parse_value(text: str) -> Any:
    """Parse a Python literal, the form that error messages suggest. Other text stays a string."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return {"true": True, "false": False}.get(text, text)


def _apply_settings(source: Source, settings: dict[str, str]) -> Source:
    kind: type[Source] = type(source)
    options = msgspec.structs.asdict(source)
    if isinstance(source, Auto):
        tag = settings.pop("type", None)
        kind = _best_type(_SOURCE_TYPES.values(), settings) if tag is None else _named_type(tag)
        # An option never changes the format of a path that can be read here.
        if tag is None and kind is not Auto and (detected := _detect(source)) is not source:
            kind = _best_type(_possible_types(source, detected), settings)
            if kind is type(detected):
                # The user's label_column must not conflict with a detected label_from, for example.
                topics = tuple(name.split("_")[0] + "_" for name in settings)
                found = msgspec.structs.asdict(detected)
                options = {name: found[name] for name in found if not name.startswith(topics)}
        if "path" in options:
            options[kind.__struct_fields__[0]] = options.pop("path")
    for option in msgspec.structs.fields(kind):
        if option.name in settings:
            options[option.name] = _parse_option(option, settings.pop(option.name))
    return kind(**options)


def _named_type(tag: str) -> type[Source]:
    if tag.lower() not in _SOURCE_TYPES:
        raise RecipeError(f"type must be one of {', '.join(_SOURCE_TYPES)}, but is {tag!r}.")
    return _SOURCE_TYPES[tag.lower()]


def _best_type(kinds: Iterable[type[Source]], settings: dict[str, str]) -> type[Source]:
    """The first of the types that have the most of the given options."""
    return max(kinds, key=lambda kind: len(settings.keys() & kind.__struct_fields__[1:]))


def _possible_types(source: Auto, detected: Source) -> list[type[Source]]:
    """A list may be a table of boxes. If it was found in a folder, the folder may be meant."""
    if isinstance(detected, ListFile):
        return [ListFile, BoxTable if detected.path == source.path else Folder]
    return [type(detected)]


def _detect(source: Auto) -> Source:
    """The source that the path holds, or `source` itself if only a server can read the path."""
    try:
        from feedline_loader.sources.auto import detect_source
        from feedline_server.cli.common.dataset import local_context

        return detect_source(source, local_context())
    except (ImportError, OSError, FeedlineError):
        return source


def _parse_option(option: msgspec.structs.FieldInfo, text: str) -> Any:
    """Read `text` as a literal, a string or a list. Returns the first of the option's type."""
    # A literal alone is not enough: root=2024 is a string, and classes=1,2,10 a list of strings.
    string = text.replace("\\t", "\t") if option.name == "delimiter" else text
    readings = [_parse_value(text), string]
    is_column_list = (
        option.name in ("label_column", "box_columns") and "," in text and readings[0] == text
    )
    readings.insert(0 if is_column_list else 2, text.split(","))
    for value in readings:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(value, option.type)
    if option.name == "split":
        raise RecipeError(f"split must be a dict with the keys {Split.__struct_fields__}.")
    return readings[0]
