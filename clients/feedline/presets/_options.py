"""Refusing keywords that a preset does not take, with advice on where to pass them instead."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec

from feedline_protocol.errors import RecipeError
from feedline_protocol.recipe import Recipe
from feedline_protocol.sampling import Sampling
from feedline_protocol.sources import COCO, VOC, YOLO, BoxTable, Folder, ListFile, TFRecord

Arguments = ParamSpec("Arguments")

_parameters_by_preset: dict[str, list[str]] = {}


def preset_with(
    *keywords: str,
) -> Callable[[Callable[Arguments, Recipe]], Callable[Arguments, Recipe]]:
    """Like `preset`, for a function that takes these `keywords` out of its `**` argument."""
    return lambda function: preset(function, keywords)


def preset(
    function: Callable[Arguments, Recipe], more: tuple[str, ...] = ()
) -> Callable[Arguments, Recipe]:
    """Make a preset refuse the keywords that neither it nor Recipe takes."""
    name = function.__name__
    parameters = inspect.signature(function).parameters.values()
    named = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD] + [*more]
    known = _parameters_by_preset[name] = list(dict.fromkeys([*named, *Recipe.__struct_fields__]))

    @functools.wraps(function)
    def checked(*args: Arguments.args, **keywords: Arguments.kwargs) -> Recipe:
        for keyword in keywords:
            if keyword not in known:
                raise RecipeError(
                    f"presets.{name} has no parameter {keyword!r}. {_remedy(keyword, known)}"
                )
        return function(*args, **keywords)

    return checked


def _remedy(keyword: str, known: list[str]) -> str:
    for kind in (Folder, ListFile, TFRecord, COCO, VOC, YOLO, BoxTable):
        if keyword in kind.__struct_fields__:
            return (
                "It is an option of the source. Instead of a path, pass a source such as "
                f"sources.{kind.__name__}(path, {keyword}=...)."
            )
    if keyword in Sampling.__struct_fields__:
        return f"Pass sampling=Sampling({keyword}=...)."
    if keyword == "drop_last":
        return 'Pass last_batch="drop" or "partial".'
    remedies = [
        f"Did you mean {name!r}?" for name in difflib.get_close_matches(keyword, known, 1, 0.75)
    ]
    if others := [name for name, names in _parameters_by_preset.items() if keyword in names]:
        remedies.append(f"The presets that take {keyword!r} are: {', '.join(sorted(others))}.")
    remedies.append(f"This preset takes: {', '.join(known)}.")
    return " ".join([*remedies, "Options for servers, ranks and samplers go to Loader."])
