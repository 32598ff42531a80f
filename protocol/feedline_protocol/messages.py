"""The messages between a client and a server. Unknown fields are ignored, so they can grow."""

from typing import Annotated, Any

import msgspec

from feedline_protocol.finishing import Finishing

Count = Annotated[int, msgspec.Meta(ge=0)]

NO_LABEL = -(2**63)
SESSION_LOST = "SessionLost"
"""The kind of a Failure that means: greet the server again."""
DRAINING = "Draining"
"""The kind of a Failure that means: this server is stopping, so ask another or its successor."""


class Message(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="type"):
    id: Count
    """Chosen by the client, and repeated in the answer."""


class Hello(Message, frozen=True, tag="hello"):
    """Start a session on this socket, in place of any earlier one."""

    name: Annotated[str, msgspec.Meta(max_length=200)] = ""


class Open(Message, frozen=True, tag="open"):
    recipe: dict[str, Any]
    base: str | None = None
    """The folder that relative paths start from; by default the server's first root."""


class Fetch(Message, frozen=True, tag="fetch"):
    rows: bytes
    """Three little-endian int64 a row: epoch, position, sample id."""
    release: tuple[int, ...] = ()
    """Shared-memory slots that the client has finished with."""
    compact: bool = False
    """Send as uint8 the fields that Opened lists under `finishings`."""


class Ping(Message, frozen=True, tag="ping"):
    release: tuple[int, ...] = ()


class Cancel(Message, frozen=True, tag="cancel"):
    """The Fetch with this id is no longer wanted. It may be answered all the same."""


class Close(Message, frozen=True, tag="close"):
    pass


class Status(Message, frozen=True, tag="status"):
    """Needs no session."""


class Lookup(Message, frozen=True, tag="lookup"):
    """Asks for a recipe by the name that the server's configuration gives it. Needs no session."""

    name: str


class Welcome(Message, frozen=True, tag="welcome"):
    max_message_bytes: int
    max_open_requests: int
    slot_socket: str | None = None
    """The Unix socket that hands out shared memory; "@" starts an abstract address."""
    slot_token: bytes = b""


class FieldSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    dtype: str
    """NumPy's name for it, or "str" or "bytes"."""
    shape: tuple[int | None, ...]
    """Of one sample, with None for a side that varies."""
    ragged: bool = False


class DatasetInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    source_count: int
    """The samples in the source, before any split."""
    listing_digest: str
    content_digest: str
    fields: tuple[FieldSpec, ...]
    classes: tuple[bytes, ...] | None = None
    num_classes: int | None = None
    warnings: tuple[str, ...] = ()
    part_counts: tuple[int, ...] = ()
    """The samples in each source of a Mix."""
    labels: bytes = b""
    """For class-balanced sampling: each sample's label, or NO_LABEL, as little-endian int64."""


class Opened(Message, frozen=True, tag="opened"):
    dataset: DatasetInfo
    engine: str
    window: int
    """How many open requests keep this server busy."""
    finishings: dict[str, Finishing] = {}


class Progress(Message, frozen=True, tag="progress"):
    """Sent now and then while an Open takes long."""

    activity: str
    done: int
    total: int | None = None


class Pong(Message, frozen=True, tag="pong"):
    pass


class Buffer(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where an array's bytes are: in a shared-memory slot, or in a frame after the header."""

    frame: Count | None = None
    slot: int | None = None


class DenseColumn(msgspec.Struct, frozen=True, tag="dense"):
    dtype: str
    shape: tuple[Count, ...]
    buffer: Buffer


class RaggedColumn(msgspec.Struct, frozen=True, tag="ragged"):
    dtype: str
    shapes: tuple[tuple[Count, ...], ...]
    offsets: tuple[Count, ...]
    """Where each row starts in the buffer, in bytes."""
    buffer: Buffer


class TextColumn(msgspec.Struct, frozen=True, tag="text"):
    values: list[Any]
    """A string, bytes or a list of them for each row."""


WireColumn = DenseColumn | RaggedColumn | TextColumn


class BadSample(msgspec.Struct, frozen=True):
    row: Count
    id: int
    name: bytes
    reason: str


class BatchReply(Message, frozen=True, tag="batch"):
    columns: dict[str, WireColumn]
    ids: bytes
    """Little-endian int64: the samples in the rows, substitutes included."""
    names: list[bytes]
    bad: tuple[BadSample, ...] = ()
    retired: tuple[int, ...] = ()
    """Slots that will not be used again, and can be unmapped."""
    seconds: dict[str, float] = {}
    """The time that the server spent, by stage."""
    warnings: tuple[str, ...] = ()
    compact: tuple[str, ...] = ()
    """The columns that are still uint8."""


class StatusReply(Message, frozen=True, tag="status_reply"):
    status: dict[str, Any]


class Found(Message, frozen=True, tag="found"):
    recipe: dict[str, Any]


class Failure(Message, frozen=True, tag="failure"):
    kind: str
    """The name of a class in `errors`, SESSION_LOST or DRAINING."""
    message: str


Request = Hello | Open | Fetch | Ping | Cancel | Close | Status | Lookup
Reply = Welcome | Opened | Progress | Pong | BatchReply | StatusReply | Found | Failure
