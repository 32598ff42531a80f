"""How a recipe refers to a user's code: by a name, or as an object that has been pickled."""

import hashlib
import io
import re
import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from feedline_protocol.attachments import Attachment, Digest, attach
from feedline_protocol.errors import RecipeError
from feedline_protocol.pickling import dump, is_importable
from feedline_protocol.spec import Name

OWNER_FILE = "owner.msgpack"
"""The file in a private server's folder that holds an `Owner`."""

_CODE_NAME = re.compile(r"(?!\d)\w+(\.\w+)*:(?!\d)\w+")


class Pickled(Attachment, frozen=True):
    """An object of the trainer's process, as it was when it was put into the recipe."""

    name: Name
    """The name of the function or of the object's class. Unlike the digest, it is the same in
    every process, so it is what checkpoints and ranks compare."""
    digest: Digest

    @property
    def file_name(self) -> str:
        return f"{self.digest}.pickle"

    def not_storable_error(self) -> RecipeError:
        return RecipeError(
            f"The recipe holds the Python object {self.name}, which a file cannot hold. "
            'Put the object in a module, and pass "module:name" instead.'
        )


Code = str | Pickled
"""A name of the form "module:name", or a pickled object."""

if TYPE_CHECKING:
    CodeArgument = Any
else:
    CodeArgument = Code
"""The annotation of a parameter that takes any object, and that `as_code` converts."""


class Owner(msgspec.Struct, frozen=True):
    """What a private server needs to run code as its owner's process would."""

    path: list[bytes]
    working_folder: bytes
    environment: dict[bytes, bytes]
    modules: list[str]
    """The top-level modules that the owner has imported."""


class WithWorkerStart(NamedTuple):
    """A data set, and a function that each new worker calls with it."""

    value: Any
    start: Callable[[Any], None]


def as_code(value: Any) -> Code:
    """Check a name, or pickle an object. List it in a spec's `_raw_converters`."""
    if isinstance(value, Pickled):
        return value
    if isinstance(value, str):
        if not _CODE_NAME.fullmatch(value):
            raise RecipeError(
                f'{value[:200]!r} is not a name of the form "module:name", such as '
                '"my_project.data:augment". Pass such a name, or the object itself.'
            )
        return value
    return pickle_object(value)


def pickle_object(value: object) -> Pickled:
    name, file = _name_of_object(value), io.BytesIO()
    dump(value, name, file)
    data = file.getvalue()
    return attach(Pickled, data, name, hashlib.sha256(data).hexdigest())


def digest_of(value: object) -> str:
    """The digest that `pickle_object` would give, without the memory for the pickle."""
    digest = hashlib.sha256()
    dump(value, _name_of_object(value), SimpleNamespace(write=digest.update))
    return digest.hexdigest()


def as_function(value: Any) -> Code:
    """Like `as_code`, but a function that can be imported becomes its name.

    A recipe with such a function can be saved, and works on a shared server.
    """
    if not (callable(value) or isinstance(value, str | Pickled)):
        raise RecipeError(
            f'Expected a callable or "module:name", but got a {type(value).__name__}.'
        )
    if isinstance(value, FunctionType) and (module := sys.modules.get(value.__module__)):
        is_global = vars(module).get(value.__qualname__) is value
        if is_global and is_importable(module):
            return f"{value.__module__}:{value.__qualname__}"
    return as_code(value)


def name_of(code: Code) -> str:
    """A name for messages and digests, which is the same in every process."""
    return code if isinstance(code, str) else code.name


def _name_of_object(value: object) -> str:
    value = value.value if isinstance(value, WithWorkerStart) else value
    # The module is left out, because a script's module is "__main__" in one process and
    # "__mp_main__" in the processes that it spawns.
    return (value if isinstance(value, FunctionType | type) else type(value)).__qualname__
