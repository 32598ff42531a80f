"""How a recipe refers to a user's code: by a name, or as an object that has been pickled."""

import hashlib
import io
import marshal
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import msgspec

from feedline_protocol.attachments import Attachment, Digest, attach, attachments
from feedline_protocol.errors import MissingExtraError, RecipeError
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
    named = value if isinstance(value, FunctionType | type) else type(value)
    # The module is left out, because a script's module is "__main__" in one process and
    # "__mp_main__" in the processes that it spawns.
    data = _pickle(value, named.__qualname__)
    return attach(Pickled, data, named.__qualname__, hashlib.sha256(data).hexdigest())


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
        if is_global and _is_importable(module):
            return f"{value.__module__}:{value.__qualname__}"
    return as_code(value)


def name_of(code: Code) -> str:
    """A name for messages and digests, which is the same in every process."""
    return code if isinstance(code, str) else code.name


def pickled_objects(part: object) -> Iterator[Pickled]:
    """The pickled objects in a recipe, or in a part of one."""
    return (each for each in attachments(part) if isinstance(each, Pickled))


def _is_importable(module: ModuleType) -> bool:
    """Whether a new process with this `sys.path` finds the same top-level package."""
    top = module.__name__.partition(".")[0]
    if top in ("__main__", "__mp_main__"):
        return False
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    spec = next(filter(None, (finder.find_spec(top, None) for finder in finders)), None)
    loaded = getattr(sys.modules.get(top), "__spec__", None)
    return spec is not None and (loaded is None or spec.origin == loaded.origin)


def _pickle(value: object, name: str) -> bytes:
    try:
        import cloudpickle
    except ImportError as error:
        feature = 'Passing an object instead of "module:name"'
        raise MissingExtraError.for_feature(feature, "server") from error
    seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    by_value: list[ModuleType] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, CodeType):
                # cloudpickle would drop the file's name, which the user's tracebacks need.
                return marshal.loads, (marshal.dumps(part, 2),)
            # A module that was loaded from a file's path cannot be imported by its name, so its
            # functions and classes must be copied, like those of __main__.
            owner = part.__module__ if isinstance(part, FunctionType | type) else None
            if owner not in seen and (module := sys.modules.get(owner or "")):
                seen.add(owner)
                if not _is_importable(module):
                    cloudpickle.register_pickle_by_value(module)
                    by_value.append(module)
            return super().reducer_override(part)

    file = io.BytesIO()
    try:
        Pickler(file).dump(value)
    except Exception as error:
        raise RecipeError(
            f"{name} cannot be pickled, so it cannot be sent to the server's worker processes: "
            f"{type(error).__name__}: {error}. Open files, locks and connections at their first "
            'use instead of in __init__, or pass "module:name".'
        ) from error
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()
