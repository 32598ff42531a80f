"""Recipes that a server's configuration file gives names to."""

import os

from feedline._transport.asking import ask
from feedline._transport.roster import ServerSpec
from feedline._transport.target import Target
from feedline_protocol import framing, messages
from feedline_protocol.errors import RecipeError
from feedline_protocol.recipe import Recipe


def named_recipe(
    name: str,
    server: ServerSpec | None = None,
    *,
    key: str | os.PathLike[str] | None = None,
    timeout: float = 60.0,
) -> Recipe:
    """The recipe under `[recipes.NAME]` in the server's `--config`. The rest is as in `Loader`."""
    target = Target.of(server, None, timeout, False, key)
    if target.is_private:
        raise RecipeError(
            f"{name!r} is no Recipe, and there is no server to look it up on as a name. Pass "
            "server=, or make a Recipe with, say, presets.imagenet_train(path, batch_size=64)."
        )
    request = messages.Lookup(1, framing.sendable(name))
    addresses = target.roster().first_addresses(timeout)
    found = ask(addresses, target.key, timeout, request, messages.Found)
    return Recipe.from_dict(found.recipe)
