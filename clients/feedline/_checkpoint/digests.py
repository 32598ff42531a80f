"""Short digests of a recipe's parts. A saved state holds them to detect a changed recipe."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, get_origin

import msgspec

from feedline_protocol.code import Pickled
from feedline_protocol.spec import Spec

_MAX_CHOICES = 14


class _Default(NamedTuple):
    """A float or string parameter that has its default value."""

    owner: dict[str, Any]
    name: str
    value: float | str
    is_default_object: bool


def digest(part: object) -> str:
    """A short hash of a recipe or a part of it. Equal values have equal hashes."""
    return _hash(_to_builtins(part, []))


def released_digests(part: object) -> Iterator[str]:
    """Every digest that a state from release 231d092 may hold for a part equal to `part`.

    That release omitted a float or string parameter from the digest only if its value was the
    class's default object itself (`is`, not `==`). An equal value that was passed explicitly,
    unpickled or parsed was included. So this tries combinations of included and omitted defaults.
    """
    defaults: list[_Default] = []
    tree = _to_builtins(part, defaults)
    # To bound the search in a large recipe, assume that all ops of one kind either included a given
    # parameter or omitted it.
    are_tied = len(defaults) > _MAX_CHOICES
    keys = [(d.owner.get("op"), d.name) if are_tied else i for i, d in enumerate(defaults)]
    choices = list(dict.fromkeys(keys))
    subsets = (
        subset
        for size in range(len(choices) + 1)
        for subset in itertools.combinations(choices, size)
    )
    patterns = itertools.chain(
        [[not default.is_default_object for default in defaults], [True] * len(defaults)],
        ([key in subset for key in keys] for subset in itertools.islice(subsets, 2**_MAX_CHOICES)),
    )
    for pattern in patterns:
        for default, is_written in zip(defaults, pattern, strict=True):
            default.owner.pop(default.name, None)
            if is_written:
                default.owner[default.name] = default.value
        yield _hash(tree)


def _hash(tree: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(tree, order="sorted"), digest_size=4).hexdigest()


def _to_builtins(value: Any, defaults: list[_Default]) -> Any:
    """Convert a part to built-in types, omitting the parameters that have their default value.

    The omitted floats and strings, except those of a Literal type, are appended to `defaults`.
    """
    if isinstance(value, list) or (isinstance(value, tuple) and value and _is_spec(value[0])):
        return [_to_builtins(item, defaults) for item in value]
    if isinstance(value, Pickled):
        return value.name
    if not _is_spec(value):
        return value
    config = value.__struct_config__
    tree: dict[str, Any] = {config.tag_field: config.tag} if config.tag else {}
    for field in _fields(type(value)):
        item = getattr(value, field.name)
        is_default = type(item) is type(field.default) and item == field.default
        # A non-empty tuple is included even if it is the default, to match the digests in saved
        # states.
        if not is_default or (isinstance(item, tuple) and item):
            tree[field.name] = _to_builtins(item, defaults)
        elif isinstance(item, float | str) and get_origin(field.type) is not Literal:
            defaults.append(_Default(tree, field.name, item, item is field.default))
    return tree


def _is_spec(value: object) -> bool:
    return isinstance(value, Spec)


_fields: Callable[[Any], tuple[msgspec.structs.FieldInfo, ...]] = functools.cache(
    msgspec.structs.fields
)
