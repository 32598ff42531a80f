"""Messages as ZeroMQ frames: the version, a msgpack header, then one raw frame per array."""

from collections.abc import Sequence
from itertools import repeat
from typing import TypeVar

import msgspec
import numpy as np

from feedline_protocol.columns import ALIGNMENT as ALIGNMENT
from feedline_protocol.columns import aligned_empty as aligned_empty
from feedline_protocol.errors import ProtocolError
from feedline_protocol.keyed import Ids
from feedline_protocol.messages import Count, Message, Reply, Request

VERSION = b"feedline/1"
ROW_TYPE = np.dtype("<i8")

Frame = bytes | memoryview
Decoded = TypeVar("Decoded")


class _IdOnly(msgspec.Struct):
    id: Count


_id_decoder = msgspec.msgpack.Decoder(_IdOnly)
_request_decoder: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_reply_decoder: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


def encode(message: Message) -> list[bytes]:
    """The version frame and the header frame of a message."""
    return [VERSION, msgspec.msgpack.encode(message)]


def decode_request(frames: Sequence[Frame]) -> Request:
    """Parse a client's message, or raise ProtocolError."""
    if len(frames) > 2 and frames[0] == VERSION:
        raise ProtocolError(f"A request has 2 frames, but this one has {len(frames)}.")
    return _decode(frames, _request_decoder)


def id_of(frames: Sequence[Frame]) -> int:
    """The id of a malformed request, for the Failure reply. 0 if the id cannot be read."""
    try:
        return _decode(frames, _id_decoder).id
    except ProtocolError:
        return 0


def decode_reply(frames: Sequence[Frame]) -> Reply:
    """Parse the header of a server's message. The caller reads the array frames that follow."""
    return _decode(frames, _reply_decoder)


def _decode(frames: Sequence[Frame], decoder: msgspec.msgpack.Decoder[Decoded]) -> Decoded:
    if len(frames) < 2 or frames[0] != VERSION:
        found = bytes(frames[0][:24]) if frames else b""
        raise ProtocolError(
            f"Expected the protocol version {VERSION!r} and then a header, but got "
            f"{len(frames)} frames starting with {found!r}. Run matching Feedline releases."
        )
    try:
        return decoder.decode(frames[1])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"Malformed message: {str(error)[:300]}") from None


def encode_rows(rows: Ids) -> bytes:
    """Integers as little-endian int64 bytes."""
    return rows.astype(ROW_TYPE, copy=False).tobytes()


def decode_rows(data: bytes) -> Ids:
    """`Fetch.rows` as an array with one (epoch, position, sample id) per row."""
    if not data or len(data) % (3 * ROW_TYPE.itemsize):
        raise ProtocolError(f"rows must hold three int64 per row, but has {len(data)} bytes.")
    return np.frombuffer(data, ROW_TYPE).reshape(-1, 3)


def text_of(name: bytes) -> str:
    """Decode a file name as Python's `os` module does: invalid UTF-8 becomes surrogates."""
    return name.decode(errors="surrogateescape")


def texts_of(names: Sequence[bytes]) -> list[str]:
    """`text_of` for each name, without running Python code for each."""
    return list(map(bytes.decode, names, repeat("utf-8"), repeat("surrogateescape")))


def sendable(text: str) -> str:
    """Escape the surrogates of non-UTF-8 file names in `text`, which msgpack cannot encode."""
    return text.encode(errors="backslashreplace").decode()
