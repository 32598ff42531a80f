"""The messages between a client and a server, as specified in docs/protocol.md.

Unknown fields are ignored, so fields can be added without a new protocol version.
"""

from typing import Annotated, Any

import msgspec

from feedline_protocol.edits import Edit
from feedline_protocol.finishing import Finishing

Count = Annotated[int, msgspec.Meta(ge=0)]

NO_LABEL = -(2**63)
SESSION_LOST = "SessionLost"
"""A `Failure.kind`: the server has no session for this client, which must send Hello again."""
DRAINING = "Draining"
"""A `Failure.kind`: the server is stopping. Use another server, or wait for a replacement."""


class Message(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="type"):
    """The base of all messages. The client chooses `id`, and the reply repeats it."""

    id: Count


class Hello(Message, frozen=True, tag="hello"):
    """Start a session on this socket, replacing any earlier session. `name` is for logs."""

    name: Annotated[str, msgspec.Meta(max_length=200)] = ""


class Open(Message, frozen=True, tag="open"):
    """Open a recipe. Relative paths start from `base`, by default the server's first root."""

    recipe: dict[str, Any]
    base: str | None = None
    data_id: str = ""
    """From an earlier `DatasetInfo`: open that version of the data if it is still available."""


class Fetch(Message, frozen=True, tag="fetch"):
    """Request one batch."""

    rows: bytes
    """Three little-endian int64 per row: epoch, position, sample id."""
    release: tuple[int, ...] = ()
    """The slots (blocks of shared memory that hold a batch's arrays) that the server may reuse."""
    compact: bool = False
    """Send the fields that `Opened.finishings` names as uint8, for the client to normalize."""
    edits: bool = False
    """With `compact`: the client can also erase and mix, as `BatchReply.edited` tells it to."""


class Ping(Message, frozen=True, tag="ping"):
    """Keep the session alive, and release shared-memory slots as in Fetch."""

    release: tuple[int, ...] = ()


class Cancel(Message, frozen=True, tag="cancel"):
    """Withdraw the Fetch with this id. The server may still answer it."""


class Close(Message, frozen=True, tag="close"):
    """End the session."""


class Status(Message, frozen=True, tag="status"):
    """Ask for the server's counters. Needs no session."""


class Lookup(Message, frozen=True, tag="lookup"):
    """Ask for a recipe by its name in the server's configuration. Needs no session."""

    name: str


class GpuProcess(msgspec.Struct, frozen=True, omit_defaults=True):
    """One process of a server that runs a process for each GPU."""

    gpu_uuid: str
    port: int
    """Its own TCP port, on the server's host."""
    path_suffix: str
    """What to append to the server's ipc:// address to get this process's own."""


class Welcome(Message, frozen=True, tag="welcome"):
    """The reply to Hello: the server's limits, and how to reach its shared memory."""

    max_message_bytes: int
    max_open_requests: int
    slot_socket: str | None = None
    """The Unix socket that hands out shared memory; "@" starts an abstract address."""
    slot_token: bytes = b""
    """What the client sends to `slot_socket` to identify its session."""
    processes: tuple[GpuProcess, ...] = ()


class FieldSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """The name, dtype and shape of one field of the batches."""

    name: str
    dtype: str
    """A NumPy dtype name, "str", "bytes", or "object" for nested values."""
    shape: tuple[int | None, ...]
    """The shape of one sample, with None for a dimension that varies."""
    ragged: bool = False
    parts: "tuple[FieldSpec, ...]" = ()
    """For "object": one part, which describes a value. For a part of the dtype "tuple" or "dict":
    its items, named by position or key. A part has the dtype "mixed" if its values are unlike."""


class Runs(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which samples of a source are stored together, in a shard or a row group."""

    starts: bytes
    """Little-endian int64: the first sample of each run, counted from the source's first."""
    are_read_whole: bool = False
    """Whether reading one sample reads its whole run."""
    sizes: bytes = b""
    """With `keep_classes`, little-endian int64: the number of samples that each run stores."""
    max_default_window: int = 0
    """Unless 0, the most samples in the window of a recipe that sets none. It bounds memory."""
    window_warning: str = ""
    """For a client that shuffles in windows."""


class PerSample(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the order of some recipes needs to know about every sample."""

    members: bytes = b""
    """If a split depends on the data: a bit for each sample, most significant first, which is 0 if
    such a split leaves the sample out."""
    weights: bytes = b""
    """If a column weights the samples: each sample's weight, as little-endian float64."""
    buckets: bytes = b""
    """With `AspectBuckets`: a byte for each sample, which is the index of its size."""


class DatasetInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the server found in a source. Equal digests and counts mean the same data."""

    source_count: int
    """The number of samples in the source, before any split."""
    listing_digest: str
    content_digest: str
    fields: tuple[FieldSpec, ...]
    classes: tuple[bytes, ...] | None = None
    num_classes: int | None = None
    warnings: tuple[str, ...] = ()
    part_counts: tuple[int, ...] = ()
    """For a `sources.Mix`: the number of samples in each of its sources."""
    labels: bytes = b""
    """For class-balanced sampling: each sample's label, or NO_LABEL, as little-endian int64."""
    data_id: str = ""
    """Names this version of the data, for a later Open."""
    layout: str = ""
    """For people to read: how the server understood the data."""
    runs: tuple[Runs, ...] = ()
    """If the data may be shuffled in windows: the runs of the source, or of each in a Mix."""
    per_sample: PerSample = PerSample()
    folders: tuple[bytes, ...] = ()
    """For the source, or each in a Mix: the folder that names start from, if samples are files."""


class Opened(Message, frozen=True, tag="opened"):
    """The reply to Open."""

    dataset: DatasetInfo
    engine: str
    window: int
    """The number of requests to keep in flight so that this server stays busy."""
    finishings: dict[str, Finishing] = {}
    warnings: tuple[str, ...] = ()
    """About the server itself, such as a fallback or an option that it ignores."""


class Progress(Message, frozen=True, tag="progress"):
    """Sent periodically during a slow Open."""

    activity: str
    done: int
    total: int | None = None


class Pong(Message, frozen=True, tag="pong"):
    """The reply to Ping."""


class Buffer(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where an array's bytes are: in a shared-memory slot, or in a frame after the header."""

    frame: Count | None = None
    slot: int | None = None


class DenseColumn(msgspec.Struct, frozen=True, tag="dense"):
    """A column stacked into one C-order array."""

    dtype: str
    shape: tuple[Count, ...]
    buffer: Buffer


class RaggedColumn(msgspec.Struct, frozen=True, tag="ragged"):
    """A column with one array per row, all in one buffer."""

    dtype: str
    shapes: tuple[tuple[Count, ...], ...]
    offsets: tuple[Count, ...]
    """Where each row starts in the buffer, in bytes."""
    buffer: Buffer


class TextColumn(msgspec.Struct, frozen=True, tag="text"):
    """A column sent inside the header: for each row, a string, bytes or a list of either."""

    values: list[Any]


class NestedColumn(msgspec.Struct, frozen=True, tag="nested"):
    """A column of nested values, as `nested.pack` writes it."""

    structure: bytes
    buffer: Buffer


WireColumn = DenseColumn | RaggedColumn | TextColumn | NestedColumn


class EditedField(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to finish a field that is erased or mixed: `finishing` if there is one, then `edits`."""

    planar: bool
    finishing: Finishing | None = None
    edits: tuple[Edit, ...] = ()
    noise: WireColumn | None = None
    """The arrays that `Erase.noise` indexes."""


class BadSample(msgspec.Struct, frozen=True):
    """A sample that could not be read. Row `row` of the batch holds a substitute."""

    row: Count
    id: int
    name: bytes
    reason: str


class BatchReply(Message, frozen=True, tag="batch"):
    """The reply to Fetch."""

    columns: dict[str, WireColumn]
    ids: bytes
    """Little-endian int64: the id of the sample in each row, which may be a substitute."""
    names: list[bytes]
    bad: tuple[BadSample, ...] = ()
    retired: tuple[int, ...] = ()
    """Shared-memory slots that the server will not use again, so the client can unmap them."""
    seconds: dict[str, float] = {}
    """The time that the server spent, by stage."""
    warnings: tuple[str, ...] = ()
    compact: tuple[str, ...] = ()
    """The columns that are still uint8, for the client to normalize."""
    edited: dict[str, EditedField] = {}
    """The columns that the client must finish with edits. They are not in `compact`."""


class StatusReply(Message, frozen=True, tag="status_reply"):
    """The reply to Status."""

    status: dict[str, Any]


class Found(Message, frozen=True, tag="found"):
    """The reply to Lookup."""

    recipe: dict[str, Any]


class Failure(Message, frozen=True, tag="failure"):
    """An error reply. `kind` is the name of a class in `errors`, SESSION_LOST or DRAINING."""

    kind: str
    message: str
    busy: bool = False
    """The server had no room for this Fetch yet. Send it again shortly, or to another server."""
    gpu_lost: bool = False
    """With DRAINING: the GPU failed during this request, so the server is about to exit."""


Request = Hello | Open | Fetch | Ping | Cancel | Close | Status | Lookup
Reply = Welcome | Opened | Progress | Pong | BatchReply | StatusReply | Found | Failure
