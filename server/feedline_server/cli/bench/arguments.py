"""From the command line's words to what is measured."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from feedline import Recipe, presets, sources
from feedline_server.cli.bench.lane import BenchError
from feedline_server.cli.bench.served import ServerChoice
from feedline_server.options import ServerOptions

PRESETS = ("train", "eval")

_BATCH_SIZE = 64
_SIZE, _RESIZE = 224, 256


def words(values: Sequence[str] | None) -> list[str]:
    """Of a flag that is repeated, or holds commas, or both."""
    return list(dict.fromkeys(word.strip() for value in values or () for word in value.split(",")))


def counts(flag: str, values: Sequence[str] | None) -> list[int]:
    for word in (listed := words(values)):
        if not word.isdecimal() or int(word) < 1:
            raise BenchError(f"{flag} takes whole numbers from 1, as in 2 or 1,2,4, not {word!r}.")
    return [int(word) for word in listed]


def preset_recipe(name: str, source: str, size: int | None, dtype: Any) -> Recipe:
    size, dtype = size or _SIZE, dtype or "float32"
    if name == "train":
        return presets.imagenet_train(source, batch_size=_BATCH_SIZE, size=size, dtype=dtype)
    resize = round(size * _RESIZE / _SIZE)
    return presets.imagenet_eval(
        source, batch_size=_BATCH_SIZE, size=size, resize=resize, dtype=dtype
    )


def file_recipe(name: str, source: str | None) -> Recipe:
    try:
        text = Path(name).read_bytes()
    except OSError as error:
        raise BenchError(
            f"--recipe takes train, eval or a TOML or JSON file, but {name!r} cannot be read: "
            f"{error.strerror}."
        ) from None
    recipe = Recipe.from_json(text) if name.lower().endswith(".json") else Recipe.from_toml(text)
    recipe = recipe.replace(batch_size=recipe.batch_size or _BATCH_SIZE)
    return recipe if source is None else recipe.replace(source=sources.Auto(source))


def server_choice(
    address: str | None, pairs: Sequence[str], timeout: float, *, sets_threads: bool, **flags: Any
) -> ServerChoice:
    options: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise BenchError(f"--server-option takes NAME=VALUE, as in threads=4, not {pair!r}.")
        options[name.lstrip("-").replace("-", "_")] = value
    if address and (options or sets_threads):
        raise BenchError(
            "--device, --engine, --threads and --server-option set up a private server, but "
            f"{address!r} is a running one. Give those settings to its `feedline serve`."
        )
    ServerOptions.from_mapping(options)
    return ServerChoice(address or None, options, timeout)
