"""The --allow-code flag of the commands that run a recipe file, which may come from anyone."""

from typing import Annotated

import typer

from feedline_protocol.code import name_of
from feedline_protocol.errors import AccessError
from feedline_protocol.ops import Call
from feedline_protocol.recipe import Recipe
from feedline_protocol.sources import Dataset
from feedline_protocol.spec import walk

AllowCode = Annotated[
    list[str] | None,
    typer.Option(metavar="MODULE", help="A module whose code the recipe may run. Can be repeated."),
]


def check_code(recipe: Recipe, modules: list[str] | None) -> None:
    """Refuse a recipe that names any other module. A private server would run it."""
    codes = [part.function for part in walk(recipe) if isinstance(part, Call)]
    codes += [part.dataset for part in walk(recipe) if isinstance(part, Dataset)]
    for name in map(name_of, codes):
        if (module := name.partition(":")[0]) not in (modules or ()):
            raise AccessError(
                f"The recipe would run the Python code {name!r}. If you trust the recipe, add "
                f"--allow-code {module}."
            )
