"""Parts of a recipe that hold data of the trainer's process, such as a pickle or an array.

No message holds that data. A recipe holds its digest, and a client writes the data into the folder
of its own private server. A shared server has no such folder.
"""

from collections.abc import Iterator
from typing import IO, Annotated, Any, TypeVar

import msgspec

from feedline_protocol.errors import RecipeError
from feedline_protocol.spec import Spec, walk

Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
Self = TypeVar("Self", bound="Attachment")


class Attachment(Spec, frozen=True, dict=True):
    @property
    def data(self) -> Any:
        """None in a recipe that was parsed from a message or a file."""
        return vars(self).get("_data")

    @property
    def file_name(self) -> str:
        """The data's name in a private server's folder. It must depend on the data's digest."""
        raise NotImplementedError

    def not_storable_error(self) -> RecipeError:
        """The error for writing the recipe as JSON or TOML, which would lose the data."""
        raise NotImplementedError

    def write_to(self, file: IO[bytes]) -> None:
        file.write(self.data)

    def __reduce__(self) -> tuple[Any, ...]:
        return attach, (type(self), self.data, *msgspec.structs.astuple(self))

    def __copy__(self: Self) -> Self:
        return self


def attach(kind: type[Self], data: object, *fields: Any) -> Self:
    attachment = kind(*fields)
    vars(attachment)["_data"] = data
    return attachment


def attachments(part: object) -> Iterator[Attachment]:
    """The attachments in a recipe, or in a part of one."""
    return (each for each in walk(part) if isinstance(each, Attachment))
