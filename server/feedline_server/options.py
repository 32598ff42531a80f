"""A server's options, for both the command line and `server_options=`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from feedline_protocol.errors import ServerError

LIST_OPTIONS = ("root", "bind", "allow_code")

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
        raise ValueError(f"{text!r} is not a metrics address; write 9600 or 0.0.0.0:9600")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def default_cache_dir() -> Path:
    """Servers and the commands that read data all use this folder, so they share indexes."""
    # Imported here, because `feedline doctor` must run without the server's packages.
    import platformdirs

    return Path(os.environ.get("FEEDLINE_CACHE_DIR") or platformdirs.user_cache_dir("feedline"))


class ServerOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The string in each annotation is the option's text in `feedline serve --help`."""

    root: Annotated[
        tuple[str, ...],
        "A folder or s3:// prefix to serve; repeatable. Relative paths start at the first root.",
    ] = (".",)
    bind: Annotated[tuple[str, ...], "A tcp:// or ipc:// address to listen on; repeatable."] = (
        "tcp://127.0.0.1:5600",
    )
    keys: Annotated[
        str, "A folder from `feedline keygen`. Encrypts traffic and requires a client key."
    ] = ""
    insecure: Annotated[bool, "Allow listening on non-loopback addresses without keys."] = False
    allow_code: Annotated[
        tuple[str, ...], "A module whose functions clients may run on this server; repeatable."
    ] = ()
    socket_mode: Annotated[
        str, "Octal permissions of socket files and shared memory.", Meta(pattern="^0?[0-7]{3}$")
    ] = "600"
    device: Annotated[
        str, "auto, cpu, gpu, gpu:N, or gpu:0,1 or gpu:all for a process on each GPU."
    ] = "auto"
    first_gpu_port: Annotated[
        int,
        "With several GPUs, the first of the ports that their processes also listen on, one each. "
        "0 picks free ports.",
        Meta(ge=0, le=65535),
    ] = 0
    engine: Annotated[Literal["auto", "tuned", "dali"], "The engine to use on the CPU."] = "auto"
    threads: Annotated[int, "Engine threads; 0 means one per usable core.", Meta(ge=0)] = 0
    code_workers: Annotated[
        int, "Worker processes for each user function; 0 means one per engine thread.", Meta(ge=0)
    ] = 0
    code_timeout: Annotated[
        float, "Seconds that user code may take for one sample.", Meta(gt=0, le=86400)
    ] = 120.0
    code_memory: Annotated[
        ByteSize, "Memory that a worker process may gain before it is replaced."
    ] = ByteSize.parse("2GB")
    hw_decoder_load: Annotated[
        float, "The fraction of JPEGs sent to the GPU's hardware decoder.", Meta(ge=0, le=1)
    ] = 0.65
    cache: Annotated[ByteSize, "Memory for decoded images (tuned CPU engine only)."] = ByteSize(0)
    read_memory: Annotated[
        ByteSize, "Memory for the stored bytes of batches in progress; 0 means 256MB per thread."
    ] = ByteSize(0)
    decode_memory: Annotated[
        ByteSize, "Memory for the images that are being decoded. A larger image is decoded alone."
    ] = ByteSize.parse("512MB")
    window_memory: Annotated[
        ByteSize, "Memory for shuffle windows: for Parquet row groups, and for blocks of shards."
    ] = ByteSize.parse("4GB")
    share_window: Annotated[
        ByteSize, "Memory for recent batches, so that jobs reading the same rows share them."
    ] = ByteSize.parse("1GB")
    cache_dir: Annotated[str, "The folder for indexes. Default: the user's cache folder."] = ""
    entry_points: Annotated[
        ByteSize, "Space in --cache-dir for JPEG entry points, which take 6% of the images' size."
    ] = ByteSize.parse("10GB")
    disk_cache: Annotated[ByteSize, "Space in --cache-dir for s3:// and gs:// data."] = ByteSize(0)
    shared_memory: Annotated[
        ByteSize, "Maximum shared memory for batches; 0 sends every batch as ZeroMQ frames."
    ] = ByteSize.parse("16GB")
    socket_dir: Annotated[
        str, "A folder for the shared-memory socket, so that other containers can reach it."
    ] = ""
    client_timeout: Annotated[
        float, "Seconds without a message after which a client's memory is freed.", Meta(gt=0)
    ] = 60.0
    drain_timeout: Annotated[
        float, "Seconds allowed for answering open requests at shutdown.", Meta(ge=0, le=86400)
    ] = 8.0
    metrics: Annotated[str, "[HOST:]PORT for /metrics and /healthz. Default host: 127.0.0.1."] = ""
    log_format: Annotated[Literal["text", "json"], "Text, or one JSON object per line."] = "text"
    max_message_bytes: Annotated[ByteSize, "Maximum size of a request."] = ByteSize.parse("256MB")
    max_pixels: Annotated[int, "Maximum number of pixels in an image.", Meta(ge=1)] = 250_000_000
    max_record_bytes: Annotated[ByteSize, "Maximum file or record size."] = ByteSize.parse("1GB")
    max_batch_bytes: Annotated[ByteSize, "Maximum size of a batch."] = ByteSize.parse("8GB")
    max_open_requests: Annotated[int, "Maximum unanswered requests per client.", Meta(ge=1)] = 64
    max_clients: Annotated[int, "Maximum number of connected clients.", Meta(ge=1)] = 1024
    max_recipes: Annotated[int, "Maximum number of open recipes.", Meta(ge=1)] = 256

    def __post_init__(self) -> None:
        if not self.bind:
            raise ValueError("bind needs at least one address")
        for module in self.allow_code:
            if not all(part.isidentifier() and part != "__main__" for part in module.split(".")):
                raise ValueError(
                    f"allow_code takes a module's name, such as my_project.data, not {module!r}"
                )
        if self.metrics:
            host_and_port(self.metrics)

    @property
    def permissions(self) -> int:
        return int(self.socket_mode, 8)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "ServerOptions":
        normalized = {
            name: [value] if name in LIST_OPTIONS and isinstance(value, str) else value
            for name, value in values.items()
        }
        if type(port := normalized.get("metrics")) is int:
            normalized["metrics"] = str(port)
        try:
            return msgspec.convert(
                normalized, cls, strict=False, dec_hook=lambda _, value: ByteSize.parse(value)
            )
        except msgspec.ValidationError as error:
            raise ServerError(
                f"Bad server option: {error}. The options are: {', '.join(cls.__struct_fields__)}."
            ) from None
