"""Everything that can be set on a server. The command line and `server_options=` share it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from feedline_protocol.errors import ServerError

DEFAULT_ADDRESS = "tcp://127.0.0.1:5600"

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class ByteSize(int):
    """A number of bytes, written as 512, 64MB or 1.5GiB. The units are powers of 1024."""

    @classmethod
    def parse(cls, value: object) -> "ByteSize":
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])i?)?b?", str(value).strip().lower())
        if match is None:
            raise ValueError(f"{value!r} is not a size; write it like 512MB or 8GB")
        return cls(float(match[1]) * 1024 ** _UNITS[match[2] or ""])


def host_and_port(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]:|([\w.-]+):)?(\d{1,5})", text, re.ASCII)
    if match is None or int(match[3]) > 65535:
        raise ValueError(f"{text!r} is no address for metrics; write 9600 or 0.0.0.0:9600")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def _about(description: str, **constraints: Any) -> Meta:
    return Meta(description=description, **constraints)


class ServerOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    root: Annotated[
        tuple[str, ...],
        _about("A folder or s3:// prefix to serve; repeatable. Relative paths start at the first."),
    ] = (".",)
    bind: Annotated[
        tuple[str, ...], _about("A tcp:// or ipc:// address to listen on; repeatable.")
    ] = (DEFAULT_ADDRESS,)
    keys: Annotated[
        str, _about("A folder from `feedline keygen`. Only its clients may connect, encrypted.")
    ] = ""
    insecure: Annotated[bool, _about("Allow listening beyond loopback without keys.")] = False
    socket_mode: Annotated[
        str,
        _about("Who may open socket files and shared memory, in octal.", pattern="^0?[0-7]{3}$"),
    ] = "600"
    device: Annotated[str, _about("auto, cpu, gpu, gpu:N, or gpu:0,1 for an engine on each.")] = (
        "auto"
    )
    engine: Annotated[
        Literal["auto", "tuned", "dali"], _about("On the CPU: the tuned path, or the DALI graph.")
    ] = "auto"
    threads: Annotated[int, _about("Engine threads; 0 is one for each usable core.", ge=0)] = 0
    hw_decoder_load: Annotated[
        float, _about("The share of JPEGs for the GPU's hardware decoder.", ge=0, le=1)
    ] = 0.65
    cache: Annotated[ByteSize, _about("Memory for decoded images, on the tuned CPU path.")] = (
        ByteSize(0)
    )
    share_window: Annotated[
        ByteSize, _about("Memory for recent batches, while several jobs ask for the same ones.")
    ] = ByteSize.parse("1GB")
    cache_dir: Annotated[
        str, _about("Where indexes are kept; by default the user's cache folder.")
    ] = ""
    disk_cache: Annotated[
        ByteSize, _about("Room in --cache-dir for what is read from s3:// and gs://.")
    ] = ByteSize(0)
    shared_memory: Annotated[
        ByteSize, _about("The most shared memory for batches; 0 sends all as ZeroMQ frames.")
    ] = ByteSize.parse("16GB")
    socket_dir: Annotated[
        str, _about("A folder, shared with other containers, for the shared-memory socket.")
    ] = ""
    client_timeout: Annotated[
        float, _about("Seconds of silence after which a client's memory is freed.", gt=0)
    ] = 60.0
    drain_timeout: Annotated[
        float, _about("Seconds that a stop may take to answer the open requests.", ge=0, le=86400)
    ] = 8.0
    metrics: Annotated[
        str, _about("[HOST:]PORT for /metrics and /healthz. The host is 127.0.0.1 by default.")
    ] = ""
    log_format: Annotated[
        Literal["text", "json"], _about("Log as text, or as one JSON object a line.")
    ] = "text"
    max_message_bytes: Annotated[ByteSize, _about("The largest request.")] = ByteSize.parse("256MB")
    max_pixels: Annotated[int, _about("The most pixels in one image.", ge=1)] = 250_000_000
    max_record_bytes: Annotated[ByteSize, _about("The largest file or record.")] = ByteSize.parse(
        "1GB"
    )
    max_batch_bytes: Annotated[ByteSize, _about("The largest batch.")] = ByteSize.parse("8GB")
    max_open_requests: Annotated[
        int, _about("The most batches that one client may be waiting for.", ge=1)
    ] = 64
    max_clients: Annotated[int, _about("The most clients at once.", ge=1)] = 1024
    max_recipes: Annotated[int, _about("The most recipes open at once.", ge=1)] = 256

    def __post_init__(self) -> None:
        if not self.bind:
            raise ValueError("bind needs at least one address")
        if self.metrics:
            host_and_port(self.metrics)

    @property
    def permissions(self) -> int:
        return int(self.socket_mode, 8)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "ServerOptions":
        listed = {
            name: [value] if name in ("root", "bind") and isinstance(value, str) else value
            for name, value in values.items()
        }
        if type(port := listed.get("metrics")) is int:
            listed["metrics"] = str(port)
        try:
            return msgspec.convert(
                listed, cls, strict=False, dec_hook=lambda _, value: ByteSize.parse(value)
            )
        except msgspec.ValidationError as error:
            raise ServerError(
                f"Bad server option: {error}. The options are: {', '.join(cls.__struct_fields__)}."
            ) from None
